"""Logprobs from hidden states, a chunk of nodes at a time, so that no tokens × vocabulary tensor is kept."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from jaxtyping import Float, Int64
from torch import Tensor

from skyrl_train.models.matmul import linear, weight_gradient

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
    # The weight's gradient, until a backward pass takes it. Calls that share the list hold one such tensor in all,
    # which is right as long as their losses are only ever summed.
    pending: list[Tensor] = field(default_factory=list)


@torch.no_grad()
def score(hidden: Tensor, weight: Tensor | None, edges: Edges) -> tuple[Tensor, Tensor]:
    """Each edge's logprob, and the entropy of the distribution that it was drawn from.

    Without a `weight`, `hidden` holds the logits already.
    """
    if not len(hidden):
        return hidden.new_zeros(0, dtype=torch.float32), hidden.new_zeros(0, dtype=torch.float32)
    chunks = [(chunk.logprobs, chunk.entropies) for chunk in _chunks(hidden, weight, edges)]
    return torch.cat([logprobs for logprobs, _ in chunks]), torch.cat([entropies for _, entropies in chunks])


def score_with_loss(
    hidden: Tensor, weight: Tensor | None, edges: Edges, loss: ChunkLoss
) -> tuple[Tensor, Tensor, Tensor]:
    """The summed loss, which alone has a gradient, and then what `score` returns."""
    if not len(hidden):  # a rank with no target must still give every weight a gradient, as the others do
        return (hidden.sum() + (0 if weight is None else weight[:0].sum())).float(), *score(hidden, weight, edges)
    return _HeadLoss.apply(hidden, weight, edges, loss)


@dataclass(frozen=True)
class _Chunk:
    rows: slice
    edges: slice
    edge_rows: Tensor  # counted from the chunk's first row
    probs: Float[Tensor, "rows vocabulary"]
    p_log_p: Float[Tensor, "rows vocabulary"]
    logprobs: Float[Tensor, " edges"]
    entropies: Float[Tensor, " edges"]
    cap_slopes: Float[Tensor, "rows vocabulary"] | None  # of the capped logits, by those before the cap


def _chunks(hidden: Tensor, weight: Tensor | None, edges: Edges) -> Iterator[_Chunk]:
    vocabulary = hidden.shape[1] if weight is None else len(weight)
    step = max(1, (GPU_CHUNK_LOGITS if hidden.is_cuda else CHUNK_LOGITS) // vocabulary)
    starts = torch.arange(0, len(hidden) + step, step, device=hidden.device)
    bounds = torch.searchsorted(edges.rows, starts).tolist()
    for index, start in enumerate(range(0, len(hidden), step)):
        rows, span = slice(start, start + step), slice(bounds[index], bounds[index + 1])
        edge_rows = edges.rows[span] - start
        logits = hidden[rows].to(torch.float32, copy=True) if weight is None else linear(hidden[rows], weight).float()
        cap_slopes = None
        if edges.cap:
            cap_slopes = logits.div_(edges.cap).tanh_().square().neg_().add_(1)
            logits *= edges.cap
        if edges.temperature != 1:
            logits /= edges.temperature
        logprobs = logits.log_softmax(-1)
        probs = torch.exp(logprobs, out=logits)
        chosen = logprobs[edge_rows, edges.labels[span]]
        p_log_p = logprobs.mul_(probs)
        yield _Chunk(rows, span, edge_rows, probs, p_log_p, chosen, -p_log_p.sum(-1)[edge_rows], cap_slopes)


def _logit_gradient(chunk: _Chunk, labels: Tensor, slopes: Tensor, entropy_slopes: Tensor | None) -> Tensor:
    """The loss's gradient with respect to the tempered logits.

    It is summed over the edges that leave a row, and overwrites the chunk.

    A logprob's gradient is `one_hot(label) - probs`, and an entropy's is `-probs * (logprobs + entropy)`.
    """

    def by_row(values: Tensor) -> Tensor:
        return values.new_zeros(len(chunk.probs)).index_add_(0, chunk.edge_rows, values)[:, None]

    if entropy_slopes is None:
        grad = chunk.probs.mul_(-by_row(slopes))
    else:
        grad = chunk.probs.mul_(-by_row(slopes + entropy_slopes * chunk.entropies))
        grad.addcmul_(chunk.p_log_p, -by_row(entropy_slopes))
    grad.view(-1).index_add_(0, chunk.edge_rows * grad.shape[1] + labels, slopes)
    return grad if chunk.cap_slopes is None else grad.mul_(chunk.cap_slopes)


class _HeadLoss(torch.autograd.Function):
    """Computes the head and the loss together, a chunk at a time.

    It takes the gradient in the forward pass, while a chunk's logits exist. Otherwise they would be computed twice.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor | None, edges: Edges, loss: ChunkLoss) -> tuple[Tensor, ...]:
        grad_hidden, grad_weight = torch.empty_like(hidden), edges.pending.pop() if edges.pending else None
        total, logprobs, entropies = hidden.new_zeros((), dtype=torch.float32), [], []
        for chunk in _chunks(hidden, weight, edges):
            with torch.enable_grad():
                leaves = [each.detach().requires_grad_() for each in (chunk.logprobs, chunk.entropies)]
                part = loss(leaves[0], leaves[1], chunk.edges)
                slopes, entropy_slopes = torch.autograd.grad(part / edges.temperature, leaves, allow_unused=True)
            slopes = torch.zeros_like(chunk.logprobs) if slopes is None else slopes  # a loss of the entropy alone
            total += part.detach()
            logprobs.append(chunk.logprobs)
            entropies.append(chunk.entropies)
            grad = _logit_gradient(chunk, edges.labels[chunk.edges], slopes, entropy_slopes).to(hidden.dtype)
            grad_hidden[chunk.rows] = grad if weight is None else linear(grad, weight.T)
            if ctx.needs_input_grad[1]:
                grad_weight = weight_gradient(grad, hidden[chunk.rows], grad_weight).float()
        ctx.grad_hidden, ctx.pending = grad_hidden, edges.pending
        if grad_weight is not None:
            ctx.shape = grad_weight.shape
            edges.pending.append(grad_weight)
        scores = torch.cat(logprobs), torch.cat(entropies)
        ctx.mark_non_differentiable(*scores)
        return total, *scores

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_weight = ctx.grad_hidden.mul_(grad), None
        del ctx.grad_hidden  # it is scaled in place, so a second backward pass must fail
        if ctx.needs_input_grad[1]:  # zeros if another call took it, since ranks must agree on what has a gradient
            grad_weight = ctx.pending.pop().mul_(grad) if ctx.pending else grad.new_zeros(ctx.shape)
        return grad_hidden, grad_weight, None, None
