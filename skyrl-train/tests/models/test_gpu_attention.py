"""The parts of the GPU's attention that a CPU can run."""

import device_cases
import pytest
import torch
import torch.nn.functional as F
import trees
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import create_mask
from torch.utils._python_dispatch import TorchDispatchMode

from skyrl_train.models import flex_attention, tree_attention
from skyrl_train.models.tree_attention import TreeLayout
from skyrl_train.packing import TokenSequence, pack

CPU = torch.device("cpu")


def inputs(tree, **options):
    return [torch.randn(1, heads, len(tree), 16, **options) for heads in (4, 2, 2)]


def blocks_of(counts, indices):
    return [sorted(row[:count].tolist()) for count, row in zip(counts[0, 0], indices[0, 0], strict=True)]


@settings(max_examples=25)
@given(paths=trees.paths(), stretch=st.sampled_from([1, 32, 45, 64]))
def test_the_mask_is_ancestry_and_the_blocks_are_just_those_that_it_touches(paths, stretch):
    stretched = [[each for each in path.ids for _ in range(stretch)] for path in paths]
    [tree] = pack([TokenSequence([*ids, 0], [len(ids)]) for ids in stretched], 100_000)
    mask = flex_attention.block_mask(tree.runs, CPU)
    size = mask.seq_lengths[0]
    expected, path = torch.eye(size, dtype=torch.bool), torch.zeros(len(tree), dtype=torch.int64)
    for node, position in enumerate(tree.positions):
        path[position] = node
        expected[node, path[:position]] = True
    assert torch.equal(create_mask(mask.mask_mod, 1, 1, size, size, CPU)[0, 0], expected)

    blocks = expected.view(size // 128, 128, -1, 128).transpose(1, 2).flatten(2)
    whole, partly = blocks.all(2), blocks.any(2) & ~blocks.all(2)
    for counts, indices, wanted in [
        (mask.kv_num_blocks, mask.kv_indices, partly),
        (mask.full_kv_num_blocks, mask.full_kv_indices, whole),
        (mask.q_num_blocks, mask.q_indices, partly.T),
        (mask.full_q_num_blocks, mask.full_q_indices, whole.T),
    ]:
        assert blocks_of(counts, indices) == [row.nonzero()[:, 0].tolist() for row in wanted]


@pytest.mark.slow
def test_the_compiled_forward_pass_is_right_and_is_compiled_once_for_all_lengths():
    """On a CPU, FlexAttention has no backward pass, and compiles with a C++ compiler."""
    paths = device_cases.paths()
    for number, some in enumerate([paths, paths[2:], paths[3:], [TokenSequence([5, 6], [1])]]):
        [tree] = pack(some, 10_000)
        parts = inputs(tree)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            found = TreeLayout(tree.runs, CPU, "flex").attend(*parts, 0.2)
        torch.testing.assert_close(found, TreeLayout(tree.runs, CPU, "runs").attend(*parts, 0.2))


def test_where_flex_attention_fails_a_warning_says_so(caplog):
    assert not flex_attention.flex_works(CPU, torch.float32, 16)
    assert "repeats shared prefixes" in caplog.text


@given(paths=trees.paths())
def test_plain_packing_equals_attention_by_runs(paths):
    [tree] = pack(paths, 1000)
    tree = tree.padded(4)
    parts, slopes = inputs(tree, requires_grad=True), inputs(tree)[0]
    outs = [TreeLayout(tree.runs, CPU, kernel).attend(*parts, 0.2) for kernel in ("plain", "runs")]
    torch.testing.assert_close(*[(out, torch.autograd.grad(out, parts, slopes)) for out in outs])


def test_what_flash_attention_is_given(monkeypatch):
    """Through torch's own `varlen_attn`, down to the operator that only CUDA has."""

    def kernel(query, key, value, query_bounds, key_bounds, longest_query, longest_key, causal, scale, *rest):
        lengths = query_bounds.diff().tolist()
        assert key_bounds.equal(query_bounds) and query_bounds.dtype == torch.int32
        assert longest_query == longest_key == max(lengths)
        paths = zip(*(part.transpose(0, 1).split(lengths, 1) for part in (query, key, value)), strict=True)
        outs = [F.scaled_dot_product_attention(*each, is_causal=causal, scale=scale, enable_gqa=True) for each in paths]
        calls.append(lengths)
        return torch.cat(outs, 1).transpose(0, 1), None, None

    calls, [tree] = [], pack(device_cases.paths(), 10_000)
    monkeypatch.setattr(tree_attention, "has_flash", lambda query: True)
    monkeypatch.setattr(torch.ops.torch_attn, "_varlen_attn", kernel)
    parts = inputs(tree)
    found, expected = (TreeLayout(tree.runs, CPU, each).attend(*parts, 0.2) for each in ("plain", "runs"))
    torch.testing.assert_close(found, expected)
    assert sorted(*calls) == sorted(len(path.ids) - 1 for path in device_cases.paths())


@pytest.mark.parametrize("kernel", ["flex", "plain"])
def test_no_table_of_nodes_by_nodes_is_made(kernel):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    [tree] = pack([TokenSequence([5] * 1000 + [reply] * 4000, [4999]) for reply in range(6, 10)], 100_000)
    with Largest() as largest:
        TreeLayout(tree.runs, CPU, kernel)
    assert len(tree) <= largest.size < 2 * len(tree)
