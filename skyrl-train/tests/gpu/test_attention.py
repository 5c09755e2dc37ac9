"""Each attention kernel against the definition, on each path alone."""

import device_cases as cases
import pytest
import torch

from skyrl_train.models.tree_attention import TreeLayout, choose_kernel
from skyrl_train.packing import TokenSequence, pack

CUDA = torch.device("cuda")


def kernel_of(device, which):
    return {"cpu": "runs", "cuda": "flex"}[device.type] if which == "best" else which


def by_definition(query, key, value, positions):
    """Depth-first, a node's ancestors are the latest nodes at each smaller position."""
    sees, path = torch.zeros(len(positions), len(positions), dtype=torch.bool), []
    for node, position in enumerate(positions):
        path = [*path[:position], node]
        sees[node, path] = True
    logits = 0.2 * query @ key.repeat_interleave(2, 1).mT
    return logits.masked_fill(~sees.to(query.device), -torch.inf).softmax(-1) @ value.repeat_interleave(2, 1)


@pytest.mark.parametrize("which", ["best", "plain"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.02)])
def test_outputs_and_gradients(device, which, dtype, tolerance):
    torch.manual_seed(0)
    for paths in (cases.paths(), cases.paths()[2:], [TokenSequence([5, 6], [1])]):
        [tree] = pack(paths, 10_000)
        inputs = [torch.randn(1, heads, len(tree), 32, device=device, dtype=dtype) for heads in (4, 2, 2)]
        ours, theirs = (
            [each.to(kind, copy=True).requires_grad_() for each in inputs] for kind in (dtype, torch.float64)
        )
        found = TreeLayout(tree.runs, device, kernel_of(device, which)).attend(*ours, 0.2)
        expected, slopes = by_definition(*theirs, tree.positions), torch.randn_like(found)
        found.backward(slopes)
        expected.backward(slopes.double())
        for part, wanted in [(found, expected), *((a.grad, b.grad) for a, b in zip(ours, theirs, strict=True))]:
            assert (part - wanted).norm() <= tolerance * max(wanted.norm(), 1)


@pytest.mark.gpu
def test_a_gpu_takes_flex_attention_and_falls_back_for_heads_too_small_for_it():
    assert [choose_kernel(CUDA, torch.bfloat16, size) for size in (128, 8)] == ["flex", "plain"]


@pytest.mark.gpu
@pytest.mark.real_gpu
@pytest.mark.parametrize("kernel", ["flex", "plain"])
def test_memory_is_far_below_a_dense_masks(kernel):
    [tree] = pack([TokenSequence([5] * 1000 + [reply] * 16_000, [16_999]) for reply in range(6, 10)], 100_000)
    inputs = [torch.randn(1, 2, len(tree), 64, device=CUDA, dtype=torch.bfloat16, requires_grad=True) for _ in range(3)]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    TreeLayout(tree.runs, CUDA, kernel).attend(*inputs, 0.125).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < len(tree) ** 2 / 4
