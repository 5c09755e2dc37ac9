"""What a released tx stored must open in every later one. tests/stored/ has a state folder of each version."""

import contextlib
import json
import shutil
import sqlite3
from pathlib import Path

import numpy as np
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from serving import WAIT, Server, sample, score
from sqlmodel import SQLModel
from tinker.proto.response_conv import deserialize_sample_response
from tx.checkpoints.state_file import decode_state
from tx.error import TxError
from tx.run.train import train
from tx.settings import TrainSettings
from tx.tinker.store import tables
from tx.tinker.store.database import open_database

STORED = Path(__file__).parents[1] / "stored"


def test_the_migrations_make_the_schema(tmp_path, database_env, monkeypatch):
    for name, value in database_env.items():
        monkeypatch.setenv(name, value)
    with open_database(tmp_path).read() as session:
        assert session.get(tables.Fact, "base_model") is None
        assert compare_metadata(MigrationContext.configure(session.connection()), SQLModel.metadata) == []


@pytest.mark.parametrize("version", sorted(each.name for each in STORED.iterdir()))
def test_a_stored_server_goes_on(version, tmp_path, monkeypatch):
    """It was killed with a gradient answered and not yet stepped, and a sample waiting."""
    shutil.copytree(STORED / version, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    with contextlib.closing(sqlite3.connect("state/tx.db")) as database:
        database.executescript(Path("database.sql").read_text())
    facts = json.loads(Path("expected.json").read_text())
    with Server("model", tmp_path / "state", others=facts.get("others", ())) as server:
        http, client, run = server.http(), server.client(), facts["path"].split("/")[2]

        def ask(route, **body):
            future = http.post(route, json=body).json()
            return http.post("/retrieve_future", json={"request_id": future["request_id"]})

        assert ask("/optim_step", model_id=run, seq_id=100, adam_params=facts["adam"]).json()["metrics"]["examples:sum"]
        live = ask("/save_weights", model_id=run, seq_id=101, path="live").json()["path"]
        resumed = client.create_training_client_from_state_with_optimizer(facts.get("copy", facts["path"])).result(WAIT)
        assert resumed.get_info().model_data.model_name == facts.get("others", ["model"])[0]
        np.testing.assert_allclose(score(resumed, facts["batch"]), facts["saved"], atol=1e-4)
        stepped = client.create_training_client_from_state(live).result(WAIT)
        np.testing.assert_allclose(score(stepped, facts["batch"]), facts["stepped"], atol=1e-4)

        (greedy,) = sample(client.create_sampling_client(facts["path"]).result(WAIT), [1], temperature=0).sequences
        waiting = ask("/asample", sampling_session_id=f"{run.split(':')[0]}:sample:0", seq_id=0, **facts["draw"])
        assert deserialize_sample_response(waiting.content).sequences[0].tokens == greedy.tokens


@pytest.mark.parametrize("version", sorted(each.parent.name for each in STORED.glob("*/train")))
def test_a_stored_run_of_tx_train_goes_on(version, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / version, tmp_path / "stored"))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    facts = json.loads(Path("train/expected.json").read_text())
    train(TrainSettings(**facts["settings"], output_dir="train/out", load_checkpoint_path="train/out"))
    losses = [json.loads(line)["loss"] for line in Path("train/out/metrics.jsonl").read_text().splitlines()]
    assert losses == pytest.approx(facts["losses of the unbroken run"], rel=1e-4)


def test_a_newer_state_file_asks_for_an_upgrade():
    data = next(STORED.glob("v1/state/live/*/state.safetensors")).read_bytes()
    with pytest.raises(TxError, match="upgrade tx"):
        decode_state(data.replace(b'"tx.format_version":"1"', b'"tx.format_version":"9"'), "it")
