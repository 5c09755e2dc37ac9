"""Checkpoints in a real S3 server on loopback."""

import json
import os
import shutil
import threading
import time
import uuid
from pathlib import Path

import fsspec
import pytest
from safetensors.torch import load_file

from skyrl_train import storage, train
from skyrl_train.checkpoints.remote import RemoteCheckpoints, Uploads
from skyrl_train.checkpoints.store import Checkpoints, RunState
from skyrl_train.error import CheckpointError, ConfigError
from skyrl_train.placement.launcher import Child, Command, free_port

TOOLS = Path(__file__).parents[3] / ".tools" / "seaweedfs" / "bin"
KEYS = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "not-a-secret"}  # pragma: allowlist secret


@pytest.fixture(scope="module")
def s3_server(tmp_path_factory):
    weed = shutil.which("weed", path=f"{TOOLS}{os.pathsep}{os.environ['PATH']}")
    assert weed, "run scripts/install-seaweedfs.sh"
    words = [weed, "server", "-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3"]
    words += ["-s3.port={port}", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=64", "-volume.max=64"]
    words += ["-volume.preStopSeconds=0", "-master.electionTimeout=1s", "-volume.minFreeSpace=0"]
    words += ["-filer.localSocket={folder}/filer.sock", "-s3.localSocket={folder}/s3.sock"]
    ports = [f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")]
    words += [f"-{flag}={free_port('127.0.0.1')}" for flag in (*ports, "s3.port.grpc")]
    server = Child("weed", Command(words, KEYS), "127.0.0.1", None, {})
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {**KEYS, "AWS_ENDPOINT_URL": server.url, "AWS_EC2_METADATA_DISABLED": "true"}.items():
            patch.setenv(name, value)
        store, deadline = fsspec.filesystem("s3", use_listings_cache=False), time.monotonic() + 120
        while True:
            try:
                store.mkdirs("runs", exist_ok=True)
                store.pipe_file("runs/up", b"up")
                break
            except Exception:
                assert server.ended() is None and time.monotonic() < deadline, server.ended()
                time.sleep(0.5)
        yield store
    server.stop()


@pytest.fixture(params=["file", pytest.param("s3", marks=pytest.mark.integrations)])
def url(request, tmp_path):
    if request.param == "file":
        return f"file://{tmp_path}/bucket"
    request.getfixturevalue("s3_server")
    return f"s3://runs/{uuid.uuid4().hex}"


def save(checkpoints, step):
    state = RunState(command="rl", settings={}, fingerprint="", step=step)

    def write(folder):
        (folder / "weights").write_bytes(bytes([step]) * 1000)

    checkpoints.save(state, write)


def uploading(url, run, keep=1, size=0):
    run.mkdir(exist_ok=True)
    return Checkpoints(run / "checkpoints", keep, size, Uploads(RemoteCheckpoints(url), run, keep))


def test_a_run_resumes_with_its_folder_gone(url, configure, tmp_path):
    usual = ["trainer.ckpt_interval=1", "trainer.eval_interval=2"]
    whole = train(configure(*usual, "trainer.max_training_steps=4", f"trainer.output_dir={tmp_path / 'whole'}"))
    first = train(configure(*usual, "trainer.max_training_steps=2", f"trainer.remote_ckpt_path={url}"))
    shutil.rmtree(first.folder)
    resumed = train(configure(*usual, "trainer.max_training_steps=4", f"trainer.remote_ckpt_path={url}"))

    assert resumed.metrics[:3] == first.metrics  # timings and all, so they were not run again
    assert [line["step"] for line in resumed.metrics] == [0, 1, 2, 3, 4]
    expected, found = (load_file(run.folder / "export/model.safetensors") for run in (whole, resumed))
    assert all(found[name].equal(expected[name]) for name in expected)
    assert RemoteCheckpoints(url).steps() == [3, 4]
    for change, cause in (("trainer.seed=1", "another run"), ("trainer.resume_mode=none", "resume_mode is none")):
        with pytest.raises(CheckpointError, match=cause):
            train(configure(change, f"trainer.remote_ckpt_path={url}", f"trainer.output_dir={tmp_path / 'other'}"))
    assert not (tmp_path / "other/checkpoints").exists()


def test_a_broken_off_or_damaged_copy_is_never_taken(url, tmp_path):
    checkpoints = uploading(url, tmp_path / "run")
    save(checkpoints, 1)
    checkpoints.uploads.finish()
    with fsspec.open(f"{url}/global_step_2/weights", "wb") as half:
        half.write(b"half")
    assert (remote := checkpoints.uploads.remote).steps() == [1]

    with fsspec.open(f"{url}/global_step_1/weights", "wb") as damaged:
        damaged.write(b"\0" * 1000)
    with pytest.raises(CheckpointError, match="weights is damaged"):
        remote.download(1, tmp_path / "new/global_step_1", tmp_path)
    assert list((tmp_path / "new").iterdir()) == []

    save(checkpoints, 3)
    checkpoints.uploads.finish()
    store, root = fsspec.core.url_to_fs(url, use_listings_cache=False)
    assert {Path(path).parent.name for path in store.find(root)} == {"global_step_3"}


@pytest.mark.integrations
def test_a_store_that_cannot_be_written_is_refused_at_the_start(s3_server, configure, monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another")
    with pytest.raises(CheckpointError, match="cannot write to s3://runs/a"):
        train(configure("trainer.remote_ckpt_path=s3://runs/a"))
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_a_save_does_not_wait_for_its_upload(tmp_path, monkeypatch):
    checkpoints, free = uploading(f"file://{tmp_path}/bucket", tmp_path / "run"), threading.Event()
    upload = RemoteCheckpoints.upload
    monkeypatch.setattr(RemoteCheckpoints, "upload", lambda *given: free.wait(60) and upload(*given))
    save(checkpoints, 1)
    assert checkpoints.uploads.remote.steps() == []
    free.set()
    save(checkpoints, 2)  # which removes the first only once that is up
    checkpoints.uploads.finish()
    assert checkpoints.uploads.remote.steps() == [2]


def test_a_failed_upload_is_reported_and_made_up_for(configure, tmp_path, monkeypatch, caplog):
    config = configure(f"trainer.remote_ckpt_path=file://{tmp_path}/bucket", "trainer.ckpt_interval=1")
    with monkeypatch.context() as patch:
        patch.setattr("fsspec.implementations.local.LocalFileSystem.size", lambda self, path: 7)
        with pytest.raises(CheckpointError, match="only in .* has 7 bytes there"):
            train(config)
    assert "step 1 was saved here and not uploaded" in caplog.text and (tmp_path / "run/export").is_dir()
    train(config)
    assert RemoteCheckpoints(config.trainer.remote_ckpt_path).steps() == [3]


def test_without_space_only_a_checkpoint_with_a_sound_copy_makes_way(tmp_path, monkeypatch):
    checkpoints = uploading(f"file://{tmp_path}/bucket", tmp_path / "run", size=1000)
    monkeypatch.setattr(storage, "free_bytes", lambda path: 1500 - 1000 * len(checkpoints.all()))
    save(checkpoints, 1)
    save(checkpoints, 2)
    checkpoints.uploads.finish()
    (tmp_path / "bucket/global_step_2/weights").write_bytes(b"\0" * 1000)
    with pytest.raises(CheckpointError, match="damaged"):
        save(checkpoints, 3)
    with pytest.raises(CheckpointError, match="takes 1e-06 GB, and .* has 5e-07 GB free"):
        save(Checkpoints(checkpoints.folder, 1, 1000), 3)
    assert [path.name for path in checkpoints.all()] == ["global_step_2"]


def test_a_run_that_could_never_save_does_not_start(configure, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "free_bytes", lambda path: 1000)
    with pytest.raises(CheckpointError, match="free some space"):
        train(configure())
    assert not (tmp_path / "run/metrics.jsonl").exists()


@pytest.mark.parametrize(
    "manifest, cause",
    [
        ({"format_version": 2}, "upgrade"),
        ({"format_version": 1, "files": {"../../outside": ""}, "record": []}, "damaged"),
        ({"format_version": 1, "files": {}, "record": ["/outside"]}, "damaged"),
        ([], "damaged"),
    ],
)
def test_a_manifest_that_cannot_be_followed(tmp_path, manifest, cause):
    (tmp_path / "global_step_1").mkdir()
    (tmp_path / "global_step_1/manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(CheckpointError, match=cause):
        RemoteCheckpoints(f"file://{tmp_path}").download(1, tmp_path / "run/global_step_1", tmp_path / "run")


def test_a_url_goes_only_where_one_is_taken(configure):
    with pytest.raises(ConfigError, match="remote_ckpt_path takes a URL"):
        configure("trainer.output_dir=s3://runs/a")
    with pytest.raises(ConfigError, match="cannot open nowhere://"):
        train(configure("trainer.remote_ckpt_path=nowhere://a"))
    assert configure("trainer.ckpt_path=s3://runs/a").trainer.remote_ckpt_path == "s3://runs/a"
