// Attention of one token for each sequence, which reads the KV cache in place.
#include "vectors.h"

// One key head of one sequence: its keys and values are at these slots, which are `stride` apart.
template <class Stored> struct Cached {
  const Stored *keys, *values;
  const Index *slots;
  Index count, stride, dim;

  // The slots are scattered, so the processor cannot guess which come next.
  void fetch(const Stored *from, Index key) const {
    from += slots[least(key, count - 1)] * stride;
    for (Index at = 0; at < dim; at += 64 / sizeof(Stored)) __builtin_prefetch(from + at, 0, 2);
  }
};

// Attends for HEADS query heads at once. It goes through the keys in blocks, and rescales what it has whenever a larger
// score comes (Milakov and Gimelshein 2018). `dim` is a multiple of so many VECTORS.
template <int HEADS, int VECTORS, class Stored>
static void attend(float *out, float *lse, const float *queries, const Cached<Stored> cached) {
  constexpr Index BLOCK = 32;
  const Index dim = cached.dim;
  float scale = 1 / __builtin_sqrtf(dim), tops[HEADS], shrinks[HEADS], shares[HEADS][BLOCK];
  Floats totals[HEADS] = {};
  for (float &top : tops) top = -INFINITE;
  for (Index at = 0; at < HEADS * dim; at += LANES) store(out + at, 0.0f);
  for (Index start = 0; start < cached.count; start += BLOCK) {
    const Index size = least(BLOCK, cached.count - start), *slots = cached.slots + start;
    for (Index key = 0; key < size; key += 4) {
      const Stored *keys[4];
      UNROLL for (int next = 0; next < 4; next++) {
        keys[next] = cached.keys + slots[least(key + next, size - 1)] * cached.stride;
        cached.fetch(cached.values, start + key + next);
      }
      Floats products[HEADS][4] = {};
      ROLLED for (Index at = 0; at < dim; at += LANES) UNROLL for (int next = 0; next < 4; next++) {
        Floats read = load(keys[next] + at);
        UNROLL for (int head = 0; head < HEADS; head++) products[head][next] += load(queries + head * dim + at) * read;
      }
      UNROLL for (int head = 0; head < HEADS; head++) *(Four *)(shares[head] + key) = sums_of(products[head]) * scale;
    }
    UNROLL for (int head = 0; head < HEADS; head++) {
      for (Index key = size; key < BLOCK; key++) shares[head][key] = -INFINITE;
      Floats block_tops = tops[head];
      for (Index at = 0; at < BLOCK; at += LANES) block_tops = most(block_tops, load(shares[head] + at));
      float top = largest(block_tops);
      shrinks[head] = exponential(tops[head] - top)[0];
      tops[head] = top;
      totals[head] *= shrinks[head];
      for (Index at = 0; at < BLOCK; at += LANES) {
        store(shares[head] + at, exponential(load(shares[head] + at) - top));
        totals[head] += load(shares[head] + at);
      }
    }
    for (Index at = 0; at < dim; at += VECTORS * LANES) {
      Floats sums[HEADS][VECTORS];
      UNROLL for (int head = 0; head < HEADS; head++) UNROLL for (int part = 0; part < VECTORS; part++)
        sums[head][part] = load(out + head * dim + at + part * LANES) * shrinks[head];
      ROLLED for (Index key = 0; key < size; key++) {
        const Stored *next = cached.keys + cached.slots[least(start + key + BLOCK, cached.count - 1)] * cached.stride;
        UNROLL for (int line = 0; line < VECTORS * LANES; line += 64 / sizeof(Stored))
          __builtin_prefetch(next + at + line, 0, 2);
        UNROLL for (int part = 0; part < VECTORS; part++) {
          Floats read = load(cached.values + slots[key] * cached.stride + at + part * LANES);
          UNROLL for (int head = 0; head < HEADS; head++) sums[head][part] += read * shares[head][key];
        }
      }
      UNROLL for (int head = 0; head < HEADS; head++) UNROLL for (int part = 0; part < VECTORS; part++)
        store(out + head * dim + at + part * LANES, sums[head][part]);
    }
  }
  for (int head = 0; head < HEADS; head++) {
    float total = sum(totals[head]);
    lse[head] = tops[head] + __builtin_log(total);
    for (Index at = head * dim; at < (head + 1) * dim; at += LANES) store(out + at, load(out + at) / total);
  }
}

template <int VECTORS, class Stored>
static void attend_for_group(float *out, float *lse, const float *queries, const Cached<Stored> cached, Index group) {
  for (Index head = 0, taken; head < group; head += taken) {
    taken = group - head == 4 ? 2 : least(group - head, Index(3));
    auto run = taken == 3   ? attend<3, VECTORS, Stored>
               : taken == 2 ? attend<2, VECTORS, Stored>
                            : attend<1, VECTORS, Stored>;
    run(out + head * cached.dim, lse + head, queries + head * cached.dim, cached);
  }
}

// A row attends to `slots[bounds[row] : bounds[row + 1]]` of a cache of [slots, 2, kv_heads, dim].
// A job is `together` key heads of a row. A slot's heads are neighbours in memory, so one thread best reads them all.
KERNEL void decode_attention(float *out, float *lse, const float *query, const void *cache, const Index *slots,
                             const Index *bounds, Index rows, Index heads, Index kv_heads, Index dim, Index together,
                             Index bfloat16) {
  Index group = heads / kv_heads;
  auto run = [&]<class Stored>(const Stored *stored) {
    auto attend = dim % (4 * LANES) ? attend_for_group<2, Stored> : attend_for_group<4, Stored>;
    in_turns(rows * kv_heads / together, bounds[rows] / rows * together * group * dim, [&](Index job) {
      for (Index at = job * together; at < (job + 1) * together; at++) {
        Index row = at / kv_heads, kv_head = at % kv_heads, head = at * group;
        Cached<Stored> cached = {stored + kv_head * dim, stored + (kv_heads + kv_head) * dim, slots + bounds[row],
                                 bounds[row + 1] - bounds[row], 2 * kv_heads * dim, dim};
        attend(out + head * dim, lse + head, query + head * dim, cached, group);
      }
    });
  };
  bfloat16 ? run((const unsigned short *)cache) : run((const float *)cache);
}
