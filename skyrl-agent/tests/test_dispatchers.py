import asyncio
import collections
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from scripted import Scripted, tokenizer

from skyrl_agent import Agent, Assignment, AutoAgentRunner, Task, deadline

DISPATCHERS = {
    "batch": {"name": "batch", "workers": 50},
    "pipeline": {"name": "pipeline", "run": 30},
    "pool": {"name": "pool", "runtimes": 50, "grade": 50},
}
FAULTS = ["raises", "exits", "blocks", "awaits", "ignores cancelling"]
STAGES = ["set_up", "run", "grade"]


class World:
    def __init__(self):
        self.now, self.peak, self.total = collections.Counter(), collections.Counter(), collections.Counter()
        self.processes, self.folders, self.over, self.lock = [], [], threading.Event(), threading.Lock()

    def count(self, name, change):
        with self.lock:
            self.now[name] += change
            self.total[name] += max(change, 0)
            self.peak[name] = max(self.peak[name], self.now[name])

    def hold(self, runtime, name):
        self.count(name, 1)
        runtime.on_close(lambda: self.count(name, -1))


@pytest.fixture
async def world(monkeypatch):
    monkeypatch.setattr(deadline, "WIND_UP_SECONDS", 0.1)
    monkeypatch.setattr(sys, "dispatch_world", made := World(), raising=False)  # the runner imports this file anew
    yield made
    made.over.set()


async def stage(name, runtime, fault):
    world = sys.dispatch_world
    world.count(name, 1)
    try:
        await asyncio.sleep(0.002)
        if fault.startswith(name):
            await go_wrong(fault.partition(" ")[2], runtime, world)
    finally:
        world.count(name, -1)


async def go_wrong(how, runtime, world):
    def start():
        world.processes.append(process := subprocess.Popen(["sleep", "600"]))
        runtime.on_close(lambda: (process.kill(), process.wait()))

    await runtime.call(start)
    if how == "raises":
        raise ValueError("no luck")
    if how == "exits":
        sys.exit(3)
    if how == "blocks":
        await runtime.call(world.over.wait)
    while not world.over.is_set():
        try:
            await asyncio.sleep(0.5)
        except asyncio.CancelledError:
            if how == "awaits":
                raise


class Staged(Task):
    def runtime_key(self, row):
        return row.extras.get("key")

    def open(self, runtime, row):
        sys.dispatch_world.hold(runtime, "opened")
        sys.dispatch_world.hold(runtime, "live")
        runtime.state["key"] = row.extras.get("key")

    async def set_up(self, runtime, row):
        assert runtime.state["key"] == row.extras.get("key")
        sys.dispatch_world.folders.append(runtime.new_folder())
        await stage("set_up", runtime, row.prompt[0]["content"])
        return Assignment(row.prompt)

    async def grade(self, runtime, row, submission):
        assert not runtime.state
        sys.dispatch_world.hold(runtime, "live")
        await stage("grade", runtime, row.prompt[0]["content"])
        return row.extras["number"]


class Asks(Agent):
    async def run(self, episode, assignment, runtime):
        await stage("run", runtime, assignment.question)
        return (await episode.ask(episode.start(assignment.messages))).text


def runner(dispatcher, seconds=600):
    limits = {"set_up_timeout": seconds, "grade_timeout": seconds, "max_seconds": seconds, "tool_timeout": 0.01}
    task = {"task": f"{__file__}:Staged", "agent": f"{__file__}:Asks", "dispatcher": dispatcher, "generator": limits}
    return AutoAgentRunner.from_task(task, Scripted("Done."), tokenizer())


def rows(count, fault=lambda number: "fine", key=lambda number: None):
    return [{"prompt": fault(number), "number": number, "key": key(number)} for number in range(count)]


def nothing_is_left(world):
    running = [process for process in world.processes if process.poll() is None]
    return not running and not any(map(Path.exists, world.folders)) and world.now["live"] == 0


@pytest.mark.parametrize("name", DISPATCHERS)
async def test_of_1000_episodes_with_one_in_ten_hanging_or_raising_all_are_accounted_for(world, name, monkeypatch):
    def fault(number):
        return "fine" if number % 10 else f"{STAGES[number // 10 % 3]} {FAULTS[number // 10 % 5]}"

    async def soon_if_it_hangs(seconds, what, work):
        """The real deadline, made short for the stage that hangs, so that load cannot make a sound episode late."""
        job = work.cr_frame.f_locals["self"]
        stage, _, how = job._row.prompt[0]["content"].partition(" ")
        return await deadline.within(1.0 if stage in what and how in FAULTS[2:] else seconds, what, work)

    monkeypatch.setattr("skyrl_agent.job.within", soon_if_it_hangs)
    trajectories = await runner(DISPATCHERS[name]).run(rows(1000, fault))
    assert [each.reward for each in trajectories] == [number if number % 10 else None for number in range(1000)]
    kinds = collections.Counter(each.failure.kind for each in trajectories if each.failure)
    assert (kinds["timeout"], kinds["environment"] + kinds["reward"]) == (60, 40)
    assert len(world.folders) > 950 and len(world.processes) > 40 and nothing_is_left(world)


@pytest.mark.parametrize("stage", STAGES)
async def test_each_stage_has_the_deadline_of_the_task_file(world, stage):
    key = {"set_up": "set_up_timeout", "run": "max_seconds", "grade": "grade_timeout"}[stage]
    task = {"task": f"{__file__}:Staged", "agent": f"{__file__}:Asks", "generator": {key: 0.2, "tool_timeout": 0.05}}
    played = AutoAgentRunner.from_task(task, Scripted("Done."), tokenizer())
    [late] = await played.run(rows(1, lambda number: f"{stage} blocks"))
    assert late.failure.kind == "timeout" and f"'{stage}' took more than 0." in late.failure.message


async def test_the_pipelines_bounds_hold_over_several_batches_at_once(world):
    played = runner({"name": "pipeline", "set_up": 3, "run": 2, "grade": 4, "runtimes": 7})
    await asyncio.gather(played.run(rows(40)), played.run(rows(40)))
    assert world.total["grade"] == 80 and world.peak["set_up"] <= 3 and world.peak["run"] <= 2
    assert world.peak["grade"] <= 4 and 2 < world.peak["live"] <= 7


async def test_the_pipeline_goes_on_running_while_every_grader_is_stuck(world):
    playing = asyncio.ensure_future(runner({"run": 2, "grade": 2}).run(rows(30, lambda number: "grade awaits")))
    async with asyncio.timeout(120):
        while world.total["run"] < 30:
            await asyncio.sleep(0.01)
    assert world.total["grade"] <= 2
    world.over.set()
    assert len(await playing) == 30


async def test_the_pool_reuses_a_runtime_for_rows_of_its_key_alone(world):
    trajectories = await runner({"name": "pool", "runtimes": 2}).run(rows(60, key=lambda number: number // 20))
    assert [each.reward for each in trajectories] == list(range(60))
    assert world.total["opened"] <= 6 and world.peak["opened"] <= 2 and nothing_is_left(world)


async def test_the_pool_never_reuses_a_runtime_that_failed(world):
    await runner({"name": "pool", "runtimes": 1}).run(rows(4, lambda number: "run raises" if number == 1 else "fine"))
    assert world.total["opened"] == 2


@pytest.mark.parametrize("name", DISPATCHERS)
async def test_cancelling_a_batch_cleans_up_and_leaves_the_runner_whole(world, name):
    played = runner(DISPATCHERS[name])
    playing = asyncio.ensure_future(played.run(rows(90, lambda number: f"{STAGES[number % 3]} blocks")))
    async with asyncio.timeout(120):
        while len(world.processes) < 20:
            await asyncio.sleep(0.01)
    playing.cancel()
    with pytest.raises(asyncio.CancelledError):
        await playing
    async with asyncio.timeout(120):  # a process that was just starting is ended as soon as it has started
        while not nothing_is_left(world):
            await asyncio.sleep(0.01)
    assert [each.reward for each in await played.run(rows(120))] == list(range(120))
