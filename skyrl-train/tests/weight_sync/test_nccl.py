"""Our calls into NCCL, against a stand-in that is compiled with its real header."""

import base64
import ctypes
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from skyrl_train.weight_sync import nccl

pytestmark = pytest.mark.integrations

PACKAGES = Path(torch.__file__).parents[1]


@pytest.fixture
def stream(monkeypatch):
    stream = SimpleNamespace(cuda_stream=0xABCDEF0123, query=lambda: True)
    monkeypatch.setattr(nccl.NcclGroup, "device", torch.device("cpu"))
    for name, answer in {"current_stream": stream, "current_device": 0, "set_device": None}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *unused, answer=answer: answer)
    return stream


@pytest.fixture
def notes(tmp_path, monkeypatch, stream):
    headers = [
        f"-I{PACKAGES / folder}"
        for folder in ("nvidia/nccl/include", "triton/backends/nvidia/include", "nvidia/cu13/include")
    ]
    source, library = Path(__file__).with_name("nccl_stand_in.c"), tmp_path / "nccl.so"
    subprocess.run(["cc", "-shared", "-fPIC", *headers, "-o", library, source], check=True)
    monkeypatch.setattr(nccl, "LIBRARY", str(library))
    return lambda: (ctypes.c_char * 4096).in_dll(ctypes.CDLL(library), "notes").value.decode().splitlines()


def test_it_joins_greets_and_sends_as_vllm_expects(notes):
    group = nccl.NcclGroup(2, timeout=60)
    assert base64.b64decode(group.card["id"]) == bytes(range(128))
    group.connect()
    group.wait(group.start([torch.ones(3, 5, dtype=torch.bfloat16)]))
    group.close()
    group.close()
    sent = "send 30 bytes that end in 63 on 0xabcdef0123"
    assert notes() == ["join 0 of 2 by 127", "sum 1 on 0xabcdef0123", sent, "abort 1"]


def test_a_failure_or_an_absent_engine_is_an_error_and_no_hang(notes, stream):
    with pytest.raises(RuntimeError, match="ncclCommInitRank: system error"):
        nccl.NcclGroup(3, timeout=60).connect()
    with pytest.raises(RuntimeError, match="did not join NCCL within 0.1 s"):
        nccl.NcclGroup(4, timeout=0.1).connect()
    stream.query = lambda: False
    with pytest.raises(RuntimeError, match="did not take the weights"):
        nccl.NcclGroup(2, timeout=1).connect()
    assert "abort 1" in notes()


def test_torchs_own_nccl_has_the_functions():
    library = ctypes.CDLL(nccl.LIBRARY)
    assert [name for name in (*nccl._ARGUMENTS, "ncclGetErrorString") if not hasattr(library, name)] == []
