import errno
import itertools
import json
import os
import pathlib
import resource
import signal

import pytest
import torch

from skyrl_train.checkpoints import tensors
from skyrl_train.checkpoints.store import Checkpoints, RunState, read_state
from skyrl_train.config.trainer import OptimizerConfig
from skyrl_train.error import CheckpointError
from skyrl_train.learners.sharding import Sharding
from skyrl_train.learners.torch_learner import TorchState


def state(step):
    return RunState(command="rl", settings={}, fingerprint="rows", step=step)


@pytest.fixture
def trained():
    state = TorchState(model := torch.nn.Linear(64, 64), OptimizerConfig(), Sharding(torch.device("cpu")))
    model(torch.ones(64)).sum().backward()
    state.step(1e-3)
    return state


def assert_only_step_one_is_there(checkpoints, trained):
    assert os.listdir(checkpoints.folder) == ["global_step_1"]
    loaded = TorchState(model := torch.nn.Linear(64, 64), OptimizerConfig(), Sharding(torch.device("cpu")))
    tensors.load_training_state(checkpoints.all()[0], loaded, "base")
    assert torch.equal(model.weight, trained.read("weight", "weight")) and loaded.steps == 1
    assert read_state(checkpoints.all()[0]).step == 1


def test_no_space_at_any_write_leaves_the_old_checkpoint(tmp_path, trained, monkeypatch):
    checkpoints = Checkpoints(tmp_path, keep=1)
    checkpoints.save(state(1), lambda folder: tensors.save_training_state(folder, trained))
    writes = [
        (pathlib.Path, "open"),
        (pathlib.Path, "mkdir"),
        (os, "fsync"),
        (os, "rename"),
    ]
    for allowed in range(10):  # two folders, three files, four syncs and the rename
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
            checkpoints.save(state(2), lambda folder: tensors.save_training_state(folder, trained))
        assert_only_step_one_is_there(checkpoints, trained)


def test_a_write_that_the_system_really_refuses(tmp_path, trained):
    checkpoints = Checkpoints(tmp_path, keep=1)
    checkpoints.save(state(1), lambda folder: tensors.save_training_state(folder, trained))
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))  # the weights fit, the moments do not
    try:
        with pytest.raises(CheckpointError, match="File too large"):
            checkpoints.save(state(2), lambda folder: tensors.save_training_state(folder, trained))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert_only_step_one_is_there(checkpoints, trained)


def test_the_newest_are_kept_by_number_and_leftovers_go(tmp_path):
    (tmp_path / ".global_step_50.partial").mkdir()
    (tmp_path / "global_step_9_best").mkdir()
    checkpoints = Checkpoints(tmp_path, keep=2)
    for step in (8, 9, 10):
        checkpoints.save(state(step), lambda folder: None)
    assert [path.name for path in checkpoints.all()] == ["global_step_9", "global_step_10"]
    assert len(os.listdir(tmp_path)) == 3


@pytest.mark.parametrize(("text", "message"), [(json.dumps({"format_version": 2}), "upgrade"), ('{"ste', "damaged")])
def test_a_state_that_cannot_be_read_is_refused(tmp_path, text, message):
    (tmp_path / "state.json").write_text(text)
    with pytest.raises(CheckpointError, match=message):
        read_state(tmp_path)
