/* NCCL's functions under the declarations of its real header, with no GPU behind them. Each notes what it was given. */
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define COMMUNICATOR ((ncclComm_t)0x123456789a)
#define NOTE(...) (sprintf(notes + strlen(notes), __VA_ARGS__), ncclSuccess)

char notes[4096];

const char *ncclGetErrorString(ncclResult_t result) { return result == ncclSystemError ? "system error" : "other"; }

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
  for (int at = 0; at < NCCL_UNIQUE_ID_BYTES; at++) id->internal[at] = at; /* with a zero first, as a real one may */
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *communicator, int ranks, ncclUniqueId id, int rank) {
  if (ranks == 3) return ncclSystemError;
  if (ranks == 4) sleep(5);
  *communicator = COMMUNICATOR;
  return NOTE("join %d of %d by %d\n", rank, ranks, id.internal[NCCL_UNIQUE_ID_BYTES - 1]);
}

ncclResult_t ncclAllReduce(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t operation,
                           ncclComm_t communicator, cudaStream_t stream) {
  if (type != ncclFloat32 || operation != ncclSum || communicator != COMMUNICATOR) return ncclInvalidArgument;
  return NOTE("sum %zu on %p\n", count, (void *)stream);
}

ncclResult_t ncclBroadcast(const void *from, void *to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t communicator, cudaStream_t stream) {
  if (type != ncclUint8 || root != 0 || communicator != COMMUNICATOR) return ncclInvalidArgument;
  return NOTE("send %zu bytes that end in %d on %p\n", count, ((unsigned char *)from)[count - 1], (void *)stream);
}

ncclResult_t ncclCommAbort(ncclComm_t communicator) { return NOTE("abort %d\n", communicator == COMMUNICATOR); }
