"""An environment that stays in its caller's process cannot end it, slow it for good or keep it from exiting."""

import asyncio
import contextlib
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from processes import eventually
from scripted import PROMPT, play, tokenizer

from skyrl_gym.envs import EnvSpec, reward_env
from skyrl_gym.envs.base_text_env import BaseTextEnv
from skyrl_gym.rollout import ChatFormat, EpisodeLimits

pytestmark = pytest.mark.timeout(120)

QUICK = EpisodeLimits(env_timeout=0.5)


class Unspeakable(Exception):
    def __str__(self):
        raise ValueError


def scored_by(function):
    return EnvSpec("trial", reward_env(function))


@pytest.mark.parametrize("where", ["thread", "loop", "async", "subtask"])
@pytest.mark.parametrize(
    "error", [SystemExit, KeyboardInterrupt, GeneratorExit, BaseException, asyncio.CancelledError, Unspeakable]
)
async def test_whatever_it_raises_is_a_failure(error, where):
    def blocking(reply):
        raise error

    async def awaited(reply):
        await asyncio.sleep(0)
        raise error

    async def in_subtask(reply):
        await asyncio.create_task(awaited(reply))

    spec = scored_by({"async": awaited, "subtask": in_subtask}.get(where, blocking))
    spec.entry_point.never_blocks = where == "loop"
    failure = (await play(spec, "x", limits=EpisodeLimits(env_timeout=20))).failure
    assert failure.kind == "environment" and error.__name__ in failure.message


async def test_an_async_step_that_blocks_is_stopped_and_costs_the_others_nothing(caplog):
    async def blocks(reply):
        await asyncio.sleep(0.01)
        time.sleep(3600)

    async def waits(reply):
        for _ in range(5):
            await asyncio.sleep(0.01)
        return 1

    other, guilty = await asyncio.gather(*(play(scored_by(each), "x", limits=QUICK) for each in (waits, blocks)))
    assert (guilty.failure.kind, other.reward) == ("timeout", 1)
    assert "blocks (test_in_process.py, line" in caplog.text


async def test_an_async_step_that_ignores_cancellation_is_left_behind():
    release = asyncio.Event()

    async def deaf(reply):
        while not release.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await release.wait()

    assert (await play(scored_by(deaf), "x", limits=QUICK)).failure.kind == "timeout"
    release.set()


async def test_threads_that_spin_past_their_deadline_end():
    threads = []

    def spin(reply):
        threads.append(threading.current_thread())
        while True:
            pass

    episodes = await asyncio.gather(*(play(scored_by(spin), "x", limits=QUICK) for _ in range(4)))
    assert [one.failure.kind for one in episodes] == ["timeout"] * 4
    assert eventually(lambda: not any(thread.is_alive() for thread in threads))


async def test_all_async_calls_share_a_task():
    tasks = set()

    class Env(BaseTextEnv):
        def __init__(self, env_config, extras):
            super().__init__()

        async def step(self, action):
            tasks.add(asyncio.current_task())
            return {"reward": 1, "done": True}

        async def close(self):
            tasks.add(asyncio.current_task())

    assert (await play(Env, "x")).reward == 1 and len(tasks) == 1


async def test_a_file_is_still_found_after_it_changes_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "import os\nfrom skyrl_gym.envs import reward_env\nmoves = reward_env(lambda reply: os.chdir('..') or 1)"
    Path("moves.py").write_text(code)
    assert [(await play("moves.py:moves", "x")).reward for _ in range(2)] == [1, 1]


SCRIPT = """
import asyncio, concurrent.futures, multiprocessing, os, re, threading, time
from skyrl_gym.envs import EnvSpec, reward_env
from skyrl_gym.rollout.env_session import EnvSession

async def step(reply):
    {}
    return 1

async def main():
    session = EnvSession(EnvSpec("trial", reward_env(step)), 0.2)
    await session.start([], dict(), dict())
    print(*await asyncio.gather(session.step(""), return_exceptions=True))

asyncio.run(main())
raise SystemExit(7)
"""


def test_what_it_leaves_running_does_not_keep_the_process_and_it_cannot_exit():
    lines = [
        "multiprocessing.get_context('fork').Process(target=time.sleep, args=[3600]).start()",
        "threading.Thread(target=time.sleep, args=[3600], daemon=False).start()",
        "concurrent.futures.ThreadPoolExecutor().submit(time.sleep, 3600)",
        "os._exit(0)",
    ]
    command = [sys.executable, "-c", SCRIPT.format("; ".join(lines))]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (7, "it raised SystemExit(0)\n"), done.stderr


def test_a_freeze_prints_where_it_is():
    script = SCRIPT.format(r"""await asyncio.to_thread(lambda: re.match(r"(\w+\s?)+$", "1" * 60 + "!"))""")
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE, text=True) as run:
        try:
            assert any(re.search(r'File "<string>", line 7 in <lambda>', line) for line in run.stderr)
        finally:
            run.kill()


@pytest.mark.parametrize("turn", ["init", "step"])
async def test_a_huge_observation_is_an_overflow_that_is_never_tokenized_whole(turn):
    huge, encoded = [{"role": "user", "content": "word " * 10**6}], []

    class Counting(ChatFormat):
        def encode(self, text):
            encoded.append(len(text))
            return super().encode(text)

    class Env(BaseTextEnv):
        def __init__(self, env_config, extras):
            super().__init__()

        def init(self, prompt):
            return huge if turn == "init" else PROMPT, {}

        def step(self, action):
            return {"observations": huge, "reward": 0.5, "done": False}

    episode = await play(Env, "x", chat=Counting(tokenizer()), limits=EpisodeLimits(max_sequence_length=8192))
    assert sum(encoded) < 50_000
    if turn == "init":
        assert episode.failure.kind == "prompt_too_long"
    else:
        assert (episode.ended_by, episode.reward) == ("max_sequence_length", 0.5)
