import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from skyrl_train.error import CheckpointError
from skyrl_train.weight_sync import delta
from skyrl_train.weight_sync.files import read_tensors, write_bucket


@given(
    st.sampled_from([torch.bfloat16, torch.float32]),
    st.integers(1, 70),
    st.sampled_from([0, 0.1, 1]),
    st.integers(0, 99),
)
def test_a_delta_is_exact_for_any_bits(dtype, size, share, seed):
    """Random bits hold NaNs, infinities, subnormal numbers and changes of sign."""
    generator = torch.Generator().manual_seed(seed)
    old, other = torch.randint(256, (2, size, dtype.itemsize), dtype=torch.uint8, generator=generator)
    new = torch.where(torch.rand(size, 1, generator=generator) < share, other, old)
    restored = delta.apply(old.view(dtype), delta.encode(old.view(dtype), new.view(dtype)), "w")
    assert torch.equal(restored.view(torch.uint8), new)


def test_a_damaged_delta_is_refused():
    old = torch.arange(100.0)
    change = delta.encode(old, old + 1)
    for damaged in (change[:-3], change[:2], change.flip(0), delta.encode(old[:50], old[50:])):
        with pytest.raises(CheckpointError, match="the delta of w"):
            delta.apply(old, damaged, "w")


def test_files_of_a_later_format_are_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr("skyrl_train.weight_sync.files.FORMAT", "2")
        write_bucket(tmp_path, "delta", 0, {"w": torch.zeros(1)})
    with pytest.raises(CheckpointError, match="has format 2"):
        list(read_tensors(tmp_path, "delta"))
