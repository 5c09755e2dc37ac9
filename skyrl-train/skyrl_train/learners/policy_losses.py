"""The policy's loss, as whatever runs the trees needs it."""

from collections.abc import Callable

import torch
from torch import Tensor

from skyrl_train.learners.mini_batch_loss import MiniBatchLoss
from skyrl_train.models.head import ChunkLoss
from skyrl_train.models.router_loss import RouterLoss


class PolicyLosses:
    """A loss that raises counts as zero until the pass is over, so that the other ranks are not left waiting."""

    def __init__(
        self, loss: MiniBatchLoss, temperature: float, ahead: Tensor, scores: Tensor, router: RouterLoss | None
    ) -> None:
        """`ahead` marks the targets that an earlier pass gave `scores` for."""
        self.temperature, self.router = temperature, router
        self._loss, self._ahead = loss, ahead
        self._known = torch.zeros(len(ahead)).masked_scatter_(ahead, scores)
        self._failure: Exception | None = None

    def over(self, targets: Tensor, logprobs: Callable[[], Tensor]) -> ChunkLoss:
        """For these edges of a tree. `logprobs` gives theirs, and is called only if the loss's figures need them."""
        needs_figures = self._loss.needs_figures and len(targets) > 0
        if needs_figures and not self._ahead[targets].all():
            self._known[targets] = torch.where(self._ahead[targets], self._known[targets], logprobs().detach().cpu())
        figures = self._guarded(lambda: self._loss.figures(self._known)) if needs_figures else None
        chunk_loss = self._loss.over(targets, figures)

        def loss(logprobs: Tensor, entropies: Tensor, edges: slice) -> Tensor:
            part = self._guarded(lambda: chunk_loss(logprobs, entropies, edges)) if len(logprobs) else None
            return logprobs.sum() * 0 if part is None else part

        return loss

    def raise_failure(self) -> None:
        if self._failure is not None:
            raise self._failure

    def _guarded(self, compute: Callable[[], Tensor]) -> Tensor | None:
        try:
            return None if self._failure else compute()
        except Exception as error:
            self._failure = error
            return None
