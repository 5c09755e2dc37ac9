"""An episode closes the tool groups that it made, however it ends, and no others."""

import asyncio
import functools
import inspect
import threading
from pathlib import Path

import pytest
from processes import eventually
from scripted import PROMPT, play

import skyrl_gym
from skyrl_gym.data import to_row
from skyrl_gym.envs import EnvSpec
from skyrl_gym.envs.base_text_env import BaseTextEnv
from skyrl_gym.isolation import Workers
from skyrl_gym.rollout import EpisodeLimits
from skyrl_gym.rollout.text_episode import TextEpisode
from skyrl_gym.tools.core import ToolGroup, tool

pytestmark = pytest.mark.timeout(120)


class Door(ToolGroup):
    def __init__(self):
        super().__init__("door")
        self.waiting, self.closed = threading.Event(), threading.Event()
        self.threads = [threading.get_ident()]

    @tool
    def wait(self) -> str:
        self.waiting.set()
        self.closed.wait()
        return ""

    @tool
    def fail(self) -> str:
        raise OSError("it is jammed")

    def close(self):
        self.threads.append(threading.get_ident())
        self.closed.set()


class AsyncDoor(Door):
    async def close(self):
        await asyncio.sleep(0)
        super().close()


def room(*makers, broken=False):
    """An environment with a group from each maker, and the list of those groups."""
    groups = []

    class Room(BaseTextEnv):
        def __init__(self, env_config=None, extras=None):
            super().__init__()
            self.init_tool_groups(make() for make in makers)
            groups.extend(self.tool_groups)
            if broken:
                raise OSError("there is no room")

        @classmethod
        def check_row(cls, env_config, extras):
            cls()

        def step(self, action):
            self.run_tool_calls(action)
            return {"observations": [], "reward": 1.0, "done": True, "metadata": {}}

        def close(self):
            """Does not call its base."""

    return EnvSpec("room", Room), groups


@pytest.mark.parametrize("kind", [Door, AsyncDoor])
@pytest.mark.parametrize(("reply", "broken"), [("Bye.", False), ("<fail></fail>", False), ("Bye.", True)])
async def test_a_group_is_closed_once_when_its_episode_ends(kind, reply, broken):
    spec, groups = room(kind, broken=broken)
    assert ((await play(spec, reply)).failure is None) == (reply == "Bye." and not broken)
    made_on, closed_on = groups[0].threads
    assert made_on == closed_on or kind is AsyncDoor


async def test_a_timeout_closes_the_group_that_the_episode_is_stuck_in():
    spec, groups = room(Door)
    assert (await play(spec, "<wait></wait>", limits=EpisodeLimits(env_timeout=0.3))).failure.kind == "timeout"
    assert eventually(lambda: groups and groups[0].closed.is_set())


@pytest.mark.parametrize("again", [False, True])
async def test_a_cancelled_episode_closes_its_groups(again):
    spec, groups = room(Door, Door)
    episode = asyncio.create_task(play(spec, "<wait></wait>"))
    assert await asyncio.to_thread(eventually, lambda: groups and groups[0].waiting.is_set())
    episode.cancel()
    while again and not episode.done():
        await asyncio.sleep(0)
        episode.cancel()
    with pytest.raises(asyncio.CancelledError):
        await episode
    assert eventually(lambda: all(group.closed.is_set() for group in groups))


async def test_a_group_that_is_made_after_the_deadline_is_closed():
    go_on = threading.Event()
    spec, groups = room(lambda: go_on.wait() and Door())
    assert (await play(spec, limits=EpisodeLimits(env_timeout=0.1))).failure.kind == "timeout"
    go_on.set()
    assert eventually(lambda: groups and groups[0].closed.is_set())


async def test_a_group_that_fails_to_close_costs_neither_the_reward_nor_the_others(caplog):
    class Jammed(ToolGroup):
        def close(self):
            raise OSError("it is jammed")

    spec, groups = room(Door, lambda: Jammed("jammed"))
    assert (await play(spec, "Bye.")).reward == 1 and groups[0].closed.is_set()
    assert "closing Jammed failed: OSError: it is jammed" in caplog.text


async def test_a_worker_closes_a_group_before_the_episode_returns(tmp_path):
    class Marking(ToolGroup):
        def close(self):
            Path(self.name).touch()

    class Plain(BaseTextEnv):
        def __init__(self, env_config, extras):
            super().__init__()
            self.init_tool_groups([Marking(extras["file"])])

        def step(self, action):
            return {"observations": [], "reward": 1.0, "done": True, "metadata": {}}

    with Workers():
        assert (await play(Plain, "Bye.", extras={"file": str(tmp_path / "closed")})).reward == 1
        assert (tmp_path / "closed").exists()


@pytest.mark.parametrize("kind", [Door, AsyncDoor])
async def test_groups_are_closed_outside_a_rollout(kind):
    spec, groups = room(kind)
    spec.check_row({}, {})
    with skyrl_gym.make(spec):
        assert not groups[1].closed.is_set()
    async with skyrl_gym.make(spec):
        assert not groups[2].closed.is_set()
    with TextEpisode(spec, to_row({"prompt": PROMPT}, {}, "row 1"), {}):  # as `skyrl-gym check` and `play` have it
        assert not groups[3].closed.is_set()
    assert [group.closed.is_set() for group in groups] == [True] * 4


async def test_a_close_that_means_something_else_is_not_called(caplog):
    calls = []

    class Tickets(ToolGroup):
        @tool
        def close(self) -> str:
            calls.append("ticket")
            return "Closed."

    class Files(ToolGroup):
        def close(self, handle):
            calls.append(handle)

    spec, _ = room(lambda: Tickets("tickets"), lambda: Files("files"))
    assert (await play(spec, "<close></close>")).metrics == {"tool_calls": 1, "tool_errors": 0}
    assert calls == ["ticket"] and "closing" not in caplog.text


async def test_a_shared_group_stays_open():
    class Marked(Door):
        shared = True

    early = Door()
    spec, groups = room(lambda: early, functools.cache(Marked))
    spec.check_row({}, {})
    assert (await play(spec, "Bye.")).reward == 1
    assert not any(group.closed.is_set() for group in groups)


def test_a_group_that_a_second_episode_uses_stays_open():
    spec, groups = room(functools.cache(Door))
    row = to_row({"prompt": PROMPT}, {}, "row 1")
    with TextEpisode(spec, row, {}), TextEpisode(spec, row, {}):
        assert groups[0] is groups[1]
    assert not groups[0].closed.is_set()


def test_a_group_has_the_signature_of_its_constructor():
    assert list(inspect.signature(type("Bare", (ToolGroup,), {})).parameters) == ["name"]
