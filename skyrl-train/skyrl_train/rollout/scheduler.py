"""Decides what an RL run samples and when, and keeps that in its checkpoints."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Self

from pydantic import BaseModel, ConfigDict, model_validator

from skyrl_train.checkpoints.versioned import parse_versioned
from skyrl_train.config.trainer import TrainerConfig
from skyrl_train.dataset.order import Cursor
from skyrl_train.error import CheckpointError, OutOfPrompts
from skyrl_train.rollout.buffer import AsyncBuffer
from skyrl_train.rollout.prompt_choice import Play, PromptChooser
from skyrl_train.rollout.prompt_queue import DataState, PromptQueue, PromptRef, batches_left
from skyrl_train.rollout.staleness import StalenessController, StalenessControllerState
from skyrl_train.rollout.worker import RolloutBatch, RolloutWorker, TrainingGroup, nothing_scored

MAX_FAILED_ROUNDS = 3  # in a row

FORMAT_VERSION = 1
FILE = "controller.json"


class RolloutScheduler:
    """Supplies each step's rollout batch, synchronously or not.

    A step is `take`, `commit`, `advance`. Only `commit` and `load` change what `save` writes.
    """

    def __init__(self, config: TrainerConfig, worker: RolloutWorker, chooser: PromptChooser | None = None) -> None:
        self._chooser = chooser
        self._config, self._worker, self.staleness = config, worker, StalenessController(config)
        self._committed: DataState | None = None
        self._pass_rates: dict[int, float] = {}
        self._playing: tuple[PromptQueue, AsyncBuffer | SyncScheduler] | None = None

    def batches_left(self, cursor: Cursor, epochs: int) -> int:
        size, ahead = self._config.train_batch_size, self._config.max_staleness > 0
        return batches_left(self._data_state_at(cursor), epochs, size, across_epochs=ahead)

    async def take(self, cursor: Cursor, version: int) -> tuple[RolloutBatch, DataState]:
        """The next rollout batch, and the data state after it.

        Sampling begins with the first call, at its cursor and version.
        """
        if self._playing is None:
            config = self._config
            prompts = PromptQueue(
                self._data_state_at(cursor),
                config.epoch_limit,
                self._pass_rates if config.curriculum else None,
                self._chooser,
                self._chooser.patience if self._chooser else 1,
            )
            self._playing = prompts, (AsyncBuffer if config.max_staleness else SyncScheduler)(
                config, prompts, self._worker, version
            )
            self.advance(version)
        prompts, supply = self._playing
        batch = await supply.take()
        if self._chooser is not None:
            if not batch.ended and prompts.exhausted:
                raise OutOfPrompts(f"no prompt is left for step {version + 1}: all are set aside or not chosen")
            batch = replace(batch, metrics={**batch.metrics, "rollout/skipped_prompts": prompts.skipped})
            prompts.skipped = 0
        return batch, prompts.data_state

    def commit(self, data_state: DataState, ended: Sequence[TrainingGroup], staleness: float | None) -> None:
        """Records that a batch was trained on."""
        self._committed = data_state
        if staleness is not None:
            self.staleness.observe(staleness)
        if self._chooser is not None:
            self._chooser.note(ended)
        for group in ended if self._config.curriculum else ():
            if scored := group.scored:
                rate = fmean(trajectory.success for trajectory in scored)
                self._pass_rates[group.ref.row] = (self._pass_rates.get(group.ref.row, rate) + rate) / 2

    def advance(self, version: int) -> None:
        """Notes that the engine has this version of the weights now."""
        if self._chooser is not None:
            self._chooser.step = version + 1
        if self._playing is not None:
            self._playing[1].advance(version, self.staleness.ahead)

    def waits_for(self) -> str:
        return "its first groups" if self._playing is None else self._playing[1].waits_for()

    async def close(self) -> None:
        if self._playing is not None:
            await self._playing[1].close()

    def save(self, checkpoint: Path) -> None:
        if (data_state := self._committed) is not None:
            SchedulerState(
                cursor=data_state.cursor,
                owed=list(data_state.owed),
                order=None if data_state.order is None else list(data_state.order),
                pass_rates=self._pass_rates,
                pacer=self.staleness.state,
                plays=self._chooser.plays if self._chooser else {},
            ).write(checkpoint)

    def load(self, checkpoint: Path) -> None:
        if (stored := SchedulerState.read(checkpoint)) is not None:
            self._committed, self._pass_rates, self.staleness.state = stored.data_state, stored.pass_rates, stored.pacer
            if self._chooser is not None:
                self._chooser.plays = stored.plays

    def _data_state_at(self, cursor: Cursor) -> DataState:
        """The data state to go on from at this cursor.

        A run that branches off onto other data starts at another cursor, and what was stored is not about it.
        """
        if self._committed is None or self._committed.cursor != cursor:
            self._committed = DataState(cursor)
            self._pass_rates.clear()
            if self._chooser is not None:
                self._chooser.plays.clear()
        return self._committed


class SyncScheduler:
    """Samples a whole batch in one call, so that its episodes can move in lockstep and a run can repeat exactly."""

    def __init__(self, config: TrainerConfig, prompts: PromptQueue, worker: RolloutWorker, version: int) -> None:
        self._config, self._prompts, self._worker, self._version = config, prompts, worker, version
        self._playing: Sequence[PromptRef] = ()

    def advance(self, version: int, ahead: int) -> None:
        self._version = version

    async def take(self) -> RolloutBatch:
        """Samples the next batch, in one or more rounds.

        A round replaces the groups that dynamic sampling dropped from the last one, or all if nothing was scored.
        """
        size, dynamic = self._config.train_batch_size, self._config.algorithm.dynamic_sampling
        ended, kept, groups = list[TrainingGroup](), list[TrainingGroup](), list[TrainingGroup]()
        rounds, failed_rounds = dynamic.max_sample_batches if dynamic.type else 1, 0
        while rounds and len(kept) < size and not self._prompts.exhausted:
            self._playing = self._prompts.draw(size - len(kept))
            if not self._playing:  # none of those left was chosen
                break
            ended += (groups := await self._worker.play(self._playing, self._version))
            if any(group.scored for group in groups):
                kept += [group for group in groups if not dynamic.type or not group.uniform]
                rounds, failed_rounds = rounds - 1, 0
            elif (failed_rounds := failed_rounds + 1) == MAX_FAILED_ROUNDS or (self._version, ended) == (0, groups):
                raise nothing_scored(self._version, ended)
        self._prompts.settle(group.ref for group in ended)
        return RolloutBatch(kept, ended, groups[0].metrics if groups else {})

    def waits_for(self) -> str:
        first = "".join(f", the first of {self._worker.origin(ref)}" for ref in self._playing[:1])
        return f"a round of {len(self._playing)} groups{first}"

    async def close(self) -> None:
        """Does nothing, since nothing is in flight between two steps."""


class SchedulerState(BaseModel):
    """What a checkpoint stores of the scheduler.

    Episodes are not stored: what was in flight or waiting is owed, and starts again.
    """

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    format_version: int = FORMAT_VERSION
    cursor: Cursor
    owed: list[PromptRef]
    order: list[int] | None
    pass_rates: dict[int, float]
    pacer: StalenessControllerState
    plays: dict[int, list[Play]] = {}  # by row, if prompts are chosen

    @model_validator(mode="after")
    def _rows_exist(self) -> Self:
        rows = range(self.cursor.rows)
        if len(set(self.owed)) < len(self.owed) or not all(ref.row in rows for ref in self.owed):
            raise ValueError("the owed rows are not the data's")
        if self.order is not None and sorted(self.order) != list(rows):
            raise ValueError("the order is not of the data's rows")
        return self

    @property
    def data_state(self) -> DataState:
        return DataState(self.cursor, self.owed, self.order)

    def write(self, checkpoint: Path) -> None:
        (checkpoint / FILE).write_text(self.model_dump_json(), encoding="utf-8")

    @classmethod
    def read(cls, checkpoint: Path) -> Self | None:
        """Reads a checkpoint's scheduler state. A checkpoint without the file owes nothing."""
        path = checkpoint / FILE
        try:
            return parse_versioned(cls, path.read_bytes(), str(path))
        except FileNotFoundError:
            return None
        except OSError as error:
            raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
