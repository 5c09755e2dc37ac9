"""Each loss's terms, and their derivatives by the logprobs, on cases worked out here."""

import dataclasses
import math

import pytest
import torch

from skyrl_train.algorithms import LossInputs
from skyrl_train.algorithms.corrections import correction_weights
from skyrl_train.algorithms.kl import adapt_coefficient, kl_estimate
from skyrl_train.algorithms.losses import clipped_value_loss
from skyrl_train.algorithms.policy_loss import POLICY_LOSSES, token_weights
from skyrl_train.algorithms.schedules import learning_rate
from skyrl_train.config import AlgorithmConfig
from skyrl_train.config.algorithm import CorrectionConfig, KlControlConfig
from skyrl_train.config.trainer import OptimizerConfig


def terms_and_slopes(name, ratios, advantages, *, logprobs=None, lengths=None, **settings):
    """The ratios are to the old policy and to the reference. Those to the sampler are twice as large."""
    config, loss = AlgorithmConfig(**settings), POLICY_LOSSES[name]
    logprobs = torch.tensor(logprobs or [-3.0] * len(ratios), dtype=torch.float64)
    old = logprobs - torch.tensor(ratios).log()
    inputs = LossInputs(logprobs, old, old - math.log(2), torch.tensor(advantages).double(), old)
    figures = loss.figures and loss.figures(inputs, torch.tensor(lengths or [len(ratios)]), config)
    leaf = logprobs.clone().requires_grad_()
    terms = loss.function(dataclasses.replace(inputs, logprobs=leaf, figures=figures), config).loss
    terms.sum().backward()
    return terms.tolist(), leaf.grad.tolist()


def approx(*lists):
    return tuple(pytest.approx(each, abs=1e-5) for each in lists)


RATIOS, ADVANTAGES = [1.1, 1.5, 0.5, 0.5, 1.5, 6.0], [2, 2, 2, -1, -1, -1]


@pytest.mark.parametrize(
    ("name", "settings", "terms", "slopes"),
    [
        ("regular", {}, [-2.2, -2.4, -1, 0.8, 1.5, 6], [-2.2, 0, -1, 0, 1.5, 6]),
        (
            "regular",
            {"eps_clip_low": 0.4, "eps_clip_high": 0.28},
            [-2.2, -2.56, -1, 0.6, 1.5, 6],
            [-2.2, 0, -1, 0, 1.5, 6],
        ),
        ("dual_clip", {}, [-2.2, -2.4, -1, 0.8, 1.5, 3], [-2.2, 0, -1, 0, 1.5, 0]),
        ("cispo", {}, [6.6, 9, 3, -1.5, -4.5, -15], [-2.2, -3, -1, 0.5, 1.5, 5]),
        ("aipo", {}, [13.2, 18, 6, -3, -9, -24], [-4.4, -6, -2, 1, 3, 8]),
        ("importance_sampling", {}, [-4.4, -6, -2, 1, 3, 12], [-4.4, -6, -2, 1, 3, 12]),
        ("cross_entropy", {}, [6, 6, 6, -3, -3, -3], [-2, -2, -2, 1, 1, 1]),
    ],
)
def test_losses_of_one_token(name, settings, terms, slopes):
    assert terms_and_slopes(name, RATIOS, ADVANTAGES, **settings) == approx(terms, slopes)


@pytest.mark.parametrize(
    ("settings", "masked"),
    [
        ({}, [1, 0, 1, 0, 0, 0]),
        ({"delta_high": 0.5}, [0, 0, 1, 0, 0, 0]),
        ({"delta_low": 0.5}, [1, 0, 0, 0, 0, 0]),
        ({"dppo_type": "binary_kl"}, [1, 0, 1, 0, 0, 1]),  # the last one's is 0.95 ln(0.95 / 0.8) + 0.05 ln(1 / 4)
    ],
)
def test_dppo_masks_a_token_by_the_move_of_its_probability_and_not_by_its_ratio(settings, masked):
    sampler, policy = torch.tensor([0.4, 0.4, 0.7, 0.7, 1e-4, 0.95]), torch.tensor([0.7, 0.7, 0.4, 0.4, 1e-2, 0.8])
    advantages, leaf = torch.tensor([2.0, -1, -1, 2, 2, -1]), policy.log().requires_grad_()
    inputs = LossInputs(leaf, leaf.detach(), sampler.log(), advantages, None)
    terms = POLICY_LOSSES["dppo"].function(inputs, AlgorithmConfig(dppo=settings))
    terms.loss.sum().backward()
    assert terms.clipped.tolist() == masked
    torch.testing.assert_close(leaf.grad, -policy / sampler * advantages * (1 - torch.tensor(masked)))


def test_sapo():
    # The gates are sigmoid(ln 3) = 3/4 with τ = 1, and sigmoid(0) = 1/2 with τ = 2. A gate's slope is 4 g (1 - g) r.
    ratio = 1 + math.log(3)
    found = terms_and_slopes("sapo", [ratio, 1.0], [2, -1], sapo={"tau_pos": 1, "tau_neg": 2})
    assert found == approx([-2 * 3, 1], [-2 * 0.75 * ratio, 1])


def test_gspo_clips_whole_sequences_by_their_geometric_mean():
    # The means are 1.1, within the clip though neither token is, and 2.
    found = terms_and_slopes("gspo", [2.42, 0.5, 4.0, 1.0], [1, 3, 1, 1], lengths=[2, 2])
    assert found == approx([-1.1, -3.3, -1.2, -1.2], [-1.1, -3.3, 0, 0])


COVARYING = {"advantages": [2, 1, -1, -2], "logprobs": [-1.0, -2.0, -5.0, -4.0]}  # covariances 4, 1, 2 and 2


def test_clip_cov_leaves_out_a_token_within_its_bounds():
    found = terms_and_slopes("clip_cov", [1.1] * 4, **COVARYING, clip_cov={"clip_cov_lb": 0.5, "clip_cov_ub": 1.5})
    assert found == approx([-2.2, 0, 1.1, 2.2], [-2.2, 0, 1.1, 2.2])
    _, slopes = terms_and_slopes("clip_cov", [1.1] * 4, **COVARYING, clip_cov={"clip_ratio": 0.5})
    assert slopes.count(0) == 2


def test_kl_cov_penalises_the_highest_covariance():
    found = terms_and_slopes("kl_cov", [2.0] * 4, **COVARYING, kl_cov={"ppo_kl_coef": 0.5})
    assert found == approx([-4 + 0.5 * math.log(2), -2, 2, 4], [-4 + 0.5, -2, 2, 4])


def test_dpo():
    # The margin is 0.5 * (ln 3 + ln 6 - ln 2) = ln 3, so the loss is -ln(3/4) and its slope by the margin -1/4.
    terms, slopes = terms_and_slopes("dpo", [3.0, 6.0, 2.0], [1, 1, 1], lengths=[2, 1], dpo_beta=0.5)
    assert ([sum(terms)], slopes) == approx([-math.log(0.75)], [-0.125, -0.125, 0.125])


def test_a_huge_ratio_has_a_finite_gradient():
    assert terms_and_slopes("regular", [math.inf], [1]) == approx([-1.2], [0])


def test_the_value_loss_is_clipped():
    values = torch.tensor([0.1, 0.5, -0.5], requires_grad=True)
    terms = clipped_value_loss(values, torch.zeros(3), torch.ones(3), 0.2)
    terms.sum().backward()
    assert (terms.tolist(), values.grad.tolist()) == approx([0.405, 0.32, 1.125], [-0.9, 0, -1.5])


@pytest.mark.parametrize(
    ("form", "value", "slope"),
    [
        ("k1", -math.log(2), -math.log(2)),
        ("k2", math.log(2) ** 2 / 2, -math.log(2)),
        ("k3", 1 - math.log(2), -1),
        ("abs", math.log(2), -1),
    ],
)
def test_kl_forms_where_the_reference_is_twice_as_likely(form, value, slope):
    logprob = torch.tensor([0.25]).log().requires_grad_()
    kl = kl_estimate(logprob, torch.tensor([0.5]).log(), form)
    kl.backward()
    assert (kl.tolist(), logprob.grad.tolist()) == approx([value], [slope])


def test_the_adaptive_coefficient_follows_the_error_within_a_fifth():
    config = KlControlConfig(type="adaptive", kl_target=0.1, horizon=100)
    assert [adapt_coefficient(2, kl, 50, config) for kl in (0, 0.11, 5)] == pytest.approx([1.8, 2.1, 2.2])
    assert adapt_coefficient(2, 5, 50, KlControlConfig()) == 2


@pytest.mark.parametrize(
    ("settings", "weights"),
    [  # the ratios are 4, 2 and 1/2: product 4, geometric mean 1.587
        ({"tis_ratio_type": "token"}, [2, 2, 0.5]),
        ({"tis_ratio_type": "sequence"}, [4, 4, 4]),
        ({"tis_ratio_type": "sequence", "sequence_tis_ratio_clip_high": 3}, [3, 3, 3]),
        ({"token_mask_is_threshold_low": 0.6, "token_mask_is_threshold_high": 3}, [0, 1, 0]),
        ({"sequence_mask_metric": "product"}, [0, 0, 0]),
        ({"sequence_mask_metric": "product", "product_mask_high": 4.1}, [1, 1, 1]),
        ({"sequence_mask_metric": "geometric", "geo_mask_high": 1.5}, [0, 0, 0]),
        ({"sequence_mask_metric": "geometric", "geo_mask_high": 1.6, "tis_ratio_type": "token"}, [2, 2, 0.5]),
    ],
)
def test_off_policy_corrections(settings, weights):
    old, sampled = torch.tensor([0.4, 0.2, 0.05]).log(), torch.tensor([0.1] * 3).log()
    assert correction_weights(old, sampled, CorrectionConfig(**settings)).tolist() == pytest.approx(weights)


@pytest.mark.parametrize(
    ("reduction", "weights"),
    [("token_mean", [1 / 4, 1 / 4]), ("sequence_mean", [1 / 2, 1 / 6]), ("seq_mean_token_sum_norm", [1 / 20, 1 / 20])],
)
def test_reductions(reduction, weights):
    assert token_weights(torch.tensor([1, 3]), reduction, 10).tolist() == pytest.approx(weights)


@pytest.mark.parametrize(
    ("scheduler", "rates"),
    [("constant", [5, 10, 10, 10, 10]), ("linear", [5, 10, 10, 7, 4]), ("cosine", [5, 10, 10, 7.75, 3.25])],
)
def test_schedules(scheduler, rates):
    config = OptimizerConfig(lr=10, scheduler=scheduler, num_warmup_steps=2, min_lr_ratio=0.1)
    assert [learning_rate(config, step, 5) for step in range(1, 6)] == pytest.approx(rates)
