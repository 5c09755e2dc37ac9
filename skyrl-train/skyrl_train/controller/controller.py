"""What an RL run samples, and when."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from skyrl_train.config.trainer import TrainerConfig
from skyrl_train.controller.buffer import Buffer
from skyrl_train.controller.ledger import Ledger, Place, batches_left
from skyrl_train.controller.pacer import Pacer
from skyrl_train.controller.player import Harvest, Player, TrainingGroup
from skyrl_train.controller.rounds import Rounds
from skyrl_train.controller.stored import ControllerState
from skyrl_train.dataset.order import Cursor


class Controller:
    """A step is `take`, `commit`, `advance`. Only `commit` and `load` change what `save` writes."""

    def __init__(self, config: TrainerConfig, player: Player) -> None:
        self._config, self._player, self.pacer = config, player, Pacer(config)
        self._committed: Place | None = None
        self._pass_rates: dict[int, float] = {}
        self._playing: tuple[Ledger, Buffer | Rounds] | None = None

    def batches_left(self, cursor: Cursor, epochs: int) -> int:
        size, ahead = self._config.train_batch_size, self._config.max_staleness > 0
        return batches_left(self._place_at(cursor), epochs, size, across_epochs=ahead)

    async def take(self, cursor: Cursor, version: int) -> tuple[Harvest, Place]:
        """Sampling begins with the first call, at its cursor and version."""
        if self._playing is None:
            config = self._config
            ledger = Ledger(self._place_at(cursor), config.epoch_limit, self._pass_rates if config.curriculum else None)
            self._playing = ledger, (Buffer if config.max_staleness else Rounds)(config, ledger, self._player, version)
            self.advance(version)
        ledger, supply = self._playing
        return await supply.take(), ledger.place

    def commit(self, place: Place, ended: Sequence[TrainingGroup], staleness: float | None) -> None:
        """The batch was trained on."""
        self._committed = place
        if staleness is not None:
            self.pacer.observe(staleness)
        for group in ended if self._config.curriculum else ():
            if scored := group.scored:
                rate = fmean(trajectory.success for trajectory in scored)
                self._pass_rates[group.ticket.row] = (self._pass_rates.get(group.ticket.row, rate) + rate) / 2

    def advance(self, version: int) -> None:
        """The engine has these weights now."""
        if self._playing is not None:
            self._playing[1].advance(version, self.pacer.ahead)

    def waits_for(self) -> str:
        return "its first groups" if self._playing is None else self._playing[1].waits_for()

    async def close(self) -> None:
        if self._playing is not None:
            await self._playing[1].close()

    def save(self, checkpoint: Path) -> None:
        if (place := self._committed) is not None:
            ControllerState(
                cursor=place.cursor,
                owed=list(place.owed),
                order=None if place.order is None else list(place.order),
                pass_rates=self._pass_rates,
                pacer=self.pacer.state,
            ).write(checkpoint)

    def load(self, checkpoint: Path) -> None:
        if (stored := ControllerState.read(checkpoint)) is not None:
            self._committed, self._pass_rates, self.pacer.state = stored.place, stored.pass_rates, stored.pacer

    def _place_at(self, cursor: Cursor) -> Place:
        """A run that branches off onto other data starts at another cursor, and what was stored is not about it."""
        if self._committed is None or self._committed.cursor != cursor:
            self._committed = Place(cursor)
            self._pass_rates.clear()
        return self._committed
