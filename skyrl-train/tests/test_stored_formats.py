"""Folders as each format version wrote them. They are never made again: a new version adds a folder of its own."""

import contextlib
import json
import shutil
import sqlite3
import uuid
from pathlib import Path

import pytest
from tx_server import serving

from skyrl_train import evaluate, load_config, sft, synthesize, train
from skyrl_train.checkpoints.folders import folder_of
from skyrl_train.entrypoints.export import export_checkpoint
from skyrl_train.entrypoints.view import open_run
from skyrl_train.rollout.scheduler import SchedulerState
from skyrl_train.tracking.search import Search, find, whole_episode
from skyrl_train.tracking.store import EpisodeStore

STORED = Path(__file__).with_name("stored")
REMOTE = Path("async/remote/global_step_6")  # all that is left of an asynchronous run with two trackers


@pytest.fixture(params=["v1"])
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / request.param, tmp_path / "stored"))


def read(path):
    return json.loads(Path(path).read_text())


def test_a_run_goes_on_to_what_it_then_reached(stored):
    config = load_config(["@rl/config.toml", "trainer.max_training_steps=3"])
    before = Path("rl/metrics.jsonl").read_text()
    result = train(config)
    expected = read("expected.json")
    assert Path("rl/metrics.jsonl").read_text().startswith(before) and result.step == 3
    assert {key: result.metrics[-1][key] for key in expected["step 3"]} == pytest.approx(expected["step 3"], rel=1e-3)
    assert (
        str(folder_of(load_config(["@rl/config.toml", "trainer.output_dir=null"]), "rl")) == expected["default folder"]
    )


def test_a_run_of_version_1_goes_on_in_version_2(stored):
    train(load_config(["@rl/config.toml", "trainer.max_training_steps=2"]))
    assert [read(f"rl/checkpoints/global_step_{step}/state.json")["format_version"] for step in (1, 2)] == [1, 2]


def test_the_shards_of_two_ranks_go_on_to_what_they_then_reached(stored):
    shutil.copytree(STORED / "v2", "v2")
    settings = ["@v2/sft/config.toml", "trainer.placement.trainer_url=null", "trainer.max_training_steps=3"]
    last, expected = sft(load_config(settings)).metrics[-1], read("v2/expected.json")["step 3"]
    assert {key: last[key] for key in expected} == pytest.approx(expected, rel=1e-4)


def test_a_checkpoint_exports(stored):
    export_checkpoint(Path("rl"), Path("adapter"), adapter=True, base_model=None)
    assert Path("adapter/adapter_model.safetensors").is_file()


def test_synthesis_goes_on(stored):
    before = Path("synthesize/data.jsonl").read_text()
    assert synthesize(load_config(["@synthesize/config.toml"])).step == 2
    after = Path("synthesize/data.jsonl").read_text()
    assert after.startswith(before) and len(after) > len(before) > 0


def test_an_evaluation_dumps_the_same_rows(stored):
    evaluate(load_config(["@eval/config.toml", "trainer.output_dir=again"]))
    dumps = sorted(Path("eval").glob("dumped_evals/*/*.jsonl"))
    assert len(dumps) == 2
    for dump in dumps:
        then, now = (map(json.loads, each.read_text().splitlines()) for each in (dump, Path("again", *dump.parts[1:])))
        for old, new in zip(then, now, strict=True):
            assert {key: new[key] for key in old} == old


def test_an_asynchronous_run_comes_back_from_its_remote_copy_and_plays_what_it_owed(stored):
    written = read(REMOTE / "controller.json")
    assert written["owed"] and SchedulerState.read(REMOTE).model_dump(mode="json").items() >= written.items()
    train(load_config([f"@{REMOTE}/record/config.toml", "trainer.logger=console"]))
    assert Path("async/run/metrics.jsonl").read_text().startswith((REMOTE / "record/metrics.jsonl").read_text())
    left = read("async/expected.json")["rows trained after step 6"]
    assert sorted(map(int, Path("played").read_text().split())) == sorted(left * 4)


@pytest.mark.integrations
def test_a_run_goes_on_in_the_trackers_runs_that_it_began(stored, monkeypatch, tmp_path):
    for name, value in {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path / 'mlflow.db'}",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_CONFIG_DIR": tmp_path,
        "WANDB_CACHE_DIR": tmp_path,
    }.items():
        monkeypatch.setenv(name, str(value))
    import mlflow

    ids = {name: read(REMOTE / f"record/{name}.json")["id"] for name in ("wandb", "mlflow")}
    client = mlflow.MlflowClient()
    with monkeypatch.context() as patch:  # MLflow takes no id for a new run, but draws one
        patch.setattr(uuid, "uuid4", lambda: uuid.UUID(ids["mlflow"]))
        client.create_run("0")
    train(load_config([f"@{REMOTE}/record/config.toml"]))
    logged = client.get_metric_history(ids["mlflow"], "reward/avg_raw_reward")
    assert [metric.step for metric in logged] == [7, 8, 9, 10]
    assert [log.name for log in Path("async/run/wandb").glob("offline-run-*/*.wandb")] == [f"run-{ids['wandb']}.wandb"]


@pytest.mark.integrations
def test_a_run_on_a_tinker_server_goes_on_to_what_it_then_reached(stored, monkeypatch):
    monkeypatch.setenv("TINKER_API_KEY", "tml-test")
    monkeypatch.setenv("TINKER_TELEMETRY", "0")
    with contextlib.closing(sqlite3.connect("tinker/server/tx.db")) as database:
        database.executescript(Path("tinker/database.sql").read_text())
    before = Path("tinker/run/metrics.jsonl").read_text()
    with serving("model", Path("tinker/server")) as url:
        last = train(load_config(["@tinker/run/config.toml", url, "trainer.max_training_steps=3"])).metrics[-1]
    expected = read("tinker/expected.json")["step 3"]
    assert Path("tinker/run/metrics.jsonl").read_text().startswith(before)
    assert {key: last[key] for key in expected} == pytest.approx(expected, rel=1e-3)


def test_kept_episodes_are_shown_and_added_to(tmp_path):
    folder = shutil.copytree(STORED / "episodes-v1", tmp_path / "run")
    expected = read(folder / "expected.json")
    for step in (2, 3):
        run = open_run(folder)
        shown = json.loads(json.dumps(whole_episode(run, expected["step"], expected["episode"], tokens=True)))
        assert {key: shown[key] for key in expected} == expected and find(run, Search())["total"] == 6 + step
        EpisodeStore(folder, 1e9, step).add(step + 1, [expected | {"reward_parts": None}])
