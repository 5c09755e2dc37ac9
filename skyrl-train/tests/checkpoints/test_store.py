import errno
import itertools
import json
import os
import pathlib
import resource
import signal
import sys
from concurrent.futures import Future
from types import SimpleNamespace

import pytest
import torch
from stored_shards import read_whole

from skyrl_train.checkpoints import shards, tensors
from skyrl_train.checkpoints.shards import Shard
from skyrl_train.checkpoints.store import Checkpoints, RunState, read_state
from skyrl_train.config.trainer import OptimizerConfig
from skyrl_train.error import CheckpointError
from skyrl_train.learners.sharding import Sharding
from skyrl_train.learners.torch_state import TorchState


def state(step):
    return RunState(command="rl", settings={}, fingerprint="rows", step=step)


@pytest.fixture
def trained():
    state = TorchState(model := torch.nn.Linear(64, 64), OptimizerConfig(), Sharding(torch.device("cpu")))
    model(torch.ones(64)).sum().backward()
    state.step(1e-3)
    return state


def writing(trained, background=False):
    return lambda folder: [tensors.save_training_state(folder, trained, background=background)]


def assert_only_step_one_is_there(checkpoints, trained):
    assert os.listdir(checkpoints.folder) == ["global_step_1"]
    loaded = TorchState(model := torch.nn.Linear(64, 64), OptimizerConfig(), Sharding(torch.device("cpu")))
    tensors.load_training_state(checkpoints.all()[0], loaded, "base")
    assert torch.equal(model.weight, trained.read("weight")) and loaded.steps == 1
    assert read_state(checkpoints.all()[0]).step == 1


@pytest.mark.parametrize("background", [False, True])
def test_no_space_at_any_write_leaves_the_old_checkpoint(tmp_path, trained, monkeypatch, background):
    checkpoints = Checkpoints(tmp_path, keep=1)
    checkpoints.save(state(1), writing(trained))
    writes = [
        (pathlib.Path, "open"),
        (pathlib.Path, "mkdir"),
        (os, "fsync"),
        (os, "rename"),
    ]
    for allowed in range(12):  # three calls for folders, three files, five syncs and the rename
        calls = itertools.count()

        def filling(write, calls=calls, allowed=allowed):
            def wrapped(*args, **kwargs):
                if next(calls) >= allowed:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                return write(*args, **kwargs)

            return wrapped

        with monkeypatch.context() as patch, pytest.raises(CheckpointError, match="global_step_2: No space left"):
            for owner, name in writes:
                patch.setattr(owner, name, filling(getattr(owner, name)))
            checkpoints.save(state(2), writing(trained, background))
            checkpoints.wait()
        assert_only_step_one_is_there(checkpoints, trained)


def test_a_write_that_the_system_really_refuses(tmp_path, trained):
    checkpoints = Checkpoints(tmp_path, keep=1)
    checkpoints.save(state(1), writing(trained))
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(CheckpointError, match="File too large"):
            checkpoints.save(state(2), writing(trained))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert_only_step_one_is_there(checkpoints, trained)


def test_a_checkpoint_counts_and_an_older_one_goes_only_once_every_write_is_done(tmp_path):
    checkpoints, writes = Checkpoints(tmp_path, keep=1), [Future(), Future()]
    checkpoints.save(state(1), lambda folder: None)
    checkpoints.save(state(2), lambda folder: writes)
    writes[0].set_result(None)
    assert checkpoints.is_writing and checkpoints.all() == [tmp_path / "global_step_1"]
    writes[1].set_result(None)
    checkpoints.wait()
    assert os.listdir(tmp_path) == ["global_step_2"]


def test_without_host_memory_for_a_copy_the_save_is_waited_for(tmp_path, trained, monkeypatch, caplog):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=50_000))
    monkeypatch.setattr(tensors, "on_host", None)
    assert tensors.save_training_state(tmp_path, trained, background=True).done() and "no room" in caplog.text
    assert torch.equal(read_whole(tmp_path)["weight"], trained.read("weight"))


def test_large_shards_go_in_bounded_files_and_are_read_in_any_other_cut(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "LEAST_FILE_BYTES", 1)
    whole, scalar = torch.randn(40, 6, 5), torch.tensor(3.0)
    for rank, columns in enumerate([(0, 4), (1, 2, 3, 5)]):
        own = {"cube": [Shard((0, at, 0), whole[:, at : at + 1]) for at in columns]}
        files = shards.into_files(own | {"scalar": [Shard((), scalar)] * rank})
        assert max(sum(each.values.nbytes for each in file.values()) for file in files) <= 201
        shards.write_files(tmp_path, rank, files)
    stored, part, number = shards.StoredShards(tmp_path), torch.zeros(33, 4, 2), torch.zeros(())
    stored.check_whole({"cube": whole.shape, "scalar": ()})
    stored.read_into({"cube": [Shard((7, 1, 3), part)], "scalar": [Shard((), number)]})
    assert torch.equal(part, whole[7:, 1:5, 3:]) and number == 3
    next(tmp_path.iterdir()).unlink()
    with pytest.raises(CheckpointError, match="a file is missing"):
        shards.StoredShards(tmp_path).check_whole({"cube": whole.shape})


def test_nothing_is_pickled(tmp_path, trained):
    """Python reports each use of a global by an unpickler, and torch's own metadata is full of them."""
    found, watching = [], [True]
    sys.addaudithook(lambda event, given: watching and event == "pickle.find_class" and found.append(given))
    tensors.save_training_state(tmp_path, trained)
    tensors.load_training_state(tmp_path, trained, "base")
    watching.clear()
    assert not found and sorted(path.suffix for path in tmp_path.iterdir()) == [".json", ".safetensors"]


def test_the_newest_are_kept_by_number_and_leftovers_go(tmp_path):
    (tmp_path / ".global_step_50.partial").mkdir()
    (tmp_path / "global_step_9_best").mkdir()
    checkpoints = Checkpoints(tmp_path, keep=2)
    for step in (8, 9, 10):
        checkpoints.save(state(step), lambda folder: None)
    assert [path.name for path in checkpoints.all()] == ["global_step_9", "global_step_10"]
    assert len(os.listdir(tmp_path)) == 3


@pytest.mark.parametrize(("text", "message"), [(json.dumps({"format_version": 3}), "upgrade"), ('{"ste', "damaged")])
def test_a_state_that_cannot_be_read_is_refused(tmp_path, text, message):
    (tmp_path / "state.json").write_text(text)
    with pytest.raises(CheckpointError, match=message):
        read_state(tmp_path)
