import itertools
import json
import random
from statistics import fmean

import pytest
import tiny
import torch

from skyrl_train import evaluate, synthesize, train
from skyrl_train.entrypoints.export import export_checkpoint
from skyrl_train.error import CheckpointError, TrainingError
from skyrl_train.evaluation import synthesis
from skyrl_train.evaluation.evaluator import confidence_interval, pass_at_k

DUMPED = {"input_prompt", "output_response", "score", "stop_reason", "env_class", "env_extras", "data_source"}


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_pass_at_k_is_the_share_of_subsets_with_a_pass():
    for passes, k in itertools.product(range(7), range(1, 7)):
        subsets = itertools.combinations([True] * passes + [False] * (6 - passes), k)
        assert pass_at_k(6, passes, k) == pytest.approx(fmean(map(any, subsets)))


def test_the_interval():
    assert confidence_interval([1.0] * 8 + [0.0] * 2) == pytest.approx((0.4902, 0.9433), abs=1e-4)  # Wilson's
    draw = random.Random(0)
    intervals = [confidence_interval([draw.gauss(3, 2) for _ in range(100)]) for _ in range(400)]
    assert 0.92 < fmean(low < 3 < high for low, high in intervals) < 0.98


def test_scores_and_dumps_for_each_source(configure, write_rows):
    rows = write_rows([{"prompt": "say", "row": row, "data_source": ("org/a", "../b")[row % 2]} for row in range(4)])
    sampling = ["generator.eval_n_samples_per_prompt=6", "generator.eval_sampling_params.temperature=1"]
    result = evaluate(configure(f"data.val_data={rows}", *sampling, "trainer.eval_batch_size=3"))
    [metrics], folder = result.metrics, result.folder / "dumped_evals" / "global_step_0_evals"
    assert sorted(path.name for path in folder.iterdir()) == ["_._b.jsonl", "aggregated_results.jsonl", "org_a.jsonl"]
    dumped = read(folder / "org_a.jsonl")
    assert len(dumped) == 12 and dumped[0].keys() >= DUMPED and dumped[0]["input_prompt"].endswith("assistant\n")
    assert metrics["eval/org_a/avg_score"] == pytest.approx(fmean(row["score"] for row in dumped))
    assert {f"eval/all/pass_at_{k}" for k in (1, 2, 4, 6)} < metrics.keys()
    assert metrics["eval/all/avg_score_low"] < metrics["eval/all/avg_score"] < metrics["eval/all/avg_score_high"]
    assert read(folder / "aggregated_results.jsonl") == [{key: metrics[key] for key in metrics if "eval/" in key}]
    assert metrics["episodes/Letter/count"] == 24


@pytest.mark.parametrize("rank", [0, 4])
def test_each_checkpoint_scores_as_it_did_in_its_run_and_exports(configure, tmp_path, rank):
    settings = [f"trainer.policy.model.lora.rank={rank}", "trainer.ckpt_interval=1", "trainer.eval_interval=1"]
    settings += ["generator.eval_sampling_params.temperature=1", "generator.eval_n_samples_per_prompt=16"]
    run = train(configure(*settings, "trainer.hf_save_interval=2", f"trainer.export_path={tmp_path / 'exports'}"))
    before = (run.folder / "metrics.jsonl").read_text()
    scored = evaluate(
        configure(*settings[1:], f"trainer.eval_checkpoints={run.folder}", "trainer.policy.model.path=null")
    )
    scores = [
        [(line["step"], line["eval/all/avg_score"]) for line in lines] for lines in (scored.metrics, run.metrics[2:])
    ]
    assert scores[0] == scores[1] and scores[0][0][1] != scores[0][1][1]
    assert scored.folder.parent == run.folder and (run.folder / "metrics.jsonl").read_text() == before

    assert sorted(path.name for path in (tmp_path / "exports").glob("global*")) == ["global_step_2", "global_step_3"]
    export_checkpoint(run.folder / "checkpoints/global_step_2", tmp_path / "two", adapter=False, base_model=None)
    models = (
        tiny.stock(folder).state_dict() for folder in (tmp_path / "two", tmp_path / "exports/global_step_2/policy")
    )
    torch.testing.assert_close(*models, rtol=0, atol=0)
    with pytest.raises(CheckpointError, match="not an empty folder"):
        export_checkpoint(run.folder, tmp_path / "two", adapter=False, base_model=None)
    if rank:
        export_checkpoint(run.folder, tmp_path / "adapter", adapter=True, base_model=None)
        assert (tmp_path / "adapter" / "adapter_model.safetensors").is_file()
    else:
        with pytest.raises(CheckpointError, match="without LoRA"):
            export_checkpoint(run.folder, tmp_path / "adapter", adapter=True, base_model=None)


def test_another_models_evaluation_does_not_overwrite_the_first(configure, tiny_model):
    first, again = evaluate(configure()), evaluate(configure())
    other = evaluate(configure(f"trainer.policy.model.path={tiny_model('qwen3')}"))
    assert first.folder == again.folder == other.folder.parent


def test_a_clusters_config_is_scored_in_this_process(configure, tmp_path):
    on_ray = ["trainer.placement.policy_num_gpus_per_node=8", "trainer.max_staleness=2"]
    placed = evaluate(configure(*on_ray, f"trainer.output_dir={tmp_path / 'placed'}"))
    assert placed.metrics == evaluate(configure()).metrics and not (placed.folder / "logs").exists()


def test_synthesis_filters_by_reward(configure):
    result = synthesize(
        configure("data.min_reward=0.25", "data.max_per_prompt=2", "generator.n_samples_per_prompt=256")
    )
    records = read(result.folder / "data.jsonl")
    assert [record["prompt"][0]["content"] for record in records] == [f"say {row // 2}" for row in range(12)]
    assert all("a" in record["completion"][0]["content"] and record["reward"] >= 0.25 for record in records)
    assert all(
        first["reward"] >= second["reward"] and first != second for first, second in itertools.batched(records, 2)
    )


def test_synthesis_resumes_to_the_same_file(configure, tmp_path, monkeypatch):
    whole = synthesize(configure("data.min_reward=0", f"trainer.output_dir={tmp_path / 'whole'}"))
    append = synthesis.Synthesizer._append

    def dying_in_the_second_batch(self, records, size):
        written = append(self, records, size)
        if size:
            raise TrainingError("killed")
        return written

    with monkeypatch.context() as patch, pytest.raises(TrainingError):
        patch.setattr(synthesis.Synthesizer, "_append", dying_in_the_second_batch)
        synthesize(configure("data.min_reward=0"))
    with pytest.raises(CheckpointError, match="other settings"):
        synthesize(configure("data.min_reward=1"))
    for _ in range(2):
        resumed = synthesize(configure("data.min_reward=0"))
    assert (resumed.folder / "data.jsonl").read_bytes() == (whole.folder / "data.jsonl").read_bytes()
    assert [line["step"] for line in resumed.metrics] == [1, 2, 3]
