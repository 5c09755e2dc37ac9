"""Each loss against its formula, differentiated by torch."""

import jax
import numpy as np
import pytest
import torch
from tx.training.losses import LOSSES
from tx.training.objectives import OBJECTIVES


@pytest.fixture(autouse=True)
def double_precision():
    with jax.enable_x64():
        yield


def clipped(r, a):
    return -torch.minimum(r * a, r.clamp(0.8, 1.2) * a)


HALVES = (slice(20), slice(20, 40))  # two sequences
FORMULAS = {
    "cross_entropy": lambda p, q, a, m: -a * p,
    "importance_sampling": lambda p, q, a, m: -(p - q).exp() * a,
    "ppo": lambda p, q, a, m: clipped((p - q).exp(), a),
    "cispo": lambda p, q, a, m: -(p - q).exp().clamp(0, 4).detach() * p * a,
    "gspo": lambda p, q, a, m: torch.cat([clipped((p - q)[at][m[at] > 0].mean().exp(), a[at]) for at in HALVES]),
    "dro": lambda p, q, a, m: -p * a + 0.05 * (p - q) ** 2 / 2,
}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", FORMULAS)
def test_terms_and_slopes(name, seed):
    random = np.random.default_rng(seed)
    p, q, a = -3 * random.random((3, 40, 1)) + [[[0]], [[0]], [[1.5]]]
    mask = (random.random((40, 1)) < 0.6).astype(float)
    columns = {"weights": a, "advantages": a, "logprobs": q, "sequence_ratio_mask": mask}
    columns["sequences"] = np.arange(40)[:, None] // 20
    terms, slopes = OBJECTIVES[name](p, columns, LOSSES[name].defaults)
    logprobs = torch.tensor(p, requires_grad=True)
    expected = FORMULAS[name](logprobs, *map(torch.tensor, (q, a, mask)))
    expected.sum().backward()
    np.testing.assert_allclose(terms, expected.detach())
    np.testing.assert_allclose(slopes, logprobs.grad, atol=1e-12)


def test_a_clipped_ratio_that_overflows_has_no_gradient():
    columns = {"logprobs": np.array([[-1e4]]), "advantages": np.ones((1, 1))}
    assert [each.item() for each in OBJECTIVES["ppo"](np.zeros((1, 1)), columns, LOSSES["ppo"].defaults)] == [-1.2, 0]


def expected_update(logits, sampler, head):
    """The gradient in the logits that a constant advantage gives, averaged over what the sampler draws."""
    logits = torch.tensor(logits, requires_grad=True)
    for token, share in enumerate(sampler):
        p = logits.log_softmax(0)[[token, *head]][None]
        columns = {
            "advantages": np.ones((1, 1)),
            "head": np.array([[0, *sampler[head]]]),
            "in_head": np.array([[0] + [1] * len(head)]),
        }
        (
            share
            * p
            * torch.tensor(OBJECTIVES["stable_reinforce"](p.detach().numpy(), columns, {})[1].tolist(), dtype=float)
        ).sum().backward()
    return logits.grad.numpy()


def test_score_centering_takes_the_drift_out_of_reinforce():
    policy = np.array([0.3, 0.3, 0.2, 0.15, 0.05])
    sampler = np.array([0.6, 0.2, 0.1, 0.075, 0.025])  # its tail is half the policy's
    assert np.abs(expected_update(np.log(policy), sampler, [0, 1])).max() < 1e-9
    assert np.abs(expected_update(np.log(policy), sampler, [0, 1, 2, 3, 4])).max() < 1e-9
    np.testing.assert_allclose(expected_update(np.log(policy), sampler, []), policy - sampler)


def test_on_policy_score_centering_is_reinforce():
    p = np.log([[0.2, 0.5, 0.2]])
    columns = {"advantages": np.array([[3.0]]), "head": np.array([[0, 0.5, 0.2]]), "in_head": np.array([[0, 1, 1]])}
    np.testing.assert_allclose(OBJECTIVES["stable_reinforce"](p, columns, {})[1], [[-3, 0, 0]], atol=1e-12)
