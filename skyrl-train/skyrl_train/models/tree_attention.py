"""Attention in which each node of a prefix tree sees itself and its ancestors."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from skyrl_train.kernels import operations
from skyrl_train.kernels.proof import takes
from skyrl_train.models.attention import MASKED_QUERIES, AttentionOptions, masked_attention, of_one_size
from skyrl_train.models.flex_attention import attend_by_blocks, block_mask, flex_works
from skyrl_train.packing import Segment

TREE_ATTENTION = "skyrl_tree"
BACKWARD_KEYS = 256  # at a time: the CPU kernel skips little of what the causal mask hides

type Kernel = Literal["runs", "flex", "plain"]


def choose_kernel(device: torch.device, dtype: torch.dtype, *head_sizes: int) -> Kernel:
    """Picks the best attention kernel that works here. Call it outside any pass, since it may run one of its own."""
    if device.type == "cpu":
        return "runs"
    return "flex" if all(flex_works(device, dtype, size) for size in head_sizes) else "plain"


class TreeLayout:
    """Describes a prefix tree to attention, and runs the chosen kernel over it.

    It is passed to a model's forward as `tree=`, and by transformers on to each layer's attention.

    No kernel makes a mask of nodes by nodes.
    """

    def __init__(self, runs: Sequence[Segment], device: torch.device, kernel: Kernel | None = None) -> None:
        self.runs, self.device = runs, device
        self._kernel = kernel or ("runs" if device.type == "cpu" else "plain")
        self._plan: Any = None
        if self._kernel == "plain":
            self._plan = PlainPacking(runs, device)
        elif self._kernel == "flex":
            self._plan = block_mask(runs, device)
        self._chunks: dict[int | None, list[tuple[slice, Tensor]]] = {}  # by window

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Float[Tensor, "1 heads nodes dim"]:
        if self._kernel == "runs" and takes(query, key, value, or_bfloat16=True):
            return _CompiledAttention.apply(query, key, value, self._run_table, scale)
        if self._kernel == "runs":
            return _AttentionByRuns.apply(query, key, value, self.runs, scale)
        if self._kernel == "flex":
            return attend_by_blocks(query, key, value, self._plan, scale)
        return self._plan.attend(query, key, value, scale)

    def attend_with(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """Attention with a window, a cap or sinks. It takes a chunk of queries at a time, and keeps no scores."""
        if options.is_plain(self._longest):
            return self.attend(query, key, value, options.scale)
        if options.window not in self._chunks:
            self._chunks[options.window] = self._chunks_within(options.window or self._longest)

        def attend(rows: slice, keys: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            ends, depths = self._on_device
            nodes = torch.arange(rows.start, rows.stop, device=self.device)[:, None]
            sees = (keys <= nodes) & (nodes < ends[keys])
            sees &= depths[rows, None] - depths[keys] < (options.window or self._longest)
            return masked_attention(query, key.index_select(2, keys), value.index_select(2, keys), sees, options)

        chunks = zip(self._chunks[options.window], query.split(MASKED_QUERIES, 2), strict=True)
        keeping_nothing: Any = functools.partial(checkpoint, attend, use_reentrant=False, preserve_rng_state=False)
        return torch.cat([keeping_nothing(*chunk, part, key, value) for chunk, part in chunks], 2)

    @functools.cached_property
    def _run_table(self) -> Tensor:
        return torch.tensor(self.runs)

    @functools.cached_property
    def _ends_and_depths(self) -> tuple[Tensor, Tensor]:
        """For each node, where its subtree ends and how many ancestors it has."""
        starts, stops, run_ends = self._run_table.T
        ends = run_ends.repeat_interleave(stops - starts)
        closed = ends.bincount().cumsum(0)[: len(ends)]  # the nodes before each whose subtrees it is not in
        return ends, torch.arange(len(ends)) - closed

    @functools.cached_property
    def _on_device(self) -> list[Tensor]:
        return [each.to(self.device) for each in self._ends_and_depths]

    @functools.cached_property
    def _longest(self) -> int:
        return int(self._ends_and_depths[1].max()) + 1

    def _chunks_within(self, window: int) -> list[tuple[slice, Tensor]]:
        """Each chunk of queries, with the keys that any of them may see."""
        (ends, depths), chunks = self._ends_and_depths, []
        for start in range(0, len(ends), MASKED_QUERIES):
            rows = slice(start, min(start + MASKED_QUERIES, len(ends)))
            seen = (ends[: rows.stop] > start) & (depths[: rows.stop] > depths[rows].min() - window)
            chunks.append((rows, seen.nonzero()[:, 0].to(self.device)))
        return chunks


def tree_attention(
    module: nn.Module,
    query: Float[Tensor, "1 heads nodes dim"],
    key: Float[Tensor, "1 kv_heads nodes dim"],
    value: Float[Tensor, "1 kv_heads nodes value_dim"],
    attention_mask: None,
    *,
    tree: TreeLayout | None = None,
    **keywords: Any,
) -> tuple[Float[Tensor, "1 nodes heads value_dim"], None]:
    if tree is None:
        raise NotImplementedError("it passes no keywords on to its attention")
    options = AttentionOptions.of(query, attention_mask, keywords)
    query, key, padded = of_one_size(query, key, value)
    out = tree.attend_with(query, key, padded, options)
    return (out if out.shape[-1] == value.shape[-1] else out[..., : value.shape[-1]]).transpose(1, 2).contiguous(), None


AttentionInterface.register(TREE_ATTENTION, tree_attention)


class _CompiledAttention(torch.autograd.Function):
    """Tree attention on a CPU, by our own kernel. That works in float32, which is faster than torch's in bfloat16."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, runs: Tensor, scale: float) -> Tensor:
        query, key, value = (each.contiguous() for each in (query[0].transpose(0, 1), key[0], value[0]))
        out, lse = operations.tree_attention(query.float(), key.float(), value.float(), runs, scale)
        ctx.save_for_backward(runs, out := out.to(query.dtype), lse, query, key, value)
        ctx.scale = scale
        return out.transpose(0, 1)[None]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        runs, *saved = ctx.saved_tensors
        grad, out, lse, query, key, value = (each.float() for each in (grad[0].transpose(0, 1), *saved))
        query, key, value = operations.tree_attention_backward(grad, out, lse, query, key, value, runs, ctx.scale)
        return query.transpose(0, 1)[None], key[None], value[None], None, None


class _AttentionByRuns(torch.autograd.Function):
    """Tree attention on a CPU by torch's kernel, one run of nodes at a time. It needs no mask and copies no key.

    The nodes that see a run are one slice that starts with the run, so each run is one causal attention with more
    queries than keys. A node's parts are joined by their log-sum-exps, as flash attention joins its blocks (Dao et
    al. 2022). Given the joined output, the same kernel's backward gives each part's exact gradient.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, runs: Sequence[Segment], scale: float) -> Tensor:
        _, heads, nodes, dim = query.shape
        out = torch.zeros(1, nodes, heads, dim).transpose(1, 2)
        lse = torch.full((1, nodes, heads), -torch.inf).transpose(1, 2)
        for start, stop, end in runs:
            part, part_lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                query[:, :, start:end], key[:, :, start:stop], value[:, :, start:stop], is_causal=True, scale=scale
            )
            so_far = lse[:, :, start:end]
            out[:, :, start:end].lerp_(part.float(), torch.sigmoid(part_lse - so_far)[..., None])
            so_far.copy_(torch.logaddexp(so_far, part_lse))
        out = out.to(query.dtype)
        ctx.save_for_backward(query, key, value, out, lse)
        ctx.runs, ctx.scale = runs, scale
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, out, lse = ctx.saved_tensors
        # The kernel gives a thread a whole key head, which divides badly. As a batch, each query head is a job.
        grad, query, out, lse = (each[0].unflatten(0, (key.shape[1], -1)) for each in (grad, query, out, lse))
        keys, values = (each[0, :, None].expand(-1, query.shape[1], -1, -1) for each in (key, value))
        grad_query = torch.zeros_like(query, dtype=torch.float32)
        grad_key, grad_value = torch.empty_like(key), torch.empty_like(value)
        for first, stop, end in ctx.runs:
            for start in range(first, stop, BACKWARD_KEYS):
                seers, seen = (
                    (slice(None), slice(None), slice(start, at)) for at in (end, min(start + BACKWARD_KEYS, stop))
                )
                inputs = grad[seers], query[seers], keys[seen], values[seen], out[seers], lse[seers]
                parts = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                    *inputs, 0.0, True, scale=ctx.scale
                )
                grad_query[seers] += parts[0]
                grad_key[seen], grad_value[seen] = parts[1].sum(1), parts[2].sum(1)
        return grad_query.flatten(0, 1)[None].to(query.dtype), grad_key, grad_value, None, None


class PlainPacking:
    def __init__(self, runs: Sequence[Segment], device: torch.device) -> None:
        paths: list[Tensor] = []
        stem: list[Segment] = []
        for run in runs:
            stem = [*(above for above in stem if above.end > run.start), run]
            if run.stop == run.end:
                paths.append(torch.cat([torch.arange(start, stop) for start, stop, _ in stem]))
        nodes = torch.cat(paths)
        # Depth-first, a node's first copy is the first to pass all before it.
        firsts = torch.searchsorted(nodes.cummax(0).values, torch.arange(runs[-1].stop))
        self.lengths = [len(path) for path in paths]
        self._bounds = torch.tensor([0, *itertools.accumulate(self.lengths)], dtype=torch.int32, device=device)
        self._nodes, self._firsts = nodes.to(device), firsts.to(device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        # Not every kernel takes fewer key heads than query heads.
        key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
        query, key, value = (part[0].transpose(0, 1).index_select(0, self._nodes) for part in (query, key, value))
        if has_flash(query):
            sizes = (self._bounds, self._bounds, max(self.lengths), max(self.lengths))
            out = varlen_attn(query, key, value, *sizes, scale=scale, window_size=(-1, 0))
            assert isinstance(out, Tensor)
        else:
            out = self._one_by_one(query, key, value, scale)
        return out.index_select(0, self._firsts).transpose(0, 1)[None]

    def _one_by_one(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        paths = zip(*(part.transpose(0, 1)[None].split(self.lengths, 2) for part in (query, key, value)), strict=True)
        outs = [F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale) for q, k, v in paths]
        return torch.cat(outs, 2)[0].transpose(0, 1)


def has_flash(query: Tensor) -> bool:
    """Whether flash attention can take this query. Flash attention takes 16-bit numbers, on Ampere or later."""
    fits = query.is_cuda and query.element_size() == 2 and query.shape[-1] % 8 == 0 and query.shape[-1] <= 256
    return fits and torch.cuda.get_device_capability(query.device) >= (8, 0)
