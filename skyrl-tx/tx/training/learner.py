"""Runs micro-batches that hold the sequences of many jobs, each with its own adapter and loss."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tx.error import TxError
from tx.layers.linear import Lora
from tx.models.decoder import Model, Places
from tx.models.slots import Slots
from tx.settings import ComputeSettings
from tx.training.head import HeadPass
from tx.training.job import Job, Outcome, Part
from tx.training.packing import lay_out

LONG_ROW = 2048  # tokens; a longer row that is also over the budget is always recomputed


class Learner:
    def __init__(self, model: Model, settings: ComputeSettings) -> None:
        self._model, self._settings, devices = model, settings, model.devices
        self._budget = settings.train_micro_batch_tokens or (512 if devices.is_cpu else 8192) * devices.copies

    def step(self, jobs: Iterable[Job]) -> list[Part]:
        """Runs one micro-batch, filled from the jobs in their order. A job that fails has its `error` set."""
        parts = self._fill(jobs)
        self._advance(parts)
        return parts

    def _fill(self, jobs: Iterable[Job]) -> list[Part]:
        parts: list[Part] = []
        room, places = self._budget, self._settings.train_micro_batch_size or self._budget
        for job in jobs:
            if parts and job.backward != parts[0].job.backward:
                continue
            fitting = int(np.searchsorted(job.offsets, job.offsets[job.done] + room, "right")) - 1 - job.done
            if count := max(min(fitting, places), 0 if parts else 1):
                parts.append(Part(job, count))
                room, places = room - int(np.ptp(parts[-1].offsets)), places - count
            if room <= 0 or not places or len(parts) == self._settings.max_lora_adapters:
                break
        return parts

    def _advance(self, parts: Sequence[Part]) -> None:
        try:
            outcomes = self._compute(parts)
        except Exception as error:
            if len(parts) == 1:
                return parts[0].job.fail(error)
            outcomes = []
        for at, part in enumerate(parts):
            if not outcomes:  # a NaN spreads along its row, so only a part alone shows whose it is
                self._advance([part])
                continue
            try:
                part.job.advance(part.sequences, outcomes[at])
            except Exception as error:  # as when the device has no room for the sum
                part.job.fail(error)

    def _compute(self, parts: Sequence[Part]) -> list[Outcome]:
        model, backward = self._model, parts[0].job.backward
        slots = Slots(model, [part.job.adapter for part in parts], head=False)
        tokens, places, cells = self._pack(parts, slots)
        recompute = self._settings.gradient_checkpointing or tokens.shape[1] > max(self._budget, LONG_ROW)
        run = functools.partial(model.run, model.embed(tokens, split=True), places=places, recompute=recompute)
        hidden, pull_back = jax.vjp(run, slots.layers) if backward and any(slots.layers) else (run(slots.layers), None)

        heads = [HeadPass(model, part, own, hidden) for part, own in zip(parts, cells, strict=True)]
        below = jnp.zeros_like(hidden) if backward else None
        for head in heads:
            below = head.run(below)
        gradients = pull_back(below)[0] if pull_back is not None and any(head.trains for head in heads) else []
        return [_outcome(part, head, slots, gradients) for part, head in zip(parts, heads, strict=True)]

    def _pack(self, parts: Sequence[Part], slots: Slots) -> tuple[Any, Places, list[np.ndarray]]:
        """Packs a micro-batch into rows.

        Returns the tokens, their positions and slots, and each part's flat indices.
        """
        lengths = np.concatenate([np.diff(part.offsets) for part in parts]).tolist()
        layout = lay_out(lengths, self._model.devices.copies, self._model.architecture.hidden)
        cells = layout.cells(lengths)
        tokens, positions, owners = np.zeros((3, layout.rows * layout.length), np.int32)
        positions[cells] = cells - np.repeat(layout.starts, lengths)
        by_part = np.split(cells, np.cumsum([np.ptp(part.offsets) for part in parts])[:-1])
        for part, own in zip(parts, by_part, strict=True):
            tokens[own] = part.job.tokens[part.offsets[0] : part.offsets[-1]]
            owners[own[0] :] = slots.slot_of(part.job.adapter)  # padding too, which keeps them sorted
        shape, devices = (layout.rows, layout.length), self._model.devices
        rows = jax.device_put((positions.reshape(shape), owners.reshape(shape)), devices.by_rows)
        return (
            tokens.reshape(shape),
            Places(rows[0], rows[1], jax.device_put(slots.scales, devices.everywhere)),
            by_part,
        )


def _outcome(part: Part, head: HeadPass, slots: Slots, gradients: Sequence[Lora]) -> Outcome:
    """Waits for a part's logprobs and loss, and refuses them unless they and its gradient are finite."""
    adapter = part.job.adapter
    gradient = slots.gradient_of(adapter, gradients) | head.slots.gradient_of(adapter, [head.gradient])
    chunks, losses, finite = jax.device_get((head.logprobs, head.losses, _finite(gradient)))
    logprobs, loss = np.concatenate(chunks)[: np.ptp(part.offsets), : part.job.targets.shape[1]], sum(
        map(float, losses)
    )
    if not np.isfinite(logprobs).all():
        raise TxError("the adapter gives logprobs that are not finite; its weights have diverged")
    if not np.isfinite(loss) or not finite:
        raise TxError("the loss or its gradient is not finite, so this request added nothing; check its inputs")
    return Outcome(logprobs, loss, gradient)


@jax.jit
def _finite(tensors: dict[str, Array]) -> Array:
    return jnp.isfinite(sum((each * 0).sum() for each in tensors.values()))
