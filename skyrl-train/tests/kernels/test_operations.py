"""Each compiled kernel against torch in float64, at sizes around its tiles, and on several threads."""

import itertools
import platform
import sys

import pytest
import torch
import torch.nn.functional as F
import trees
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from skyrl_train.kernels import build, operations, proof
from skyrl_train.packing import TokenSequence, pack


def forget_library():
    for cached in (operations.library, operations.panel_width, proof.kernels_work):
        cached.cache_clear()


@pytest.fixture(scope="module")
def other_width(tmp_path_factory):
    """The kernels for this processor, with the vectors of the other kind. The compiler splits or pads them."""
    options = build.variants()[operations.variant()]
    lanes = 8 if "-DLANES=16" in options else 16
    options = [f"-DLANES={lanes}" if each.startswith("-DLANES") else each for each in options]
    build.compile_library(path := tmp_path_factory.mktemp("kernels") / "other.so", [*options, "-Wno-psabi"])
    return path, lanes


@pytest.fixture(params=[1, 3, "AVX2", pytest.param("other width", marks=pytest.mark.integrations)])
def kernels(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "other width":
            path, lanes = request.getfixturevalue("other_width")
            patch.setattr(operations, "library_path", lambda variant: path)
            forget_library()
            assert operations.panel_width() == 2 * lanes
        elif request.param == "AVX2":  # a processor that has more can run the build for less too
            if "AVX2" in build.variants():
                patch.setattr(operations, "variant", lambda: "AVX2")
            forget_library()
        else:
            torch.set_num_threads(request.param)
        assert proof.kernels_work()
        torch.manual_seed(0)
        yield
    torch.set_num_threads(1)
    if isinstance(request.param, str):
        forget_library()


def assert_close(found, expected, atol=1e-5):
    for ours, exact in zip(found, expected, strict=True):
        torch.testing.assert_close(ours.double(), exact.detach(), rtol=1e-5, atol=atol)


def exactly(function, grad, *inputs):
    leaves = [each.double().requires_grad_() for each in inputs]
    return (result := function(*leaves)), *torch.autograd.grad(result, leaves, grad.double())


def test_products_of_any_number_of_rows(kernels):
    for rows, (n, k) in itertools.product([*range(15), 31, 65, 130], [(4, 32), (100, 96), (64, 2080)]):
        x, weight = torch.randn(rows, k), torch.randn(n, k) / k**0.5
        found = operations.product(x, operations.pack(weight))[:, :n], operations.thin_product(x, weight)
        assert_close(found, [x.double() @ weight.double().T] * 2)


def test_products_in_bfloat16_are_summed_in_float32(kernels):
    for rows, (n, k) in itertools.product([*range(8), 31, 130], [(4, 2), (100, 98), (64, 2080)]):
        x, weight = torch.randn(rows, k).bfloat16(), (torch.randn(n, k) / k**0.5).bfloat16()
        assert torch.equal(operations.unpack(panels := operations.pack(weight))[:n], weight)
        assert_close([operations.product(x, panels)[:, :n]], [x.double() @ weight.double().T])


def test_the_gate_in_bfloat16_rounds_once_as_torch_rounds(kernels):
    grad, gate, up = torch.randn(3, 400, 96).bfloat16()
    gate[0, :3] = torch.tensor([torch.nan, torch.inf, 3e38])
    found, wide = (
        (operations.swiglu(*each[1:]), *operations.swiglu_backward_(*each), each[0])
        for each in ([grad.clone(), gate, up], [grad.float(), gate.float(), up.float()])
    )
    torch.testing.assert_close(found, [each.bfloat16() for each in wide], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("shape", [(0, 32), (1, 32), (2, 7, 96), (400, 64)])
def test_the_norm_and_the_gate_with_their_gradients(kernels, shape):
    (x, up, grad), weight = torch.randn(3, *shape), torch.randn(shape[-1])
    found = operations.rms_norm(x, weight, 1e-3), *operations.rms_norm_backward(grad, x, weight, 1e-3)
    assert_close(found, exactly(lambda x, weight: F.rms_norm(x, shape[-1:], weight, 1e-3), grad, x, weight))

    gate = x * torch.logspace(-3, 3, shape[-1])  # far past where the exponential overflows
    expected = exactly(lambda gate, up: F.silu(gate) * up, grad, gate, up)
    halves = torch.cat([gate, up], -1).chunk(2, -1)
    assert_close((operations.swiglu(*halves), *operations.swiglu_backward_(grad, gate, up)), expected)
    assert_close([grad], expected[:1])


@pytest.mark.parametrize("spread", [1e-3, 3, 200])
def test_a_softmax_over_a_large_vocabulary(kernels, spread):
    logits = spread * torch.randn(5, 151936) + 30
    exact = logits.double().log_softmax(-1)
    top, rest, entropy = operations.softmax_(probs := logits.clone())
    assert_close([probs], [exact.exp()], atol=1e-30)
    assert_close((logits - top[:, None] - rest[:, None], entropy), (exact, -(exact.exp() * exact).sum(-1)), atol=1e-6)


def test_a_diverged_number_is_not_hidden(kernels):
    for bad in (torch.nan, torch.inf):
        (x := torch.ones(1, 64))[0, 40] = bad
        keys, runs = x[None].clone(), torch.tensor([[0, 1, 1]])
        cache, slots = torch.stack([keys, torch.ones_like(keys)], 1), torch.tensor([0])
        for result in (
            operations.swiglu(x, torch.ones_like(x)),
            operations.tree_attention(torch.ones_like(keys), keys, torch.ones_like(keys), runs, 1.0)[0],
            operations.decode_attention(torch.ones_like(keys), cache, slots, torch.tensor([0, 1]))[0],
            operations.softmax_(x)[1],
        ):
            assert not result.isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_decoding_attention_over_scattered_slots(kernels, dtype):
    lengths = [1, 2, 5, 31, 32, 33, 64, 200, 3, 4, 7, 90]
    for (heads, kv_heads), dim, rows in itertools.product(
        [(2, 2), (4, 2), (9, 3), (4, 1), (7, 1)], [32, 96, 128], [2, 12]
    ):
        query, cache = 3 * torch.randn(rows, heads, dim), torch.randn(300, 2, kv_heads, dim).to(dtype)
        slots = [torch.randperm(300)[:length] for length in lengths[-rows:]]
        found = operations.decode_attention(
            query, cache, torch.cat(slots), torch.tensor([0, *lengths[-rows:]]).cumsum(0)
        )
        for row, own in enumerate(slots):
            key, value = cache[own].double().repeat_interleave(heads // kv_heads, 2).permute(1, 2, 0, 3)
            scores = query[row, :, None].double() @ key.mT / dim**0.5
            assert_close(
                [each[row] for each in found], ((scores.softmax(-1) @ value)[:, 0], scores.logsumexp(-1)[:, 0])
            )


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(trees.paths(), st.sampled_from([1, 7, 23]), st.sampled_from([(1, 1, 32), (6, 2, 64), (8, 1, 32), (9, 3, 96)]))
def test_tree_attention_equals_causal_attention_on_each_sequence(kernels, paths, stretch, sizes):
    heads, kv_heads, dim = sizes
    sequences = [[token for token in path.ids for _ in range(stretch)] for path in paths]
    [tree] = pack([TokenSequence([*ids, 0], [len(ids)]) for ids in sequences], 10**6)
    sees = torch.eye(len(tree), dtype=torch.bool)
    for node, depth in enumerate(tree.positions):
        if depth:  # depth-first, its parent is the latest node one level up
            sees[node] |= sees[(tree.positions[:node] == depth - 1).nonzero()[0][-1]]

    def attend(query, key, value):
        return F.scaled_dot_product_attention(
            query.transpose(0, 1), key, value, sees, scale=0.2, enable_gqa=True
        ).transpose(0, 1)

    (grad, query), (key, value) = torch.randn(2, len(tree), heads, dim), torch.randn(2, kv_heads, len(tree), dim)
    out, lse = operations.tree_attention(query, key, value, runs := torch.tensor(tree.runs), 0.2)
    gradients = operations.tree_attention_backward(grad, out, lse, query, key, value, runs, 0.2)
    assert_close((out, *gradients), exactly(attend, grad, query, key, value), atol=1e-4)


@pytest.mark.integrations
@pytest.mark.parametrize("system, machine", [("linux", "aarch64"), ("darwin", "arm64")])
def test_they_compile_for_arm(tmp_path, monkeypatch, system, machine):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", system)
        patch.setattr(platform, "machine", lambda: machine)
        [options] = build.variants().values()
    build.compile_library(tmp_path / "arm.so", options)
    assert (tmp_path / "arm.so").read_bytes()[:4] == {"linux": b"\x7fELF", "darwin": b"\xcf\xfa\xed\xfe"}[system]
