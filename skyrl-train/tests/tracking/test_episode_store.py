"""The episodes that a run keeps."""

import itertools
import json
import math
import random
from statistics import fmean, stdev

import pyarrow.parquet as pq
import pytest
import torch
from conftest import ENVS
from transformers import AutoModelForCausalLM, AutoTokenizer

from skyrl_gym.rollout import Context, Sample, Trajectory, Turn
from skyrl_train import evaluate, synthesize, train
from skyrl_train.error import CheckpointError
from skyrl_train.tracking import store
from skyrl_train.tracking.episodes import episode_of
from skyrl_train.tracking.store import EpisodeStore


def kept(folder, **where):
    rows = pq.read_table(folder / "episodes").to_pylist()
    return [row for row in rows if where.items() <= row.items()]


def steps_of(folder):
    return [row["step"] for row in kept(folder)]


def noise(count=4):
    return [{"origin": random.Random(at).randbytes(500).hex() + str(random.random())} for at in range(count)]


@pytest.mark.parametrize("passes", [1, 2], ids=["logprobs from the update", "from a pass before it"])
def test_a_run_keeps_every_episode_as_it_was_trained_on(configure, write_rows, tiny_model, passes):
    rows = [{"prompt": f"say {row}", "row": row, "answer": f"a{row}", "fault": row == 1} for row in range(3)]
    data = [f"data.{part}_data={write_rows(rows)}" for part in ("train", "val")]
    settings = [
        "trainer.train_batch_size=3",
        "trainer.max_training_steps=2",
        f"trainer.update_epochs_per_batch={passes}",
    ]
    result = train(configure(*data, *settings, f"environment.env_class={ENVS}:Graded"))
    counts = [len(kept(result.folder, step=step, phase=phase)) for step in range(3) for phase in ("train", "eval")]
    assert counts == [0, 3, 24, 0, 24, 3]
    assert len({(row["prompt_id"], row["ground_truth"]) for row in kept(result.folder)}) == 3

    failed = kept(result.folder, step=1, ground_truth="a1")
    assert len(failed) == 8 and all("the answer" in row["failure"] for row in failed)
    assert {(row["reward"], row["advantage"], row["trained"], any(row["loss_mask"])) for row in failed} == {
        (None, None, False, False)
    }
    scored = kept(result.folder, step=1, failure=None)
    assert fmean(row["reward"] for row in scored) == pytest.approx(result.metrics[1]["reward/avg_raw_reward"])
    model, tokenizer = AutoModelForCausalLM.from_pretrained(tiny_model()), AutoTokenizer.from_pretrained(tiny_model())
    for row in scored:
        rewards = [other["reward"] for other in scored if other["group"] == row["group"]]
        assert row["advantage"] == pytest.approx((row["reward"] - fmean(rewards)) / stdev(rewards), abs=1e-3)
        assert len(row["turns"]) == 2 and sum(turn["reward"] for turn in row["turns"]) == pytest.approx(row["reward"])
        ids, mask = torch.tensor(row["token_ids"]), row["loss_mask"]
        stock = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[mask[1:], 0].tolist()
        for column in ("logprobs", "learner_logprobs"):
            assert [value is not None for value in row[column]] == mask
            assert [*itertools.compress(row[column], mask)] == pytest.approx(stock, abs=1e-4)
        assert row["tokens"] == [tokenizer.decode([token]) for token in row["token_ids"]]
        assert row["messages"][row["prompt_messages"] + 1]["content"] == f"once more, row {row['ground_truth'][1]}"
    later = kept(result.folder, step=2, phase="train", failure=None)
    assert {version for row in later for version in row["versions"]} == {None, 1}


def test_dropped_groups_evaluations_and_synthesis_are_kept_too(configure, tmp_path):
    constant = [f"environment.env_class={ENVS}:Constant", "trainer.max_training_steps=1"]
    result = train(configure(*constant, "trainer.algorithm.dynamic_sampling.type=filter"))
    dropped = kept(result.folder, phase="train", trained=False)
    assert len(dropped) == 8 * result.metrics[1]["rollout/dropped_groups"] > 0
    assert len(kept(result.folder, trained=True)) == 16
    assert len(kept(evaluate(configure(f"trainer.output_dir={tmp_path / 'eval'}")).folder)) == 6
    assert len(kept(synthesize(configure(f"trainer.output_dir={tmp_path / 'data'}")).folder)) == 48
    none = evaluate(configure(f"trainer.output_dir={tmp_path / 'none'}", "trainer.max_episodes_gb=0")).folder
    assert (none / "samples.jsonl").exists() and not (none / "episodes").exists()


def test_what_a_generator_may_hand_over(tmp_path, caplog):
    first = Turn(Context([1, 2]), Sample([3], [math.nan], [0], "stop"), 0.5)
    reset = Turn(Context([9], parent=0, kept=1), Sample([4, 5], [-1.0, -2.0], [3, 4], "length"), 1.0)
    messages = [
        {"role": "assistant", "content": None, "tool_calls": [{"id": 1}]},
        {"role": "user", "content": "\ud800"},
    ]
    trajectory = Trajectory([first, reset], messages, reward_parts={"brief": 0.25})
    episodes = EpisodeStore(tmp_path, 1e9, -1)
    episodes.add(1, [episode_of(trajectory, trained=True, advantages=[1, 2, 6], learner_logprobs=[-1, -1.5, math.nan])])
    episodes.add(2, [{"token_ids": [2**70]}])
    [row] = kept(tmp_path)
    assert "the episodes of step 2 cannot be kept" in caplog.text
    assert row["token_ids"] == [1, 2, 3, 9, 4, 5] and row["logprobs"] == [None] * 4 + [-1, -2]
    assert row["advantages"] == [None, None, 1, None, 2, 6] and (row["advantage"], row["logprob_gap"]) == (3, 0.5)
    assert [*row["turns"][1].values()] == [3, 4, 6, 0, 1, 1.0, "length"] and row["reward_parts"] == [("brief", 0.25)]
    assert json.loads(row["messages"][0]["extra"]) == {"tool_calls": [{"id": 1}]}
    assert row["messages"][1]["content"] == r"\ud800"


def test_a_resumed_run_has_each_step_once(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "FILE_EPISODES", 12)
    episodes = EpisodeStore(tmp_path, 1e9, -1)
    for step in range(1, 11):
        episodes.add(step, noise())
    assert [*store.episode_files(tmp_path)] == [1, 4, 7, 10]
    for last in (6, 5):  # at the end of a file, and inside one
        episodes = EpisodeStore(tmp_path, 1e9, last)
        episodes.add(last, noise(1))  # the evaluation that was interrupted
        episodes.add(last + 1, noise())
        assert steps_of(tmp_path) == sorted([*range(1, last + 2)] * 4 + [last])
        assert [row["episode"] for row in kept(tmp_path, step=last)] == [0, 1, 2, 3, 4]
    EpisodeStore(tmp_path, 1e9, -1)
    assert not store.episode_files(tmp_path)


def test_a_killed_run_leaves_whole_steps(arguments, start, tmp_path):
    process = start(
        "rl", *arguments, "trainer.max_training_steps=100000", "trainer.ckpt_interval=0", "data.val_data=[]"
    )
    assert any(line.startswith("step 3/") for line in process.stderr)
    process.kill()
    process.wait()
    leftover = tmp_path / "run/episodes/.from_step_00000001.parquet.partial"
    leftover.write_bytes(b"PAR1 cut short")  # what a kill in the middle of a write leaves
    steps = steps_of(tmp_path / "run")
    assert steps[-1] >= 2 and steps == sorted([*range(1, steps[-1] + 1)] * 16)
    EpisodeStore(tmp_path / "run", 1e9, 2)
    assert not leftover.exists()


def test_old_steps_are_thinned_evenly_to_stay_under_the_cap(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "FILE_EPISODES", 32)
    episodes = EpisodeStore(tmp_path, cap := 250_000, -1)
    for step in range(161):
        episodes = EpisodeStore(tmp_path, cap, step - 1) if step == 100 else episodes
        episodes.add(step, [{"origin": random.Random(step * 4 + at).randbytes(700).hex()} for at in range(4)])
        assert sum(path.stat().st_size for path in (tmp_path / "episodes").iterdir()) <= cap
    steps = sorted(set(steps_of(tmp_path)))
    assert steps_of(tmp_path) == sorted(steps * 4) and len(steps) < 80
    assert {0, 32, 64, 96, *range(145, 161)} <= set(steps) and not any(step % 4 for step in steps if step < 100)


def test_a_later_format_is_refused_and_a_damaged_file_stops_no_run(tmp_path, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(store, "FORMAT_VERSION", 2)
        EpisodeStore(tmp_path, 1e9, -1).add(1, noise())
    with pytest.raises(CheckpointError, match="has format version 2, and this skyrl-train reads 1; upgrade it"):
        EpisodeStore(tmp_path, 1e9, 1)
    store.episode_files(tmp_path)[1].write_bytes(b"damaged")
    EpisodeStore(tmp_path, 1e9, 1).add(2, noise())
    assert "is damaged" in caplog.text and [*store.episode_files(tmp_path)] == [1, 2]
