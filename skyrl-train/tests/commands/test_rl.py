"""Whole runs, through `train`."""

import json
import logging
import tomllib

import pytest
import tiny
import torch
from conftest import ENVS

from skyrl_train import load_config, train
from skyrl_train.error import Error, TrainingError
from skyrl_train.inference_engines.native.engine import NativeEngine

ALWAYS_LOGGED = {
    *("reward/avg_raw_reward", "policy/logprob_gap", "policy/logprob_gap_max", "rollout/failed", "tokens/sampled"),
    *("tokens/computed", "timing/step", "timing/generate", "timing/train", "policy/entropy", "policy/kl"),
    *("policy/grad_norm", "policy/clip_fraction", "rollout/reply_length", "rollout/cut_off"),
    *("perf/flops_per_second", "perf/peak_memory_gb"),
}


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
def test_a_model_learns(configure, tiny_model, device, architecture):
    model = [f"trainer.policy.model.path={tiny_model(architecture)}", f"trainer.device={device.type}"]
    result = train(configure(*model, "trainer.max_training_steps=20"))
    assert result.metrics[0]["eval/all/avg_score"] < 0.1
    assert result.metrics[-1]["eval/all/avg_score"] > 0.9
    prompt = tiny.tokenizer().apply_chat_template(
        [{"role": "user", "content": "say 9"}], add_generation_prompt=True, return_tensors="pt"
    )
    reply = tiny.stock(result.folder / "export").generate(**prompt, max_new_tokens=4, do_sample=False)
    assert tiny.tokenizer().decode(reply[0, -4:]) == "aaaa"


def test_the_run_folder(configure):
    config = configure("trainer.eval_interval=2", "trainer.ckpt_interval=1")
    result = train(config)
    lines = [json.loads(line) for line in (result.folder / "metrics.jsonl").read_text().splitlines()]
    assert lines == result.metrics and [line["step"] for line in lines] == [0, 1, 2, 3]
    assert [line["step"] for line in lines if "eval/all/avg_score" in line] == [0, 2, 3]
    assert all(line.keys() >= ALWAYS_LOGGED | {"environment/row"} for line in lines[1:])
    assert max(line["policy/logprob_gap_max"] for line in lines[1:]) < 1e-5
    assert sorted(path.name for path in (result.folder / "checkpoints").iterdir()) == ["global_step_2", "global_step_3"]
    assert load_config([f"@{result.folder}/config.toml"]) == config
    assert tomllib.loads((result.folder / "config.toml").read_text())["format_version"] == 1
    assert "say 3" in (result.folder / "dumped_evals/global_step_3_evals/Letter.jsonl").read_text()
    assert "reward/avg_raw_reward" in (result.folder / "report.html").read_text()


def test_an_epoch_trains_every_row_once_and_its_last_batch_may_be_short(configure, tmp_path):
    noting = [f"environment.env_class={ENVS}:Noting", f"environment.skyrl_gym.Noting.notes={tmp_path / 'notes'}"]
    result = train(
        configure(
            *noting,
            "data.val_data=[]",
            "trainer.max_training_steps=null",
            "trainer.epochs=2",
            "trainer.train_batch_size=4",
        )
    )
    played = (tmp_path / "notes").read_text().split()
    assert [line["episodes/Noting/count"] for line in result.metrics] == [32, 16, 32, 16]
    assert sorted(played[:48]) == sorted(played[48:]) == sorted("012345" * 8)


def test_several_updates_a_batch_move_the_ratio_into_the_clip(configure):
    updates = ["trainer.policy_mini_batch_size=1", "trainer.update_epochs_per_batch=3"]
    lines = train(configure(*updates)).metrics[1:]
    assert max(line["policy/clip_fraction"] for line in lines) > 0.1
    assert max(line["policy/logprob_gap"] for line in lines) < 1e-5


def test_multi_turn_episodes_agree_with_the_sampler(configure):
    line = train(configure(f"environment.env_class={ENVS}:Chatty")).metrics[-1]
    assert line["episodes/Chatty/turns"] == 48 and line["policy/logprob_gap_max"] < 1e-5


def test_a_batch_without_advantage_still_checks_the_sampler(configure):
    line = train(configure("generator.sampling_params.top_p=1e-6")).metrics[-1]
    assert (line["reward/uniform_groups"], line["policy/grad_norm"]) == (1, 0)
    assert line["policy/logprob_gap"] < 1e-5


def test_a_gap_warns(configure, caplog):
    with caplog.at_level(logging.WARNING):
        train(configure("generator.model_dtype=bfloat16", "trainer.logprob_gap.warn=1e-5"))
    assert "over trainer.logprob_gap.warn" in caplog.text and "generator.model_dtype" in caplog.text


def test_an_engine_that_misses_an_update_stops_the_run(configure, tiny_model, monkeypatch):
    update, first = NativeEngine.update_weights, tiny.stock(tiny_model()).state_dict()

    async def only_the_first(self, weights, version):
        await update(self, first, version)

    monkeypatch.setattr(NativeEngine, "update_weights", only_the_first)
    with pytest.raises(TrainingError, match="(?s)logprob_gap.stop.*Likely causes"):
        train(configure("generator.weight_sync_check=false"))  # which would find it sooner


def test_a_run_in_which_nothing_can_be_scored_stops_with_the_cause(configure, write_rows):
    rows = write_rows([{"prompt": "say", "fault": "raise"}] * 2)
    with pytest.raises(TrainingError, match=r"16 of 16 episodes failed.*rows.jsonl, line \d.*KeyError.*envs.py, line"):
        train(configure(f"environment.env_class={ENVS}:Faulty", f"data.train_data={rows}"))


def test_long_prompts_are_refused_or_left_out_on_request(configure, write_rows, caplog):
    rows = write_rows([{"prompt": "say", "row": 0}, {"prompt": "b" * 600, "row": 1}])
    with pytest.raises(Error, match="rows.jsonl, line 2: the row has 619 tokens"):
        train(configure(f"data.train_data={rows}"))
    result = train(configure(f"data.train_data={rows}", "trainer.max_prompt_length=50"))
    assert "1 of 2 rows" in caplog.text
    assert [line["environment/row"] for line in result.metrics[1:]] == [0, 0, 0]


async def test_it_runs_inside_an_event_loop_as_in_a_notebook(configure):
    assert train(configure().model_dump()).step == 3


def test_seeds_decide_the_run(configure, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs = [configure(f"trainer.seed={seed}", "trainer.output_dir=null") for seed in (1, 2)]
    runs.append(configure("trainer.seed=1", "trainer.max_tokens_per_micro_batch=1024"))
    first, other, same = (tiny.stock(train(run).folder / "export").lm_head.weight for run in runs)
    assert torch.equal(first, same) and not torch.equal(first, other)
