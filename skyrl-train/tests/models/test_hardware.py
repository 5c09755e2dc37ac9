"""A GPU that torch cannot use is named, with the cause. nvidia-smi and torch's answers are stand-ins."""

import pytest
import torch

from skyrl_train.error import ConfigError
from skyrl_train.models import hardware

TOO_OLD = "The NVIDIA driver on your system is too old (found version 12040). Please update your GPU driver"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def machine(script="echo NVIDIA A100, 550.54.15", cuda="13.0", error="No CUDA GPUs are available"):
        def init():
            raise RuntimeError(error)

        if script:
            (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}")
            (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "init", init)

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(hardware, "_ask_driver", hardware._ask_driver.__wrapped__)
    return machine


def assert_named(caplog, cause):
    assert hardware.choose_device("cpu").type == "cpu" and not caplog.text
    assert hardware.choose_device("auto").type == "cpu" and cause in caplog.text
    with pytest.raises(ConfigError, match=cause):
        hardware.choose_device("cuda")


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"error": TOO_OLD}, "A100's driver, 550.54.15, is too old for a torch that was built for CUDA 13.0"),
        ({"cuda": None}, "built without CUDA, and cannot use the NVIDIA A100"),
        ({"script": "echo Driver/library version mismatch; exit 18"}, "Driver/library version mismatch"),
        ({"error": "Error 802: system not yet initialized"}, "cannot use the NVIDIA A100: Error 802"),
    ],
)
def test_the_cause_is_named(machine, caplog, state, cause):
    machine(**state)
    assert_named(caplog, cause)


def test_a_gpu_older_than_torchs_kernels(machine, caplog, monkeypatch):
    answers = {"is_available": True, "get_arch_list": ["sm_75", "sm_120", "compute_120"], "get_device_name": "V100"}
    for name, answer in {**answers, "get_device_capability": (7, 0)}.items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    assert_named(caplog, "V100 has compute capability 7.0, and this torch needs 7.5")


def test_nothing_is_said_where_there_is_none_or_it_is_hidden(machine, caplog, monkeypatch):
    machine(script=None)
    assert hardware.choose_device("auto").type == "cpu"
    machine()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert hardware.choose_device("auto").type == "cpu" and not caplog.text
    with pytest.raises(ConfigError, match="CUDA_VISIBLE_DEVICES=''"):
        hardware.choose_device("cuda")
