"""The controller on a virtual clock, with the real `GroupSource` over a generator that only waits."""

import asyncio
import collections
import math
import os
import random
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import virtual_clock
from hypothesis import given, settings
from hypothesis import strategies as st

from skyrl_gym.data import Row
from skyrl_gym.rollout import Context, Failure, Sample, Trajectory, Turn
from skyrl_train.config.generator import SamplingConfig
from skyrl_train.config.trainer import TrainerConfig
from skyrl_train.dataset.order import Cursor
from skyrl_train.error import CheckpointError, TrainingError
from skyrl_train.rollout.groups import GroupSource
from skyrl_train.rollout.scheduler import RolloutScheduler
from skyrl_train.rollout.worker import RolloutWorker

GROUP = 2


class World:
    """A generator and a learner. A reply has a token from its start and one from its end."""

    def __init__(self, rows, delay=lambda row: 1.0, fails=lambda row: False, reward=lambda row, sample: sample):
        self.rows = [Row([], "env", {}, f"line {index}") for index in range(rows)]
        self.delay, self.fails, self.reward = delay, fails, reward
        self.version, self.cursor, self.started, self.playing = 0, Cursor(rows, 0), [], 0

    def open(self, retries=0, **keys):
        self.config = TrainerConfig(**{"train_batch_size": 4, "max_staleness": 2} | keys)
        source = GroupSource(self, SimpleNamespace(end_ids=()), self.rows, SamplingConfig(), GROUP, retries=retries)
        self.controller = RolloutScheduler(self.config, RolloutWorker(source, self.config))
        return self

    async def generate(self, input_batch):
        names = input_batch["trajectory_ids"]
        self.started += [int(name.instance_id) for name in names if name.repetition_id == 0]
        return await asyncio.gather(*(self._play(int(name.instance_id), name.repetition_id) for name in names))

    async def _play(self, row, sample):
        first, self.playing = self.version, self.playing + 1
        try:
            await asyncio.sleep(self.delay(row))
        finally:
            self.playing -= 1
        if self.fails(row):
            return Trajectory(failure=Failure("environment", "down"))
        turn = Turn(Context([1]), Sample([1, 1], [0.0, 0.0], [first, self.version], "stop"), self.reward(row, sample))
        return Trajectory([turn], success=turn.reward > 0)

    async def step(self, seconds=1.0, staleness=0.1):
        rollouts, data_state = await self.controller.take(self.cursor, self.version)
        drawn = [min(each.turns[0].reply.versions) for group in rollouts.kept for each in group.scored]
        assert self.version - min(drawn, default=self.version) <= self.config.max_staleness
        assert len(rollouts.kept) <= self.config.train_batch_size
        await asyncio.sleep(seconds)
        self.controller.commit(data_state, rollouts.ended, staleness)
        self.version, self.cursor = self.version + 1, data_state.cursor
        self.controller.advance(self.version)
        return rollouts

    def unfinished(self):
        return self.controller.batches_left(self.cursor, self.config.epoch_limit) > 0

    async def finish(self):
        harvests = []
        while self.unfinished():
            harvests.append(await self.step())
        return harvests


def rows_of(*harvests):
    return [group.ref.row for rollouts in harvests for group in rollouts.kept]


def fixed(**keys):
    return {"asynchrony": {"mode": "fixed", **keys}}


def random_keys(draw):
    bound = draw.choice([0, 1, 1, 2, 4])
    asynchrony = {
        "mode": draw.choice(["adaptive", "fixed", "april"]),
        "oversampling": draw.uniform(0.1, max(bound, 1)),
        "round_seconds": draw.choice([None, None, 0.5, 5]),
    }
    dynamic = {"type": draw.choice([None, "filter"]), "max_sample_batches": draw.choice([1, 10])}
    return {
        "max_staleness": bound,
        "train_batch_size": draw.randint(1, 5),
        "asynchrony": asynchrony,
        "algorithm": {"dynamic_sampling": dynamic},
        "curriculum": draw.random() < 0.3,
        "retries": draw.randint(0, 1),
    }


@settings(max_examples=int(os.environ.get("SKYRL_TEST_SEEDS", 200)))
@given(st.integers(0, 2**32))
def test_whatever_happens_each_prompt_is_settled_once_an_epoch_and_in_time(seed):
    """Restarts change any setting, and go back to the last checkpoint. `World.step` checks the bound."""
    draw = random.Random(seed)
    rows, epochs, failing = draw.randint(1, 30), draw.randint(1, 3), draw.choice([0, 0.1, 0.3])
    slowness = [draw.choice([1, 1, 1, 1, 300]) for _ in range(rows)]
    world = World(
        rows,
        delay=lambda row: slowness[row] * draw.choice([0, 1, 1]) * draw.lognormvariate(0, 1.5),
        fails=lambda row: draw.random() < failing,
        reward=lambda row, sample: sample * (draw.random() < 0.7),
    )

    async def until_it_stops(folder, saved):
        settled, began = list(saved.settled), {}
        world.version, world.cursor, world.started = saved.version, saved.cursor, []
        world.open(epochs=epochs, **random_keys(draw)).controller.load(folder)
        while world.unfinished():
            if draw.random() < 0.1:
                return None
            rollouts = await world.step(draw.choice([0, 1, 10]), draw.random() * 0.3)
            settled += [group.ref for group in rollouts.ended]
            for group in rollouts.kept:  # none starves: it is given up at most once, waits for room, and starts anew
                assert world.version - 1 - began.get(group.ref, group.version) <= 3 * world.config.max_staleness
            for ref, flight in getattr(world.controller._playing[1], "_flights", {}).items():
                began.setdefault(ref, flight.version)
            if draw.random() < 0.5:
                world.controller.save(folder)
                vars(saved).update(settled=list(settled), version=world.version, cursor=world.cursor)
        assert world.playing == 0
        return settled

    async def with_restarts(folder):
        saved, settled = SimpleNamespace(settled=[], version=0, cursor=world.cursor), None
        while settled is None:
            try:
                settled = await until_it_stops(folder, saved)
            except TrainingError as error:
                assert "nothing could be scored" in str(error)
            await world.controller.close()
        return settled

    with tempfile.TemporaryDirectory() as folder:
        settled = virtual_clock.run(with_restarts(Path(folder)))
    assert sorted(settled) == [(epoch, row) for epoch in range(epochs) for row in range(rows)]


def on_virtual_clock(test):
    def run(tmp_path):
        virtual_clock.run(test(tmp_path))

    return run


def now():
    return asyncio.get_running_loop().time()


@on_virtual_clock
async def test_a_resumed_run_trains_what_was_in_flight_once(folder):
    for bound in (0, 1):
        order = Cursor(6, 0).take(6)[0]
        world = World(6, delay=lambda row, order=order: 1 + 9 * (order.index(row) % 2))
        world.open(train_batch_size=2, max_staleness=1, **fixed())
        assert sorted(map(order.index, rows_of(await world.step()))) == [0, 2]
        world.controller.save(folder)
        await world.controller.close()
        world.open(train_batch_size=2, max_staleness=bound).controller.load(folder)
        assert sorted(map(order.index, rows_of(*await world.finish()))) == [1, 3, 4, 5]


@on_virtual_clock
async def test_admission_counts_from_the_resumed_version(folder):
    world = World(1000).open(max_staleness=1, **fixed())
    await world.controller.take(world.cursor, 100)
    await asyncio.sleep(1000)
    assert len(world.started) == 8


@on_virtual_clock
async def test_nothing_is_sampled_beyond_the_last_step(folder):
    world = World(1000).open(max_training_steps=3, max_staleness=4, **fixed())
    assert len(rows_of(*[await world.step() for _ in range(3)])) == len(world.started) == 12


@on_virtual_clock
async def test_april_takes_the_first_to_finish_and_goes_on_with_the_rest(folder):
    order = Cursor(100, 0).take(100)[0]
    world = World(100, delay=lambda row: 5 if order.index(row) in (0, 1) else 4)
    world.open(max_staleness=1, asynchrony={"mode": "april", "oversampling": 0.5})
    assert sorted(map(order.index, rows_of(await world.step(0)))) == [2, 3, 4, 5] and now() == 4
    assert {0, 1} < set(map(order.index, rows_of(await world.step(0))))
    assert len(world.started) == len(set(world.started))
    await world.controller.close()


@on_virtual_clock
async def test_a_round_whose_time_is_up_trains_on_what_has_ended(folder):
    world = World(4, delay=lambda row: 10 * row).open(asynchrony={"mode": "april", "round_seconds": 15})
    assert sorted(rows_of(await world.step(0))) == [0, 1] and now() == 15
    assert sorted(rows_of(*await world.finish())) == [2, 3] and len(world.started) == 4


@on_virtual_clock
async def test_a_straggler_is_given_up_once_and_then_waited_for(folder):
    slow = Cursor(40, 0).take(1)[0][0]
    world = World(40, delay=lambda row: 1000 if row == slow else 1).open(asynchrony={"mode": "april"})
    harvests = await world.finish()
    assert sorted(rows_of(*harvests)) == list(range(40)) and world.started.count(slow) == 2
    assert sum(rollouts.metrics["rollout/requeued_groups"] for rollouts in harvests) == 1


@on_virtual_clock
async def test_a_failed_episode_is_played_again_and_then_counted(folder):
    for bound in (0, 1):
        plays = collections.Counter()
        world = World(4, fails=lambda row, plays=plays: plays.update([row]) or plays[row] <= row)
        [rollouts] = await world.open(retries=1, max_staleness=bound).finish()
        found = {group.ref.row: (group.retried, len(group.scored)) for group in rollouts.ended}
        assert found == {0: (0, 2), 1: (1, 2), 2: (2, 2), 3: (2, 1)}


@on_virtual_clock
async def test_a_high_failure_rate_stops_the_run_and_a_lower_one_does_not(folder):
    for bound in (0, 2):
        draw = random.Random(0)
        world = World(600, delay=lambda row: 0 if row % 3 == 0 else 9, fails=lambda row: row % 3 == 0)
        await world.open(max_staleness=bound, train_batch_size=16).finish()
        world = World(600, fails=lambda row, draw=draw: draw.random() < 0.7).open(max_staleness=bound)
        with pytest.raises(TrainingError, match=r"max_failure_rate is 0.5.* episodes failed; .* at line \d+\): down"):
            await world.finish()
        await world.controller.close()


@on_virtual_clock
async def test_an_outage_uses_up_no_prompt(folder):
    world = World(200, fails=lambda row: 3 < now() < 500).open(**fixed())
    trained = []
    with pytest.raises(TrainingError, match="too many fail"):
        while True:
            trained += rows_of(await world.step(2))
    world.controller.save(folder)
    await asyncio.sleep(500)
    world.open().controller.load(folder)
    assert sorted(trained + rows_of(*await world.finish())) == list(range(200))


@on_virtual_clock
async def test_dynamic_sampling_refills_and_gives_up(folder):
    dynamic = {"algorithm": {"dynamic_sampling": {"type": "filter", "max_sample_batches": 3}}}
    harvests = await World(40, reward=lambda row, sample: sample * (row % 2)).open(**dynamic).finish()
    assert sorted(rows_of(*harvests)) == list(range(1, 40, 2)) and len(harvests[0].kept) == 4
    world = World(1000, reward=lambda row, sample: 1).open(**dynamic)
    assert not (await world.step()).kept and len(world.started) < 25
    await world.controller.close()


@on_virtual_clock
async def test_a_curriculum_puts_the_easiest_first_also_after_a_restart(folder):
    world = World(12, reward=lambda row, sample: sample < row // 4).open(max_staleness=0, epochs=2, curriculum=True)
    first = rows_of(*[await world.step() for _ in range(4)])
    world.controller.save(folder)
    world.open(max_staleness=0, epochs=2, curriculum=True).controller.load(folder)
    assert first[:12] == Cursor(12, 0).take(12)[0]
    assert [row // 4 for row in first[12:] + rows_of(*await world.finish())] == [2] * 4 + [1] * 4 + [0] * 4


@on_virtual_clock
async def test_above_the_ceiling_steps_become_synchronous_also_after_a_restart(folder):
    world = World(1000).open(max_staleness=4)
    for _ in range(3):
        await world.step(staleness=0.9)
    world.controller.save(folder)
    assert {group.version for group in (await world.step(staleness=0.9)).kept} == {3}
    await world.controller.close()
    world.open(max_staleness=4).controller.load(folder)
    world.started.clear()
    await world.controller.take(world.cursor, 3)
    await asyncio.sleep(100)
    assert len(world.started) == 4


@on_virtual_clock
async def test_what_is_owed_is_forgotten_on_other_data_and_a_damaged_file_is_named(folder):
    world = World(40).open(**fixed())
    await world.step()
    world.controller.save(folder)
    await world.controller.close()
    other = World(5).open()
    other.controller.load(folder)
    assert sorted(rows_of(*await other.finish())) == [0, 1, 2, 3, 4]
    text = (file := folder / "controller.json").read_text()
    for changed, message in {
        text[:-9]: "controller.json is damaged",
        text.replace('"owed":[', '"owed":[[0,40],'): "controller.json is damaged",
        text.replace('"format_version":1', '"format_version":2'): "format version 2",
    }.items():
        file.write_text(changed)
        with pytest.raises(CheckpointError, match=message):
            other.controller.load(folder)


@on_virtual_clock
async def test_it_names_what_it_waits_for_and_closes_at_once(folder):
    world = World(4, delay=lambda row: math.inf if row == 2 else 1).open()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(world.step(), 60)
    assert world.controller.waits_for().endswith("3 of 4 ready; the oldest are of line 2 (since version 0, for 60 s)")
    await world.controller.close()
    assert (world.playing, now()) == (0, 60)
