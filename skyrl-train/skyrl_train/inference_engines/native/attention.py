"""Attention over the slots of the KV cache. A step's indices are worked out once, and serve every layer."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from skyrl_train.inference_engines.native.kv_cache import PADDING_SLOT, LayerCache
from skyrl_train.inference_engines.native.scheduler import Span
from skyrl_train.kernels import operations
from skyrl_train.kernels.proof import takes
from skyrl_train.models.attention import MASKED_QUERIES, AttentionOptions, beside_sinks, capped, masked_attention

QUERY_CHUNK = 1024  # bounds the mask of a prompt that continues a cached prefix
GATHER_SLOTS = 2**16  # bounds the KV that is copied out of the cache at once

type Heads = Float[Tensor, "tokens heads dim"]


def attend_to_prompt(query: Heads, cache: LayerCache, slots: Tensor, options: AttentionOptions) -> Heads:
    """Causal attention of the last tokens of the sequence in `slots`."""
    key, value = cache.index_select(0, slots).to(query.dtype).permute(1, 2, 0, 3)[:, None]
    query, known = query.transpose(0, 1)[None], len(slots) - len(query)
    if not known and options.is_plain(len(slots)):
        out = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=options.scale, enable_gqa=True)
        return out[0].transpose(0, 1)
    parts, window = [], options.window or len(slots)
    for chunk in query.split(QUERY_CHUNK if options.is_plain(0) else MASKED_QUERIES, dim=2):
        seen = slice(max(known + 1 - window, 0), known + chunk.shape[2])
        sees = torch.ones(chunk.shape[2], seen.stop - seen.start, dtype=torch.bool, device=query.device)
        sees.tril_(known - seen.start).triu_(known - seen.start + 1 - window)
        parts.append(masked_attention(chunk, key[:, :, seen], value[:, :, seen], sees, options))
        known = seen.stop
    return torch.cat(parts, dim=2)[0].transpose(0, 1)


class DecodeAttention:
    """Attention of one token for each sequence.

    On a CPU our kernel reads the cache in place. Otherwise the KV is copied out. Sequences that share a prefix, such as
    a group's prompt, then read it once, in one matrix product. Each reads the rest of its own, and the two parts are
    joined by their log-sum-exps (Juravsky et al. 2024, "Hydragen").
    """

    def __init__(
        self, spans: Sequence[Span], heads: int, like: LayerCache, window: int | None = None, cap: float | None = None
    ) -> None:
        in_place, seen = _reads_in_place(like) and not cap, [span.slots[-(window or 0) :] for span in spans]
        splits = [0] * len(seen) if in_place else _shared_lengths(seen)
        sharers = defaultdict(list)
        for row, split in enumerate(splits):
            if split:
                sharers[seen[row][0], seen[row][split - 1]].append(row)
        shared = [_Read(rows, seen[rows[0]][: splits[rows[0]]]) for rows in sharers.values()]
        own = [_Read([row], slots[splits[row] :]) for row, slots in enumerate(seen)]
        self._own = _ReadsInPlace(own) if in_place else _Reads(own, len(spans), like, cap)
        self._shared = _Reads(shared, len(spans), like, cap) if shared else None
        self._shares = torch.tensor([split > 0 for split in splits], device=like.device)[:, None]

    def __call__(self, query: Heads, cache: LayerCache, sinks: Tensor | None = None) -> Heads:
        out, lse = self._own(query, cache)
        if self._shared is not None:
            shared, shared_lse = self._shared(query, cache)
            out.lerp_(shared, (torch.sigmoid(shared_lse - lse) * self._shares)[..., None].to(out.dtype))
            lse = lse if sinks is None else torch.where(self._shares, torch.logaddexp(lse, shared_lse), lse)
        return out if sinks is None else beside_sinks(out, lse, sinks)


def _shared_lengths(sequences: Sequence[NDArray[np.int64]]) -> list[int]:
    """For each sequence, the prefix whose sharing saves it the most reading. Any choice gives the same result."""
    flat = np.concatenate(sequences)
    saved = 1 - 1 / np.bincount(flat)[flat]
    lengths, start = [], 0
    for slots in sequences:
        savings = np.arange(len(slots), dtype=np.float64)  # by prefix length; the last token is always its own
        savings[1:] *= saved[start : start + len(slots) - 1]
        lengths.append(int(savings.argmax()))
        start += len(slots)
    return lengths


class _Read(NamedTuple):
    rows: list[int]  # these queries attend to
    slots: NDArray[np.int64]  # these slots


class _Reads:
    """Attends to copies of the cached KV, in padded batches of reads of similar length.

    A row that is in no read gets another's result.
    """

    def __init__(self, reads: list[_Read], rows: int, like: Tensor, cap: float | None) -> None:
        self._attend = functools.partial(attend_plainly, cap=cap) if cap else _attend
        self._batches = []
        places, filled = np.zeros(rows, dtype=np.int64), 0
        for batch in _batch_by_length(reads):
            queries = np.zeros((len(batch), max(len(read.rows) for read in batch)), dtype=np.int64)
            slots = np.full((len(batch), len(batch[0].slots)), PADDING_SLOT, dtype=np.int64)
            for index, read in enumerate(batch):
                queries[index, : len(read.rows)], slots[index, : len(read.slots)] = read.rows, read.slots
                places[read.rows] = filled + index * queries.shape[1] + np.arange(len(read.rows))
            filled += queries.size
            bias = torch.from_numpy(np.where(slots == PADDING_SLOT, -np.inf, 0))[:, None, None].to(like)
            self._batches.append((*(torch.from_numpy(a.ravel()).to(like.device) for a in (queries, slots)), bias))
        self._places = torch.from_numpy(places).to(like.device)

    def __call__(self, query: Heads, cache: LayerCache) -> tuple[Heads, Float[Tensor, "tokens heads"]]:
        (_, heads, dim), kv_heads = query.shape, cache.shape[2]
        outs, lses = [], []
        for rows, slots, bias in self._batches:
            reads = len(bias)
            key, value = cache.index_select(0, slots).view(reads, -1, 2, kv_heads, dim).permute(2, 0, 3, 1, 4)
            # All the query heads of all the rows that read one key head become that head's queries.
            queries = query.index_select(0, rows).view(reads, -1, kv_heads, heads // kv_heads, dim).transpose(1, 2)
            out, lse = self._attend(queries.flatten(2, 3), key, value, bias)
            outs.append(out.reshape(queries.shape).transpose(1, 2).reshape(-1, heads, dim))
            lses.append(lse.reshape(queries.shape[:-1]).transpose(1, 2).reshape(-1, heads))
        return torch.cat(outs).index_select(0, self._places), torch.cat(lses).index_select(0, self._places)


def _reads_in_place(cache: LayerCache) -> bool:
    return takes(cache, or_bfloat16=True)


class _ReadsInPlace:
    """Attends to the cached KV in place, with one read for each row, by our kernel for a CPU.

    Copying the keys and values would take longer than the rest.
    """

    def __init__(self, reads: list[_Read]) -> None:
        self._slots = torch.from_numpy(np.concatenate([read.slots for read in reads], dtype=np.int64))
        self._bounds = torch.tensor([0, *(len(read.slots) for read in reads)]).cumsum(0)

    def __call__(self, query: Heads, cache: LayerCache) -> tuple[Heads, Float[Tensor, "tokens heads"]]:
        out, lse = operations.decode_attention(query.float(), cache, self._slots, self._bounds)
        return out.to(query.dtype), lse


def _batch_by_length(reads: list[_Read]) -> Iterator[list[_Read]]:
    batch: list[_Read] = []
    for read in sorted(reads, key=lambda read: -len(read.slots)):
        width = len(batch[0].slots) if batch else 0
        if width > 2 * len(read.slots) + 64 or width * (len(batch) + 1) > GATHER_SLOTS:
            yield batch
            batch = []
        batch.append(read)
    yield batch


def _attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    if query.is_cpu:
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, attn_mask=bias)
    return attend_plainly(query, key, value, bias)


def attend_plainly(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, cap: float | None = None
) -> tuple[Tensor, Tensor]:
    """Attention and its log-sum-exp, on any device."""
    scores = capped(query.float() @ key.float().mT * query.shape[-1] ** -0.5, cap) + bias
    return scores.softmax(-1).to(value.dtype) @ value, scores.logsumexp(-1)
