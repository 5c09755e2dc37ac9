"""Validates a `forward_backward` request in protobuf, and converts it to the arrays that a job takes."""

import math
from collections.abc import Callable

import numpy as np
from tinker.proto import tinker_public_pb2 as proto

from tx.buckets import pad
from tx.error import TooLarge, TxError
from tx.sampling.params import STABILITY_TOKENS
from tx.tinker.api.base_models import ServedModel
from tx.training.losses import LOSSES

MAX_TARGETS = 1024
_DTYPES = {proto.DTYPE_FLOAT32: np.float32, proto.DTYPE_INT64: np.int64, proto.DTYPE_INT32: np.int32}

type Arrays = dict[str, np.ndarray]
type Recorded = Callable[[str], Arrays]  # a sampled sequence's tokens, head_ids and head


def loss_config(request: proto.ForwardBackwardRequest) -> dict[str, float]:
    if request.head_losses:
        raise TxError("head_losses are not offered")
    if request.loss_fn not in LOSSES:
        raise TxError(f"the loss {request.loss_fn!r} is not offered; choose from {', '.join(LOSSES)}")
    config, given = dict(LOSSES[request.loss_fn].defaults), dict(request.loss_fn_config)
    given |= {
        key: each.number if each.HasField("number") else math.nan for key, each in request.loss_fn_config_v2.items()
    }
    for key, value in given.items():
        if key not in config:
            raise TxError(f"{request.loss_fn} has no setting {key!r}; it has {', '.join(config) or 'none'}")
        if not math.isfinite(value):
            raise TxError(f"loss_fn_config: {key} must be a finite number")
    config |= given
    if config.get("clip_low_threshold", 0) > config.get("clip_high_threshold", 0):
        raise TxError("clip_low_threshold is above clip_high_threshold; both are ratios, such as 0.8 and 1.2")
    return config


def check_tokens(tokens: np.ndarray, model: ServedModel, what: str) -> np.ndarray:
    vocabulary = model.architecture.vocabulary
    if tokens.dtype.kind != "i":
        raise TxError(f"{what} must be integers")
    if (wrong := tokens[(tokens < 0) | (tokens >= vocabulary)]).size:
        raise TxError(f"{what} holds the token id {wrong[0]}; the model's ids are 0 to {vocabulary - 1}")
    return tokens.astype(np.int32)


def payload_bytes(datum: proto.Datum) -> int:
    """Returns a datum's size as the SDK counts it when it splits a call."""
    size = sum(len(chunk.encoded_text.tokens) for chunk in datum.model_input)
    for tensor in datum.loss_fn_inputs.values():
        sparse = tensor.sparse_csr
        size += sum(map(len, (tensor.dense, sparse.values, sparse.crow_indices, sparse.col_indices)))
    return size


def rows_of_csr(shape: tuple[int, ...], count: int, starts: np.ndarray, columns: np.ndarray, name: str) -> np.ndarray:
    """Checks a matrix of `count` values in compressed sparse rows, and returns each value's row."""
    whole = len(shape) == 2 and len(starts) == shape[0] + 1 and starts[0] == 0 and starts[-1] == count
    whole = whole and len(columns) == count and (starts[1:] >= starts[:-1]).all()
    if not whole or ((columns < 0) | (columns >= shape[1])).any():
        raise TxError(f"{name} is not a valid CSR matrix")
    return np.repeat(np.arange(shape[0]), np.diff(starts))


class DatumReader:
    def __init__(
        self, request: proto.ForwardBackwardRequest, model: ServedModel, room: int, recorded: Recorded
    ) -> None:
        self._request, self._model, self._recorded = request, model, recorded
        self._needed = ("target_tokens", *LOSSES[request.loss_fn].inputs)
        self._room = room  # in tokens × targets: sparse tensors grow when read

    def read(self) -> tuple[Arrays, list[int]]:
        """Validates the datums and joins them into arrays.

        Also returns each datum's K, the number of targets a token, or 0 if its targets are a vector.
        """
        if not self._request.data:
            raise TxError("the request has no data")
        datums, widths, tokens, widest = [], [], 0, 1
        for at, datum in enumerate(self._request.data):
            try:
                arrays, width = self._datum(datum)
            except TxError as error:
                raise type(error)(f"datum {at} of this request: {error}") from error
            datums.append(arrays)
            widths.append(width)
            tokens, widest = tokens + len(arrays["tokens"]), max(widest, arrays["target_tokens"].shape[1])
            self._check_size(tokens * widest)
        joined = {"lengths": np.array([len(each["tokens"]) for each in datums], np.int32)}
        for name in datums[0]:
            trailing = max(each[name].shape[1:] for each in datums)
            joined[name] = np.concatenate([pad(each[name], (len(each[name]), *trailing)) for each in datums])
        return joined, widths

    def _datum(self, datum: proto.Datum) -> tuple[Arrays, int]:
        loss, tokens, inputs = self._request.loss_fn, self._tokens(datum), datum.loss_fn_inputs
        known = {*self._needed, *(["logprobs"] if loss == "stable_reinforce" else [])}  # the cookbook sends them
        if unknown := [*(inputs.keys() - known), *(["head_loss_fn_inputs"] if datum.head_loss_fn_inputs else [])]:
            raise TxError(f"{loss} has no input {unknown[0]!r}; it takes {', '.join(self._needed)}")
        arrays = {}
        for name in self._needed:
            if name in inputs:
                arrays[name] = self._tensor(inputs[name], name, len(tokens))
            elif name == "weights" and self._request.forward_only:
                arrays[name] = np.zeros(arrays["target_tokens"].shape, np.float32)
            else:
                raise TxError(f"{loss} needs the input {name!r}")
        targets = check_tokens(arrays.pop("target_tokens"), self._model, "target_tokens")
        if targets.ndim == 2 and loss != "cross_entropy":
            raise TxError(f"{loss} takes one target a token; only cross_entropy takes (N, K)")
        for name, array in arrays.items():
            if array.shape != targets.shape:
                raise TxError(f"{name} has the shape {array.shape}, and target_tokens {targets.shape}")
            if not np.isfinite(array).all():
                raise TxError(f"{name} holds NaN or infinity")
        columns = {name: array.astype(np.float32).reshape(len(tokens), -1) for name, array in arrays.items()}
        columns |= {"tokens": tokens, "target_tokens": targets.reshape(len(tokens), -1)}
        if loss == "stable_reinforce":
            columns |= self._heads(datum, targets, arrays["advantages"])
        return columns, targets.shape[1] if targets.ndim == 2 else 0

    def _tokens(self, datum: proto.Datum) -> np.ndarray:
        for chunk in datum.model_input:
            if (kind := chunk.WhichOneof("chunk")) != "encoded_text":
                raise TxError(f"{kind} chunks are not offered; the model reads text")
        tokens = _from_bytes(
            b"".join(chunk.encoded_text.tokens for chunk in datum.model_input), np.int32, "model_input"
        )
        if not len(tokens):
            raise TxError("model_input is empty")
        if len(tokens) > self._model.max_length:
            raise TooLarge(f"model_input has {len(tokens)} tokens; max_sequence_length is {self._model.max_length}")
        return check_tokens(tokens, self._model, "model_input")

    def _tensor(self, tensor: proto.Tensor, name: str, length: int) -> np.ndarray:
        if tensor.dtype not in _DTYPES:
            raise TxError(f"{name} must be float32, int64 or int32")
        sparse = tensor.HasField("sparse_csr")
        values = _from_bytes(tensor.sparse_csr.values if sparse else tensor.dense, _DTYPES[tensor.dtype], name)
        shape = tuple(tensor.shape) or values.shape
        if shape[0] != length or len(shape) > 2 or shape[-1] < 1:
            raise TxError(f"{name} has the shape {shape}, and model_input has {length} tokens")
        if len(shape) == 2 and shape[1] > MAX_TARGETS:
            raise TooLarge(f"{name} has {shape[1]} columns; a token may have {MAX_TARGETS} targets")
        self._check_size(math.prod(shape))
        if not sparse:
            if values.size != math.prod(shape):
                raise TxError(f"{name} has {values.size} values, which is not its shape {shape}")
            return values.reshape(shape)
        starts = _from_bytes(tensor.sparse_csr.crow_indices, np.int64, name)
        columns = _from_bytes(tensor.sparse_csr.col_indices, np.int64, name)
        dense = np.zeros(shape, values.dtype)
        dense[rows_of_csr(shape, len(values), starts, columns, name), columns] = values
        return dense

    def _heads(self, datum: proto.Datum, targets: np.ndarray, advantages: np.ndarray) -> Arrays:
        """Builds the inputs of `stable_reinforce`: the sampler's likeliest tokens and probabilities at each target.

        Column 0 is the target's own.
        """
        shape = (len(targets), 1 + min(STABILITY_TOKENS, self._model.architecture.vocabulary))
        ids, head, in_head = np.zeros(shape, np.int32), np.zeros(shape, np.float32), np.zeros(shape, np.float32)
        ids[:, 0], at = targets, 0
        for span in datum.loss_fn_input_spans:
            sampled = span.HasField("sampled_tokens")
            run = span.sampled_tokens if sampled else span.prompt_tokens
            if run.length < 0 or run.offset < 0:
                raise TxError("a provenance span has a negative length or offset")
            ours, theirs = slice(at, at + run.length), slice(run.offset, run.offset + run.length)
            if sampled:
                record = self._recorded(run.sequence_id)
                if not np.array_equal(record["tokens"][theirs], targets[ours]):
                    raise TxError(f"the targets from {at} on are not the tokens of the sequence {run.sequence_id}")
                ids[ours, 1:], head[ours, 1:], in_head[ours, 1:] = record["head_ids"][theirs], record["head"][theirs], 1
            at += run.length
        if at != len(targets) or advantages[in_head[:, 1] == 0].any():
            raise TxError("stable_reinforce needs a sampled provenance span for every target that has an advantage")
        return {"target_tokens": ids, "head": head, "in_head": in_head}

    def _check_size(self, cells: int) -> None:
        if cells > self._room:
            raise TooLarge(f"the request has over {self._room:,} targets, counting each token's as the widest's")


def _from_bytes(data: bytes, dtype: type, name: str) -> np.ndarray:
    if len(data) % np.dtype(dtype).itemsize:
        raise TxError(f"{name} ends in the middle of a number")
    return np.frombuffer(data, dtype)
