"""The gym's figures. Run `uv run --extra dev python benchmarks/run.py [NAME]...`; `BENCHMARKS` has the names."""

import asyncio
import csv
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import skyrl_gym
from skyrl_gym.data import read_rows
from skyrl_gym.envs import EnvSpec
from skyrl_gym.envs.base_text_env import BaseTextEnv
from skyrl_gym.rollout import ChatFormat, EpisodeLimits, Sample, SamplingParams, run_episode

ROOT = Path(__file__).parents[2]
DATA = ROOT / os.environ.get("SKYRL_TEST_DATA", "../shared/data")


def seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def gsm8k(split):
    if not (path := DATA / "gsm8k" / f"{split}.jsonl").is_file():
        sys.exit(f"there is no {path}; set SKYRL_TEST_DATA")
    return path


class Instant:
    def __init__(self, ids):
        self.reply = Sample(ids, [0.0] * len(ids), [0] * len(ids), "stop")

    async def sample(self, prompt_ids, params):
        return self.reply


def episodes():
    """GSM8K's test split with SmolLM2's tokenizer. Each reply is the whole reference solution."""
    from transformers import AutoTokenizer

    chat = ChatFormat(AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"))
    rows, params = list(read_rows(gsm8k("test"))), SamplingParams(seed=0)
    samplers = [Instant([*chat.encode(row.extras["answer"]), *chat.end_ids]) for row in rows]

    async def batch():
        played = await asyncio.gather(
            *(
                run_episode("gsm8k", row.prompt, extras=row.extras, sampler=sampler, chat=chat, params=params)
                for row, sampler in zip(rows, samplers, strict=True)
            )
        )
        assert all(trajectory.reward == 1 for trajectory in played)

    first, *rates = (len(rows) / seconds(lambda: asyncio.run(batch())) for _ in range(16))
    length = statistics.fmean(len(sampler.reply.ids) for sampler in samplers)
    print(
        f"episodes a second, replies of {length:.0f} tokens: {first:.0f} with new prompts; with cached ones, ", end=""
    )
    print(f"median {statistics.median(rates):.0f} ({min(rates):.0f} to {max(rates):.0f})")


class Talk(BaseTextEnv):
    never_blocks = True

    def __init__(self, env_config, extras):
        super().__init__()

    def step(self, action):
        return {"observations": [{"role": "user", "content": "That is not it. " * 10}], "reward": 0, "done": False}


def turns():
    """The CPU time of one episode by its number of turns, with SmolLM2's tokenizer and an instant sampler."""
    from transformers import AutoTokenizer

    chat = ChatFormat(AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"))
    sampler = Instant([*chat.encode("Let me try another way. " * 5), *chat.end_ids])

    async def cost(count):
        limits, start = EpisodeLimits(max_turns=count), time.process_time()
        prompt = [{"role": "user", "content": "Guess."}]
        played = await run_episode(EnvSpec("talk", Talk), prompt, sampler=sampler, chat=chat, limits=limits)
        assert len(played.turns) == count
        return (time.process_time() - start) * 1000

    rounds = [[asyncio.run(cost(count)) for count in (10, 100, 200)] for _ in range(9)]
    few, more, most = map(min, zip(*rounds, strict=True))  # the least, since other work only adds to it
    print(f"CPU ms for 10, 100 and 200 turns: {few:.1f}, {more:.1f}, {most:.1f}; 200 cost {most / few:.1f} times 10")


def sandbox():
    """A whole run of an empty program, so Python's own start counts as overhead."""
    from skyrl_gym.graders.code import passes_tests
    from skyrl_gym.sandbox import Sandbox

    box = Sandbox()
    runs = {
        "an empty program": lambda: box.run("").ok or sys.exit("it failed"),
        "a function and its tests": lambda: passes_tests("def f(): return 1", "assert f()", "f")
        or sys.exit("it failed"),
    }
    print(f"sandbox: {box.require()}")
    for name, run in runs.items():
        times = sorted(seconds(run) * 1000 for _ in range(100))
        print(f"  {name}: median {times[50]:.0f} ms, 95th percentile {times[94]:.0f} ms")


READ = """
import re, sys, time
from skyrl_gym.data import read_rows
start = time.perf_counter()
count = len(read_rows(sys.argv[1]))
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
print(f"{count} rows in {time.perf_counter() - start:.0f} s, peak memory {peak / 1e6:.0f} MB")
"""


def reader(*suffixes):
    """A million rows: GSM8K's training problems and solutions, numbered so that no two are alike."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    real = [json.loads(line) for line in gsm8k("train").read_bytes().splitlines()]
    for suffix in suffixes or ("jsonl", "json", "csv", "parquet"):
        records = ({key: f"{n}. {text}" for key, text in real[n % len(real)].items()} for n in range(10**6))
        with tempfile.TemporaryDirectory() as folder, open(path := Path(folder, f"rows.{suffix}"), "w") as file:
            if suffix == "parquet":
                pq.write_table(pa.Table.from_pylist(list(records)), path)
            elif suffix == "csv":
                csv.writer(file).writerows([real[0].keys(), *map(dict.values, records)])
            elif suffix == "json":
                file.write(json.dumps(list(records)))
            else:
                file.writelines(json.dumps(record) + "\n" for record in records)
            file.flush()
            result = subprocess.check_output([sys.executable, "-c", READ, path], text=True)
            print(f"reader, {path.stat().st_size / 1e6:.0f} MB of {suffix}: {result}", end="", flush=True)


def parsers():
    """Every hostile reply in every environment. Linear time is a ratio near 4 for four times the length."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import hostile

    def grade(env_id, arguments, reply):
        return min(seconds(skyrl_gym.make(env_id, **arguments).step, reply) for _ in range(3))

    with tempfile.TemporaryDirectory() as folder:
        results = [
            (grade(env_id, arguments, long), grade(env_id, arguments, short), f"{env_id} on {long[:16]!r}")
            for env_id, arguments in hostile.environments(Path(folder)).items()
            for short, long in zip(hostile.replies(2**18), hostile.replies(2**20), strict=True)
        ]
    slowest, _, name = max(results)
    print(f"parsers, {len(results)} cases of 1 MiB: the slowest takes {slowest * 1000:.0f} ms ({name})")
    ratio, name = max((long / short, name) for long, short, name in results if long > 0.005)
    print(f"  of those over 5 ms, the largest ratio to 256 KiB is {ratio:.1f} ({name})")


def importing():
    code = "import time; start = time.perf_counter(); import skyrl_gym; print(time.perf_counter() - start)"
    times = [float(subprocess.check_output([sys.executable, "-c", code])) * 1000 for _ in range(20)]
    print(f"import skyrl_gym: median {statistics.median(times):.0f} ms, at most {max(times):.0f} ms")


BENCHMARKS = {
    "episodes": episodes,
    "turns": turns,
    "sandbox": sandbox,
    "reader": reader,
    "parsers": parsers,
    "import": importing,
}

if __name__ == "__main__":
    for name, *options in (argument.split(":") for argument in sys.argv[1:] or BENCHMARKS):
        if name not in BENCHMARKS:
            sys.exit(f"unknown benchmark '{name}'; give any of {', '.join(BENCHMARKS)}")
        BENCHMARKS[name](*options)
