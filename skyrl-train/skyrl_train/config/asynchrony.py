"""The keys of `trainer` that let sampling run ahead of training, and that keep a long run going."""

from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from skyrl_train.config.section import Positive, Section, Whole


class AsynchronyConfig(Section):
    mode: Literal["adaptive", "fixed", "april"] = "adaptive"
    """How far sampling [runs ahead](async.md): as far as the measured staleness allows, always `max_staleness` batches,
    or by `oversampling`."""
    target: Annotated[Positive, Field(le=1)] = 0.15
    """The staleness score that `adaptive` aims at."""
    ceiling: Annotated[Positive, Field(le=1)] = 0.2
    """Above this score its steps are synchronous."""
    oversampling: Positive = 1.0
    """`april` starts this many batches' worth of groups more than a step needs."""
    round_seconds: Positive | None = None
    """A step that has waited this long trains on the groups that have ended. Unset: it waits for a full batch."""

    @model_validator(mode="after")
    def _ceiling_is_higher(self) -> Self:
        if self.target >= self.ceiling:
            raise ValueError(f"target ({self.target:g}) must be under ceiling ({self.ceiling:g})")
        return self


class AsyncKeys(Section):
    max_staleness: Whole = 0
    """A trained token is at most this many versions old. 0: synchronous."""
    asynchrony: AsynchronyConfig = AsynchronyConfig()
    curriculum: bool = False
    """Each epoch takes its prompts from the easiest to the hardest, by their pass rates so far."""
    episode_retries: Whole | None = None
    """How often an episode that raises or times out is played again. Unset: once, or never in a synchronous run."""
    max_failure_rate: Annotated[Positive, Field(le=1)] = 0.5
    """The run stops once this share of its recent episodes could not be scored."""
    stall_seconds: Positive = 600.0
    """After so long at one thing, the run warns and names what it waits for."""

    @model_validator(mode="after")
    def _oversampling_fits(self) -> Self:
        if self.asynchrony.mode == "april" and 0 < self.max_staleness < self.asynchrony.oversampling:
            raise ValueError(
                f"asynchrony.oversampling ({self.asynchrony.oversampling:g}) is over max_staleness "
                f"({self.max_staleness}), so the spare groups would be too old to train on"
            )
        return self


def idle_async_keys(keys: AsyncKeys) -> Iterator[tuple[str, str]]:
    if not keys.max_staleness:
        yield r"trainer\.(asynchrony\..*|algorithm\.off_policy_correction\.when_stale)", "trainer.max_staleness is 0"
        return
    if keys.asynchrony.mode != "adaptive":
        yield r"trainer\.asynchrony\.(target|ceiling)", "trainer.asynchrony.mode is not adaptive"
    if keys.asynchrony.mode != "april":
        yield r"trainer\.asynchrony\.oversampling", "trainer.asynchrony.mode is not april"
