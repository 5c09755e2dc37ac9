"""The supply of groups when nothing may be stale."""

from collections.abc import Sequence

from skyrl_train.config.trainer import TrainerConfig
from skyrl_train.controller.groups import describe_failures
from skyrl_train.controller.ledger import Ledger, Ticket
from skyrl_train.controller.player import Harvest, Player, TrainingGroup
from skyrl_train.error import TrainingError

MAX_FAILED_ROUNDS = 3  # in a row


class Rounds:
    """Plays a whole batch in one call, so that its episodes can move in lockstep and a run can be repeated exactly."""

    def __init__(self, config: TrainerConfig, ledger: Ledger, player: Player, version: int) -> None:
        self._config, self._ledger, self._player, self._version = config, ledger, player, version
        self._playing: Sequence[Ticket] = ()

    def advance(self, version: int, ahead: int) -> None:
        self._version = version

    async def take(self) -> Harvest:
        """A round replaces the groups that dynamic sampling dropped from the last one, or all if nothing was scored."""
        size, dynamic = self._config.train_batch_size, self._config.algorithm.dynamic_sampling
        ended, kept, groups = list[TrainingGroup](), list[TrainingGroup](), list[TrainingGroup]()
        rounds, failed_rounds = dynamic.max_sample_batches if dynamic.type else 1, 0
        while rounds and len(kept) < size and not self._ledger.exhausted:
            self._playing = self._ledger.draw(size - len(kept))
            ended += (groups := await self._player.play(self._playing, self._version))
            if any(group.scored for group in groups):
                kept += [group for group in groups if not dynamic.type or not group.uniform]
                rounds, failed_rounds = rounds - 1, 0
            elif (failed_rounds := failed_rounds + 1) == MAX_FAILED_ROUNDS or (self._version, ended) == (0, groups):
                raise nothing_scored(self._version, ended)
        self._ledger.settle(group.ticket for group in ended)
        return Harvest(kept, ended, groups[0].metrics if groups else {})

    def waits_for(self) -> str:
        first = "".join(f", the first of {self._player.origin(ticket)}" for ticket in self._playing[:1])
        return f"a round of {len(self._playing)} groups{first}"

    async def close(self) -> None:
        """Nothing is in flight between two steps."""


def nothing_scored(version: int, groups: Sequence[TrainingGroup]) -> TrainingError:
    """The step has not ended, so a resumed run plays these rows again."""
    return TrainingError(f"nothing could be scored at step {version + 1}: {describe_failures(groups)}")
