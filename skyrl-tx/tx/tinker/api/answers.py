"""Converts stored answers to the SDK's protobuf messages."""

from typing import Any

import numpy as np
from tinker.proto import tinker_public_pb2 as proto

from tx.tinker.store.queue import Answer, unpack

_PER_TOKEN = ("tokens", "logprobs", "topk_ids", "topk_logprobs", "head_ids", "head")


def pass_output(request: Answer) -> bytes:
    tensors = unpack(request.result_tensors)
    output = proto.ForwardBackwardOutput(loss_fn_output_type="ArrayRecord", metrics=request.result["metrics"])
    parts = np.split(tensors["logprobs"], np.cumsum(tensors["lengths"])[:-1])
    for logprobs, width in zip(parts, request.result["widths"], strict=True):
        data = logprobs[:, : width or 1].tobytes()
        offsets = np.array([0, len(data)], np.int64).tobytes()
        trailing = [width] if width else []
        field = proto.BatchedTensor(data=data, offsets=offsets, dtype=proto.DTYPE_FLOAT32, trailing_shape=trailing)
        output.loss_fn_outputs.add(num_datums=1, fields={"logprobs": field})
    return output.SerializeToString()


def samples_of(tensors: dict[str, np.ndarray]) -> list[dict[str, Any]]:
    ends = np.cumsum(tensors["lengths"])
    return [
        {"stopped": bool(stopped), **{name: tensors[name][end - size : end] for name in _PER_TOKEN if name in tensors}}
        for end, size, stopped in zip(ends, tensors["lengths"], tensors["stopped"], strict=True)
    ]


def sample_output(request: Answer) -> bytes:
    tensors, params, output = unpack(request.result_tensors), request.arguments["params"], proto.SampleResponse()
    for sample in samples_of(tensors):
        output.sequences.add(
            stop_reason=proto.STOP_REASON_STOP if sample["stopped"] else proto.STOP_REASON_LENGTH,
            tokens=sample["tokens"].tobytes(),
            logprobs=sample["logprobs"].tobytes(),
            topk_sampled_logprobs=_top(sample["topk_ids"], sample["topk_logprobs"]) if "topk_ids" in sample else None,
        )
    if request.arguments["prompt_logprobs"]:
        output.prompt_logprobs = tensors.get("prompt_logprobs", np.array([np.nan], np.float32)).tobytes()
    if params["topk_prompt_logprobs"]:
        output.topk_prompt_logprobs.CopyFrom(_top(tensors["prompt_topk_ids"], tensors["prompt_topk_logprobs"]))
    if shape := request.arguments.get("target_shape"):
        output.target_prompt_logprobs.CopyFrom(_target_logprobs(tensors, shape, request.arguments["sparse_targets"]))
    return output.SerializeToString()


def _target_logprobs(tensors: dict[str, np.ndarray], shape: list[int], sparse: bool) -> proto.Tensor:
    """Lays out the targets' logprobs as the request laid out their ids."""
    rows, columns, _ = tensors["targets"].astype(np.int64).T
    values, tensor = tensors["target_logprobs"], proto.Tensor(dtype=proto.DTYPE_FLOAT32, shape=shape)
    if sparse:
        tensor.sparse_csr.values, tensor.sparse_csr.col_indices = values.tobytes(), columns.tobytes()
        tensor.sparse_csr.crow_indices = np.searchsorted(rows, np.arange(shape[0] + 1)).astype(np.int64).tobytes()
    else:
        dense = np.zeros(shape, np.float32)
        dense[rows, columns] = values
        tensor.dense = dense.tobytes()
    return tensor


def _top(ids: np.ndarray, logprobs: np.ndarray) -> proto.TopkLogprobs:
    return proto.TopkLogprobs(token_ids=ids.tobytes(), logprobs=logprobs.tobytes(), length=len(ids), k=ids.shape[1])
