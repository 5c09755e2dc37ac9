"""What keeping every episode costs, and how fast the page is on many. It needs the `integrations` extra and Chromium.

    python benchmarks/episode_store.py page [--episodes 500000] [--folder KEPT]
    python benchmarks/episode_store.py overhead [KEY=VALUE]...

`page` makes up a run of 32 episodes a step, each of 100 prompt tokens and 100 to 500 sampled ones, in words of Zipf's
law. The store fills one file with them, and the other files are that one with other step numbers. `overhead` trains the
quickstart, and times the functions that are there only to keep episodes.
"""

import argparse
import functools
import itertools
import json
import random
import re
import shutil
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from skyrl_gym.rollout import Context, Sample, Trajectory, Turn
from skyrl_train import SkyRLConfig, load_config
from skyrl_train.checkpoints.folders import write_config
from skyrl_train.tracking.episodes import episode_of
from skyrl_train.tracking.store import EpisodeStore, episode_files

GROUPS, GROUP_SIZE, VOCABULARY = 4, 8, 30_000
CHANCE = random.Random(0)
WORDS = [" " + "".join(CHANCE.choices(string.ascii_lowercase, k=CHANCE.randint(1, 6))) for _ in range(VOCABULARY)]
TEXTS = pa.array(WORDS)
ZIPF = [*itertools.accumulate(1 / rank for rank in range(1, VOCABULARY + 1))]
METRICS = ["eval/all/avg_score", "reward/avg_raw_reward", "rollout/reply_length", "timing/step", "timing/engine_idle"]
METRICS += ["timing/learner_idle", "policy/loss", *(f"environment/figure{at}" for at in range(40))]


def made_up_step():
    for group in range(GROUPS):
        prompt = CHANCE.choices(range(VOCABULARY), cum_weights=ZIPF, k=100)
        for _ in range(GROUP_SIZE):
            ids = CHANCE.choices(range(VOCABULARY), cum_weights=ZIPF, k=CHANCE.randint(100, 500))
            logprobs = [-CHANCE.expovariate(1) for _ in ids]
            turn = Turn(Context(prompt), Sample(ids, logprobs, [0] * len(ids), "stop"), CHANCE.random())
            texts = {"user": prompt, "assistant": ids}
            messages = [{"role": role, "content": "".join(WORDS[at] for at in texts[role])} for role in texts]
            learnt = {"advantages": [turn.reward - 0.5] * len(ids), "learner_logprobs": [x * 1.0001 for x in logprobs]}
            episode = episode_of(Trajectory([turn], messages), TEXTS.take, trained=True, **learnt)
            yield episode | {
                "phase": "train",
                "group": group,
                "prompt_id": str(group),
                "env": "e",
                "prompt_messages": 1,
            }


def make_run(folder, episodes):
    folder.mkdir(parents=True, exist_ok=True)
    write_config(SkyRLConfig(), "rl", folder)
    store, steps = EpisodeStore(folder, 1e12, -1), -(-episodes // (GROUPS * GROUP_SIZE))
    for step in itertools.count(1):
        store.add(step, [*made_up_step()])
        if len(episode_files(folder)) > 1:
            break
    table, span = pq.read_table(episode_files(folder)[1]), step - 1
    for first in range(step, steps + 1, span):
        moved = table.set_column(0, "step", pc.add(table["step"], first - 1)).filter(pc.field("step") <= steps)
        store._write(folder / f"episodes/from_step_{first:08d}.parquet", moved)
    sample = {"phase": "train", "env": "e", "reward": 0, "failure": None, "messages": table["messages"][0].as_py()}
    with (folder / "metrics.jsonl").open("w") as metrics, (folder / "samples.jsonl").open("w") as samples:
        for step in range(1, steps + 1):
            print(json.dumps({"step": step} | {key: CHANCE.random() for key in METRICS}), file=metrics)
            samples.write((json.dumps({"step": step} | sample) + "\n") * 2)


def time_page(folder):
    from playwright.sync_api import sync_playwright

    def timed(name, action, status):
        started = time.perf_counter()
        action()
        shown = page.get_by_role("status").filter(has_text=re.compile(status)).inner_text(timeout=120_000)
        page.locator("canvas").first.wait_for()
        print(f"{name}: {time.perf_counter() - started:.2f} s ({shown})", flush=True)

    def search(text):
        page.get_by_label("Text").fill(text)
        page.keyboard.press("Enter")

    files = episode_files(folder).values()
    print(f"{len(files)} files, {sum(path.stat().st_size for path in files) / 1e9:.2f} GB")
    started, words = time.perf_counter(), [sys.executable, "-m", "skyrl_train", "view", folder, "--port", "0"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline().strip()
            print(f"the server starts: {time.perf_counter() - started:.2f} s")
            with sync_playwright() as playwright:
                flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-gpu"]
                page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags).new_page()
                timed("the page opens", lambda: page.goto(address), "at step")
                last = page.get_by_label("Step", exact=True).input_value()
                timed("a step's groups", page.locator(".u-over").nth(1).click, rf"at step (?!{last}$)")
                timed("a search that finds nothing", lambda: search("no such text"), "^0 episodes")
                timed("a search that finds nearly all", lambda: search(WORDS[0] + " "), r"^[1-9][\d,]* episodes$")
                timed("following a prompt", page.get_by_text("Follow this prompt").first.click, "of this prompt")
            peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[1]
            print(f"the server's peak memory: {int(peak) * 1024 / 1e6:.0f} MB")
        finally:
            server.kill()


def time_keeping(folder, overrides):
    from skyrl_train import train
    from skyrl_train.methods import policy_update

    spent = []

    def timed(function):
        @functools.wraps(function)
        def call(*arguments):
            started = time.perf_counter()
            result = function(*arguments)
            spent.append(time.perf_counter() - started)
            return result

        return call

    update = policy_update.PolicyUpdate
    for owner, name in (
        (EpisodeStore, "add"),
        (policy_update, "_learnt"),
        (update, "_note_logprobs"),
    ):
        setattr(owner, name, timed(getattr(owner, name)))
    quickstart = Path(__file__).parents[1] / "examples/quickstart.toml"
    result = train(load_config([f"@{quickstart}", f"trainer.output_dir={folder}", "data.val_data=[]", *overrides]))
    steps = [line["timing/step"] for line in result.metrics if "timing/step" in line]
    kept, step = sum(spent) / len(steps), sum(steps) / len(steps)
    print(f"keeping episodes: {kept * 1000:.1f} ms of a step of {step:.2f} s, or {kept / step:.2%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["page", "overhead"])
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--episodes", type=int, default=500_000)
    parser.add_argument("--folder", type=Path, help="Where the run is made and stays. `page` takes one that is there.")
    given = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as scratch:
        run_folder = given.folder or Path(scratch, "run")
        if given.part == "overhead":
            time_keeping(run_folder, given.overrides)
        else:
            if not (run_folder / "metrics.jsonl").exists():
                make_run(run_folder, given.episodes)
            time_page(run_folder)
