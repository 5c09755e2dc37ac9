"""The built-in losses."""

import torch
import torch.nn.functional as F
from torch import Tensor

from skyrl_train.algorithms.policy_loss import LossInputs, LossTerms, register_policy_loss
from skyrl_train.config import AlgorithmConfig


def _ratio(logprobs: Tensor, others: Tensor) -> Tensor:
    # An infinite ratio would make the gradient NaN even where a clip takes it away.
    return (logprobs - others).clamp(max=20).exp()


def _clip(ratio: Tensor, advantages: Tensor, config: AlgorithmConfig) -> LossTerms:
    plain = ratio * advantages
    bounded = ratio.clamp(1 - config.eps_clip_low, 1 + config.eps_clip_high) * advantages
    clipped = bounded < plain
    return LossTerms(-torch.where(clipped, bounded, plain), clipped)


def _capped_weight(inputs: LossInputs, others: Tensor, cap: float) -> LossTerms:
    weight = _ratio(inputs.logprobs.detach(), others)
    return LossTerms(-weight.clamp(max=cap) * inputs.advantages * inputs.logprobs, weight > cap)


def _sequence_sums(values: Tensor, lengths: Tensor) -> Tensor:
    return torch.stack([part.sum() for part in values.double().split(lengths.tolist())])


def _figures(inputs: LossInputs) -> Tensor:
    assert inputs.figures is not None
    return inputs.figures


@register_policy_loss("regular", zero_without_advantage=True)
def clipped_surrogate(inputs: LossInputs, config: AlgorithmConfig) -> LossTerms:
    """PPO's clipped loss. Schulman et al. 2017, "Proximal Policy Optimization Algorithms"."""
    return _clip(_ratio(inputs.logprobs, inputs.old_logprobs), inputs.advantages, config)


@register_policy_loss("dual_clip", zero_without_advantage=True)
def dual_clip(inputs: LossInputs, config: AlgorithmConfig) -> LossTerms:
    """PPO's clipped loss, with a ceiling where the advantage is negative.

    Ye et al. 2020, "Mastering Complex Control in MOBA Games with Deep Reinforcement Learning".
    """
    terms, ceiling = clipped_surrogate(inputs, config), -config.clip_ratio_c * inputs.advantages
    capped = (inputs.advantages < 0) & (terms.loss > ceiling)
    assert terms.clipped is not None
    return LossTerms(torch.where(capped, ceiling, terms.loss), terms.clipped | capped)


def _mean_log_ratios(batch: LossInputs, lengths: Tensor, config: AlgorithmConfig) -> Tensor:
    return (_sequence_sums(batch.logprobs - batch.old_logprobs, lengths) / lengths).repeat_interleave(lengths)


@register_policy_loss("gspo", zero_without_advantage=True, figures=_mean_log_ratios, scope="sequence")
def gspo(inputs: LossInputs, config: AlgorithmConfig) -> LossTerms:
    """Clips the sequence's ratio, with each token's own gradient.

    Zheng et al. 2025, "Group Sequence Policy Optimization".
    """
    ratio = _ratio(inputs.logprobs - inputs.logprobs.detach(), -_figures(inputs))
    return _clip(ratio, inputs.advantages, config)


@register_policy_loss("cispo", zero_without_advantage=True)
def cispo(inputs: LossInputs, config: AlgorithmConfig) -> LossTerms:
    """Weighs each logprob by its capped ratio. A capped token keeps its gradient. MiniMax 2025, "MiniMax-M1"."""
    return _capped_weight(inputs, inputs.old_logprobs, config.cispo_cap)


@register_policy_loss("aipo", zero_without_advantage=True, holds_sampler_ratio=True)
def aipo(inputs: LossInputs, config: AlgorithmConfig) -> LossTerms:
    """As `cispo`, with the ratio to the sampler. Wu et al. 2025, "LlamaRL"."""
    return _capped_weight(inputs, inputs.sampler_logprobs, config.aipo_cap)


@register_policy_loss("importance_sampling", zero_without_advantage=True, holds_sampler_ratio=True)
def importance_sampling(inputs: LossInputs, config: AlgorithmConfig) -> LossTerms:
    return LossTerms(-_ratio(inputs.logprobs, inputs.sampler_logprobs) * inputs.advantages)


@register_policy_loss("dppo", zero_without_advantage=True, holds_sampler_ratio=True)
def dppo(inputs: LossInputs, config: AlgorithmConfig) -> LossTerms:
    """Leaves out a token whose probability has moved too far from the sampler's, the way that its advantage pushes.

    Qi et al. 2026, "Rethinking the Trust Region in LLM Reinforcement Learning".
    """
    settings, rising = config.dppo, inputs.advantages > 0
    ours, theirs = inputs.logprobs.detach().double().exp(), inputs.sampler_logprobs.double().exp().clamp(max=1)
    if settings.dppo_type == "binary_tv":
        divergence, usual = (ours - theirs).abs(), 0.2
    else:
        divergence = torch.xlogy(theirs, theirs / ours) + torch.xlogy(1 - theirs, (1 - theirs) / (1 - ours))
        usual = 0.05
    too_far = divergence > torch.where(rising, settings.delta_high or usual, settings.delta_low or usual)
    masked = too_far & (inputs.advantages * (ours - theirs) > 0)
    return LossTerms(importance_sampling(inputs, config).loss * ~masked, masked)


@register_policy_loss("cross_entropy", zero_without_advantage=True)
def cross_entropy(inputs: LossInputs, config: AlgorithmConfig) -> LossTerms:
    """The weighted negative log-likelihood. A token's weight is its advantage, which `sft` sets to 1."""
    return LossTerms(-inputs.advantages * inputs.logprobs)


@register_policy_loss("sapo", zero_without_advantage=True)
def sapo(inputs: LossInputs, config: AlgorithmConfig) -> LossTerms:
    """A smooth gate in the clip's place. Gao et al. 2025, "Soft Adaptive Policy Optimization"."""
    tau = torch.where(inputs.advantages > 0, config.sapo.tau_pos, config.sapo.tau_neg)
    gate = torch.sigmoid(tau * (_ratio(inputs.logprobs, inputs.old_logprobs) - 1)) * 4 / tau
    return LossTerms(-gate * inputs.advantages)


def _covariances(batch: LossInputs) -> Tensor:
    return (batch.logprobs - batch.logprobs.mean()) * (batch.advantages - batch.advantages.mean())


def _some_within_bounds(batch: LossInputs, lengths: Tensor, config: AlgorithmConfig) -> Tensor:
    covariances, settings = _covariances(batch), config.clip_cov
    # The draw depends on the mini-batch alone, so every micro-batch sees the same one, and a resumed run too.
    order = torch.randperm(len(covariances), generator=torch.Generator().manual_seed(len(covariances)))
    within = order[(covariances[order] >= settings.clip_cov_lb) & (covariances[order] <= settings.clip_cov_ub)]
    return torch.zeros_like(covariances).index_fill_(0, within[: max(1, int(settings.clip_ratio * len(order)))], 1)


@register_policy_loss("clip_cov", figures=_some_within_bounds)
def clip_cov(inputs: LossInputs, config: AlgorithmConfig) -> LossTerms:
    """PPO's clipped loss, less a few tokens whose logprob and advantage covary strongly.

    Cui et al. 2025, "The Entropy Mechanism of Reinforcement Learning for Reasoning Language Models".
    """
    terms, left_out = clipped_surrogate(inputs, config), _figures(inputs).bool()
    assert terms.clipped is not None
    return LossTerms(terms.loss * ~left_out, terms.clipped | left_out)


def _highest_covariances(batch: LossInputs, lengths: Tensor, config: AlgorithmConfig) -> Tensor:
    covariances = _covariances(batch)
    highest = covariances.topk(max(1, int(config.kl_cov.kl_cov_frac * len(covariances)))).indices
    return torch.zeros_like(covariances).index_fill_(0, highest, 1)


@register_policy_loss("kl_cov", figures=_highest_covariances)
def kl_cov(inputs: LossInputs, config: AlgorithmConfig) -> LossTerms:
    """Adds a KL penalty on the tokens whose logprob and advantage covary most. From the same paper as `clip_cov`."""
    penalty = _figures(inputs) * config.kl_cov.ppo_kl_coef * (inputs.logprobs - inputs.old_logprobs).abs()
    return LossTerms(penalty - _ratio(inputs.logprobs, inputs.old_logprobs) * inputs.advantages)


def preference_margins(logprobs: Tensor, ref_logprobs: Tensor, lengths: Tensor, beta: float) -> Tensor:
    """For each pair of sequences, the chosen one first: by how much the policy prefers it more than the reference."""
    chosen, rejected = _sequence_sums(logprobs - ref_logprobs, lengths).view(-1, 2).T
    return beta * (chosen - rejected)


def _pair_losses_and_slopes(batch: LossInputs, lengths: Tensor, config: AlgorithmConfig) -> Tensor:
    assert batch.ref_logprobs is not None
    margins = preference_margins(batch.logprobs, batch.ref_logprobs, lengths, config.dpo_beta)
    slopes = config.dpo_beta * torch.sigmoid(-margins)[:, None] * torch.tensor([-1, 1])
    shares = -F.logsigmoid(margins).repeat_interleave(2) / (2 * lengths)
    return torch.stack([shares, slopes.flatten()], dim=1).repeat_interleave(lengths, dim=0)


@register_policy_loss("dpo", figures=_pair_losses_and_slopes, scope="pair")
def dpo(inputs: LossInputs, config: AlgorithmConfig) -> LossTerms:
    """The preference loss of a chosen and a rejected reply.

    Rafailov et al. 2023, "Direct Preference Optimization". Over a pair's tokens, it sums to the pair's loss.
    """
    shares, slopes = _figures(inputs).T
    return LossTerms(shares + slopes * (inputs.logprobs - inputs.logprobs.detach()))


def clipped_value_loss(values: Tensor, old_values: Tensor, targets: Tensor, clip: float) -> Tensor:
    """The critic's squared error, clipped: a value gains nothing from moving further than `clip` in one batch."""
    near = old_values + (values - old_values).clamp(-clip, clip)
    return torch.maximum((values - targets).square(), (near - targets).square()) / 2
