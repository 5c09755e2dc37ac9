"""Logprobs from hidden states, a chunk of nodes at a time, so that no tokens × vocabulary tensor is kept."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int64
from torch import Tensor

from skyrl_train.kernels import operations
from skyrl_train.kernels.proof import takes
from skyrl_train.models.matmul import held_gradient, linear, weight_gradient
from skyrl_train.packing import Support

OUTSIDE = -1e30  # a logit outside the support; an infinite one would make `0 * logprob` NaN
CHUNK_LOGITS = 2**24  # 64 MiB in float32
GPU_CHUNK_LOGITS = 2**28  # each chunk reads the whole head and adds to its gradient, so a few rows would starve a GPU

type ChunkLoss = Callable[[Float[Tensor, " chunk"], Float[Tensor, " chunk"], slice], Float[Tensor, ""]]
"""Takes the logprobs and the entropies of a slice of the edges, and returns their part of the loss."""


@dataclass(frozen=True)
class Edges:
    rows: Int64[Tensor, " edges"]  # the hidden state that each edge leaves; rising, and leaving no row out
    labels: Int64[Tensor, " edges"]
    temperature: float
    cap: float | None = None  # the head's logits are `cap * tanh(x / cap)`
    support: Support | None = None  # the ids that each edge's softmax is over; None: all
    # The weight's gradient, until a backward pass takes it. Calls that share the list hold one such tensor in all,
    # which is right as long as their losses are only ever summed.
    pending: list[Tensor] = field(default_factory=list)


@dataclass(frozen=True)
class Teacher:
    """Another model's head at the same edges, whose exact KL from ours is added to the loss."""

    hidden: Tensor  # a row for each of ours, or without a `weight` the logits
    weight: Tensor | None
    cap: float | None
    loss_weights: Float[Tensor, " edges"]
    kl: Float[Tensor, " edges"]  # is filled in


@torch.no_grad()
def score(hidden: Tensor, weight: Tensor | None, edges: Edges) -> tuple[Tensor, Tensor]:
    """Each edge's logprob, and the entropy of the distribution that it was drawn from.

    The `weight` is cast to the type of `hidden`. Without one, `hidden` holds the logits already.
    """
    if not len(hidden):
        return hidden.new_zeros(0, dtype=torch.float32), hidden.new_zeros(0, dtype=torch.float32)
    if edges.support is not None:
        hidden, edges = hidden[edges.rows], _row_each(edges)
    chunks = [(chunk.logprobs, chunk.entropies) for chunk in _chunks(hidden, _cast(weight, hidden), edges)]
    return torch.cat([logprobs for logprobs, _ in chunks]), torch.cat([entropies for _, entropies in chunks])


def score_with_loss(
    hidden: Tensor, weight: Tensor | None, edges: Edges, loss: ChunkLoss, teacher: Teacher | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The summed loss, which alone has a gradient, and then what `score` returns."""
    if not len(hidden):  # a rank with no target must still give every weight a gradient, as the others do
        return (hidden.sum() + (0 if weight is None else weight[:0].sum())).float(), *score(hidden, weight, edges)
    if edges.support is not None:
        teacher = teacher and replace(teacher, hidden=teacher.hidden[edges.rows])
        hidden, edges = hidden.index_select(0, edges.rows), _row_each(edges)
    return _HeadLoss.apply(hidden, weight, edges, loss, teacher)


def _cast(weight: Tensor | None, hidden: Tensor) -> Tensor | None:
    return None if weight is None else weight.to(hidden.dtype)


def _row_each(edges: Edges) -> Edges:
    """Gives each edge a row of its own, since two that leave one node may have been drawn from different sets."""
    return replace(edges, rows=torch.arange(len(edges.rows), device=edges.rows.device))


@dataclass(frozen=True)
class _Chunk:
    rows: slice
    edges: slice
    edge_rows: Tensor  # counted from the chunk's first row
    columns: Tensor | None  # the ids that are in any of its supports; None: all
    labels: Tensor  # counted in those columns
    probs: Float[Tensor, "rows columns"]
    p_log_p: Float[Tensor, "rows columns"] | None  # if it was worked out on the way
    logprobs: Float[Tensor, " edges"]
    entropies: Float[Tensor, " edges"]
    cap_slopes: Float[Tensor, "rows columns"] | None  # of the capped logits, by those before the cap
    p_log_ratio: Float[Tensor, "rows columns"] | None  # to a teacher; a row's sum is its KL


def _chunks(hidden: Tensor, weight: Tensor | None, edges: Edges, teacher: Teacher | None = None) -> Iterator[_Chunk]:
    vocabulary = hidden.shape[1] if weight is None else len(weight)
    step = max(1, (GPU_CHUNK_LOGITS if hidden.is_cuda else CHUNK_LOGITS) // vocabulary)
    starts = torch.arange(0, len(hidden) + step, step, device=hidden.device)
    bounds = torch.searchsorted(edges.rows, starts).tolist()
    for index, start in enumerate(range(0, len(hidden), step)):
        rows, span = slice(start, start + step), slice(bounds[index], bounds[index + 1])
        edge_rows, labels, columns, outside = edges.rows[span] - start, edges.labels[span], None, None
        if edges.support is not None:
            columns, outside = _columns(edges.support.take(np.arange(span.start, span.stop)), hidden.device)
            labels = torch.searchsorted(columns, labels.contiguous())
        logits, cap_slopes = _logits(hidden[rows], weight, columns, edges.cap)
        if outside is None and teacher is None and takes(logits):
            chosen = (logits if edges.temperature == 1 else logits.div_(edges.temperature))[edge_rows, labels]
            top, log_total, entropies = (each[edge_rows] for each in operations.softmax_(logits))
            chosen = chosen - top - log_total
            yield _Chunk(rows, span, edge_rows, columns, labels, logits, None, chosen, entropies, cap_slopes, None)
            continue
        logprobs = _log_softmax(logits, edges.temperature, outside)
        probs, p_log_ratio = torch.exp(logprobs, out=logits), None
        if teacher is not None:
            theirs = _logits(teacher.hidden[rows], teacher.weight, columns, teacher.cap)[0]
            theirs = _log_softmax(theirs, edges.temperature, outside)[:, : probs.shape[1]]  # it may have more padding
            p_log_ratio = (logprobs - theirs).mul_(probs)
        chosen = logprobs[edge_rows, labels]
        p_log_p = logprobs.mul_(probs)
        entropies = -p_log_p.sum(-1)[edge_rows]
        yield _Chunk(rows, span, edge_rows, columns, labels, probs, p_log_p, chosen, entropies, cap_slopes, p_log_ratio)


def _columns(support: Support, device: torch.device) -> tuple[Tensor, Tensor]:
    """The ids that are in any of the sets, and for each set which of those are outside it."""
    columns, places = np.unique(support.ids, return_inverse=True)
    outside = np.ones((len(support.sizes), len(columns)), dtype=bool)
    outside[np.repeat(np.arange(len(outside)), support.sizes), places] = False
    return torch.from_numpy(columns).to(device, torch.int64), torch.from_numpy(outside).to(device)


def _logits(hidden: Tensor, weight: Tensor | None, columns: Tensor | None, cap: float | None) -> tuple[Tensor, Any]:
    """The logits as a new tensor, and if they are capped, their slopes by those before the cap."""
    if weight is None:
        logits = (hidden if columns is None else hidden[:, columns]).to(torch.float32, copy=True)
    else:
        logits = linear(hidden, weight if columns is None else weight[columns]).float()
    if not cap:
        return logits, None
    slopes = logits.div_(cap).tanh_().square().neg_().add_(1)
    return logits.mul_(cap), slopes


def _log_softmax(logits: Tensor, temperature: float, outside: Tensor | None) -> Tensor:
    if temperature != 1:
        logits /= temperature
    return (logits if outside is None else logits.masked_fill_(outside, OUTSIDE)).log_softmax(-1)


def _logit_gradient(chunk: _Chunk, slopes: Tensor, entropy_slopes: Tensor | None, kl_slopes: Tensor | None) -> Tensor:
    """The loss's gradient with respect to the tempered logits.

    It is summed over the edges that leave a row, and overwrites the chunk.

    A logprob's gradient is `one_hot(label) - probs`, an entropy's is `-probs * (logprobs + entropy)`, and a KL's is
    `probs * (log_ratio - kl)`.
    """

    def by_row(values: Tensor) -> Tensor:
        return values.new_zeros(len(chunk.probs)).index_add_(0, chunk.edge_rows, values)[:, None]

    of_probs = by_row(slopes if entropy_slopes is None else slopes + entropy_slopes * chunk.entropies)
    if kl_slopes is not None and chunk.p_log_ratio is not None:
        of_probs += by_row(kl_slopes) * chunk.p_log_ratio.sum(-1, keepdim=True)
    p_log_p = chunk.p_log_p
    if entropy_slopes is not None and p_log_p is None:
        p_log_p = torch.xlogy(chunk.probs, chunk.probs)
    grad = chunk.probs.mul_(-of_probs)
    if entropy_slopes is not None and p_log_p is not None:
        grad.addcmul_(p_log_p, -by_row(entropy_slopes))
    if kl_slopes is not None and chunk.p_log_ratio is not None:
        grad.addcmul_(chunk.p_log_ratio, by_row(kl_slopes))
    grad.view(-1).index_add_(0, chunk.edge_rows * grad.shape[1] + chunk.labels, slopes)
    return grad if chunk.cap_slopes is None else grad.mul_(chunk.cap_slopes)


def _hidden_gradient(grad: Tensor, weight: Tensor | None, columns: Tensor | None, width: int) -> Tensor:
    if weight is None:
        return grad if columns is None else grad.new_zeros(len(grad), width).index_copy_(1, columns, grad)
    return linear(grad, (weight if columns is None else weight[columns]).T)


class _HeadLoss(torch.autograd.Function):
    """Computes the head and the loss together, a chunk at a time.

    It takes the gradient in the forward pass, while a chunk's logits exist. Otherwise they would be computed twice.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor | None, edges: Edges, loss: ChunkLoss, teacher: Teacher | None
    ) -> tuple[Tensor, ...]:
        grad_hidden, grad_weight = torch.empty_like(hidden), edges.pending.pop() if edges.pending else None
        ctx.in_place = weight is not None and (held := held_gradient(weight)) is not None
        grad_weight = held if ctx.in_place else grad_weight
        weight = _cast(weight, hidden)  # here, or autograd would round the gradient to that type and back
        total, logprobs, entropies = hidden.new_zeros((), dtype=torch.float32), [], []
        for chunk in _chunks(hidden, weight, edges, teacher):
            with torch.enable_grad():
                leaves = [each.detach().requires_grad_() for each in (chunk.logprobs, chunk.entropies)]
                part = loss(leaves[0], leaves[1], chunk.edges)
                slopes, entropy_slopes = torch.autograd.grad(part / edges.temperature, leaves, allow_unused=True)
            slopes = torch.zeros_like(chunk.logprobs) if slopes is None else slopes  # a loss of the entropy alone
            total += part.detach()
            logprobs.append(chunk.logprobs)
            entropies.append(chunk.entropies)
            kl_slopes = None
            if teacher is not None and chunk.p_log_ratio is not None:
                teacher.kl[chunk.edges] = kl = chunk.p_log_ratio.sum(-1)[chunk.edge_rows]
                total += (kl * teacher.loss_weights[chunk.edges]).sum()
                kl_slopes = teacher.loss_weights[chunk.edges] / edges.temperature
            grad = _logit_gradient(chunk, slopes, entropy_slopes, kl_slopes).to(hidden.dtype)
            grad_hidden[chunk.rows] = _hidden_gradient(grad, weight, chunk.columns, hidden.shape[1])
            if ctx.needs_input_grad[1] and chunk.columns is None:
                grad_weight = weight_gradient(grad, hidden[chunk.rows], grad_weight).float()
            elif ctx.needs_input_grad[1] and weight is not None and chunk.columns is not None:
                grad_weight = torch.zeros_like(weight, dtype=torch.float32) if grad_weight is None else grad_weight
                grad_weight.index_add_(0, chunk.columns, weight_gradient(grad, hidden[chunk.rows]).float())
        ctx.grad_hidden, ctx.pending = grad_hidden, edges.pending
        if grad_weight is not None and not ctx.in_place:
            ctx.shape = grad_weight.shape
            edges.pending.append(grad_weight)
        scores = torch.cat(logprobs), torch.cat(entropies)
        ctx.mark_non_differentiable(*scores)
        return total, *scores

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_weight = ctx.grad_hidden.mul_(grad), None
        del ctx.grad_hidden  # it is scaled in place, so a second backward pass must fail
        if ctx.in_place and grad != 1:
            raise ValueError("the head's gradient has been added in place, so its loss cannot be scaled")
        if ctx.needs_input_grad[1] and not ctx.in_place:
            # Zeros if another call took it, since ranks must agree on what has a gradient.
            grad_weight = ctx.pending.pop().mul_(grad) if ctx.pending else grad.new_zeros(ctx.shape)
        return grad_hidden, grad_weight, None, None, None
