"""In a worker process, an environment's fault fails its own episode and no other."""

import asyncio
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from processes import eventually
from scripted import PROMPT, play, tokenizer

from skyrl_gym.envs import EnvSpec, deregister, load_module, reward_env
from skyrl_gym.isolation import Workers
from skyrl_gym.rollout import EpisodeLimits, Sample

pytestmark = pytest.mark.timeout(120)

FILE = Path(__file__).with_name("unruly.py")


class Steady:
    """Says "xyz" every time, so a whole episode earns 6."""

    requests = 0

    async def sample(self, prompt_ids, params):
        self.requests += 1
        ids = tokenizer().encode("xyz<|im_end|>")
        return Sample(ids, [-1.0] * len(ids), [0] * len(ids), "stop")


async def play_all(acts, kind="Blocking", timeout=1.0, sampler=None, **extras):
    arguments = {"sampler": sampler or Steady(), "limits": EpisodeLimits(env_timeout=timeout)}
    return await asyncio.gather(*(play(f"{FILE}:{kind}", extras={"act": act, **extras}, **arguments) for act in acts))


def is_running(pid):
    try:
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


@pytest.mark.parametrize(
    ("kind", "act", "failure", "words"),
    [
        ("Blocking", "hang", "timeout", "step did not return within 1 s; it was in step (unruly.py"),
        ("Blocking", "backtrack", "timeout", "froze its worker process; it was in step (unruly.py"),
        ("Async", "hang", "timeout", "> hang (unruly.py, line"),
        ("Blocking", "crash", "environment", "was killed by SIGSEGV; it was in step (unruly.py"),
        ("Async", "crash", "environment", "> crash (unruly.py, line"),
        ("Async", "leave", "environment", "SystemExit(0) (unruly.py, line"),
        ("Blocking", "leave_at_once", "environment", "SystemExit(0) (unruly.py, line"),
        ("Blocking", "leave_from_c", "environment", "exited with status 3"),
        ("Blocking", "leak", "environment", "outgrew its memory limit of 0.2 GB"),
    ],
)
async def test_only_the_guilty_episode_fails(kind, act, failure, words):
    sampler = Steady()
    with Workers(memory_gb=0.2):
        before, guilty, after = await play_all(["nap", act, "nap"], kind, sampler=sampler)
    assert (guilty.failure.kind, guilty.reward) == (failure, None)
    assert words in guilty.failure.message
    assert (before.reward, after.reward, before.metrics["tool_calls"]) == (6, 6, 2)
    assert sampler.requests == 6  # their replies were kept


async def test_the_worker_of_episodes_that_spin_is_replaced():
    with Workers():
        [first] = await play_all([None])
        *spinners, other = await play_all(["spin", "spin", "spin_stubbornly", "spin_stubbornly", "nap"])
        assert [one.failure.kind for one in spinners] == ["timeout"] * 4 and other.reward == 6
        assert not is_running(first.metrics["pid"])
        assert (await play_all([None]))[0].reward == 6


async def test_an_episode_that_waits_for_a_stuck_ones_lock_does_not_fail():
    with Workers():
        *waiters, holder = await play_all([*["take_the_lock"] * 8, "hang_with_the_lock"])
    assert holder.failure.kind == "timeout" and [one.reward for one in waiters] == [6] * 8


async def test_memory_that_many_episodes_leak_is_nobodys_failure():
    with Workers(memory_gb=0.2):
        episodes = [(await play_all(["leak_a_little"], timeout=30))[0] for _ in range(6)]
    assert {one.reward for one in episodes} == {6} and len({one.metrics["pid"] for one in episodes}) > 1


async def test_an_episode_that_does_not_repeat_starts_again():
    class Interrupted(Steady):
        """Between the episode's two steps, another crashes its worker."""

        async def sample(self, prompt_ids, params):
            if self.requests == 1:
                [self.guilty] = await play_all(["crash"], random=True, timeout=30)
            return await super().sample(prompt_ids, params)

    sampler = Interrupted()
    with Workers():
        [other] = await play_all([None], sampler=sampler, random=True, timeout=30)
    assert sampler.guilty.failure and (other.reward, sampler.requests) == (6, 4)
    assert len(other.turns) == 2 and other.messages[2] == other.messages[4]  # all of it is from one environment


async def test_workers_share_the_episodes_stay_light_and_end():
    with Workers(2):
        episodes = await play_all([None] * 4, timeout=30)
    pids = {one.metrics["pid"] for one in episodes}
    assert len(pids - {os.getpid()}) == 2 and not any(map(is_running, pids))
    assert not episodes[0].metrics["torch"] and "lock" in episodes[0].metrics["lock"]


async def test_a_closure_goes_by_value_or_says_why_it_cannot():
    caller, lock = os.getpid(), threading.Lock()
    with Workers():
        sent = await play(EnvSpec("sent", reward_env(lambda reply: os.getpid() != caller)), "x")
        unsent = await play(EnvSpec("unsent", reward_env(lambda reply: lock.locked())), "x")
    assert sent.reward == 1 and "cannot be sent to a worker process" in unsent.failure.message


PLUGIN = """
import threading
from skyrl_gym.envs import register, reward_env
lock = threading.Lock()
register("from_a_plugin", reward_env(lambda reply: not lock.locked()))
"""


async def test_a_worker_imports_the_plugins_for_itself(tmp_path):
    (plugin := tmp_path / "plugin.py").write_text(PLUGIN)
    with load_module(str(plugin)).lock, Workers(imports=[str(plugin)]):
        episode = await play("from_a_plugin", "x")
    deregister("from_a_plugin")
    assert episode.reward == 1


async def test_the_thread_of_a_cancelled_episode_does_not_stay():
    with Workers():
        [first] = await play_all([None])
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(play_all(["hang"]), 0.5)
        while is_running(first.metrics["pid"]):
            await asyncio.sleep(0.1)


async def test_code_that_cannot_be_imported_there_is_named(tmp_path):
    (tmp_path / "once.py").write_text(f"import os\nif os.getpid() != {os.getpid()}: os.abort()\nclass Env: pass")
    with Workers():
        episode = await play(f"{tmp_path}/once.py:Env", "x")
    assert "in importing the code, the worker process was killed by SIGABRT" in episode.failure.message


KILLED = f"""
import asyncio
from skyrl_gym.envs import resolve
from skyrl_gym.isolation import Workers
from skyrl_gym.rollout.remote_env import RemoteSession

async def main(workers):
    session = RemoteSession(workers, resolve("{FILE}:Blocking"), 3600, 1)
    await session.start({PROMPT}, dict(act="hang_in_a_child"), dict())
    await session.step("")
    await session.step("")

asyncio.run(main(Workers()))
"""


def test_a_frozen_worker_and_its_child_die_with_a_run_that_is_killed(tmp_path):
    (tmp_path / "temporary").mkdir()
    variables = {**os.environ, "PID_FILE": str(file := tmp_path / "pids"), "TMPDIR": str(tmp_path / "temporary")}
    with subprocess.Popen([sys.executable, "-c", KILLED], env=variables) as run:
        started = eventually(lambda: file.exists() and file.read_text())
        run.kill()
    assert started and eventually(lambda: not any(map(is_running, file.read_text().split())))
    assert eventually(lambda: not any((tmp_path / "temporary").iterdir()))
