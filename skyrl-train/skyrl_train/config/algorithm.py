"""The `trainer.algorithm` section. docs/algorithms.md has the formulas."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from skyrl_train.config.presets import PRESETS, PresetName
from skyrl_train.config.section import (
    DPO,
    RL,
    SFT,
    Count,
    NonNegative,
    Number,
    Positive,
    Section,
    Share,
    Text,
)


class SapoConfig(Section):
    tau_pos: Positive = 1.0
    """How fast `sapo`'s gate closes where the advantage is positive."""
    tau_neg: Positive = 1.05
    """And where it is negative."""


class ClipCovConfig(Section):
    clip_ratio: Annotated[Positive, Field(le=1)] = 2e-4
    """The share of a mini-batch's tokens that `clip_cov` leaves out; at least one."""
    clip_cov_lb: Number = 1.0
    """They are drawn from the tokens whose covariance is at least this."""
    clip_cov_ub: Number = 5.0
    """And at most this."""


class KlCovConfig(Section):
    kl_cov_frac: Annotated[Positive, Field(le=1)] = 2e-3
    """The share of a mini-batch's tokens, by highest covariance, that `kl_cov` penalises; at least one."""
    ppo_kl_coef: NonNegative = 1.0
    """The weight of that penalty."""


class DppoConfig(Section):
    dppo_type: Literal["binary_tv", "binary_kl"] = "binary_tv"
    """How `dppo` measures the move of a token's probability from the sampler's."""
    delta_low: Positive | None = None
    """The bound on that move where the advantage is negative. Unset: 0.2 for `binary_tv`, 0.05 for `binary_kl`."""
    delta_high: Positive | None = None
    """And where it is positive."""


class DistillationConfig(Section):
    kl_coef: Positive = 1.0
    """The weight of the KL from the [teacher](supervised.md#distillation)."""
    use_task_reward: bool = False
    """Learn from the rewards too. Otherwise they are only logged."""
    exact_kl: bool = False
    """Take the KL over the whole vocabulary, and not from the sampled token alone."""


class KlControlConfig(Section):
    type: Literal["fixed", "adaptive"] = "fixed"
    """`adaptive` moves the coefficient so that the KL nears its target."""
    kl_target: Positive = 0.1
    """The KL to aim at, a token."""
    horizon: Count = 10000
    """Episodes over which the coefficient can move by about a fifth."""


class DynamicSamplingConfig(Section):
    type: Literal["filter"] | None = None
    """`filter` drops the groups whose rewards are all equal, and samples new prompts in their place."""
    max_sample_batches: Count = 10
    """Rounds of sampling a step, at most. After them the step trains on what it has."""


class OverlongBufferConfig(Section):
    penalty_factor: NonNegative = 0.0
    """What a reply of the full length loses. 0: no length penalty."""
    len: Count | None = None
    """The penalty grows linearly over this many last tokens. Unset: a fifth of `max_generate_length`."""


class CorrectionConfig(Section):
    when_stale: bool = True
    """With `max_staleness` above 0, truncate by token unless you choose another correction here."""
    tis_ratio_type: Literal["token", "sequence"] | None = None
    """Weigh the loss by the truncated ratio of policy to sampler, of each token or of the whole sequence."""
    token_tis_ratio_clip_high: Positive = 2.0
    """Where a token's ratio is truncated."""
    sequence_tis_ratio_clip_high: Positive = 5.0
    """Where a sequence's is."""
    token_mask_is_threshold_low: NonNegative | None = None
    """A token whose ratio is under this carries no loss."""
    token_mask_is_threshold_high: Positive | None = None
    """Nor one whose ratio is over this."""
    sequence_mask_metric: Literal["product", "geometric"] | None = None
    """A sequence carries no loss if this figure of its tokens' ratios is outside its band."""
    product_mask_low: NonNegative = 0.5
    """The product's band begins here."""
    product_mask_high: Positive = 2.0
    """And ends here."""
    geo_mask_low: NonNegative = 0.99
    """The geometric mean's band begins here."""
    geo_mask_high: Positive = 1.01
    """And ends here."""

    @model_validator(mode="after")
    def _bands_hold_one(self) -> Self:
        for band in ("token_mask_is_threshold", "product_mask", "geo_mask"):
            if not (getattr(self, f"{band}_low") or 0) < 1 < (getattr(self, f"{band}_high") or 2):
                raise ValueError(f"{band}_low must be under 1 and {band}_high over 1, or fresh samples are masked")
        return self


class AlgorithmConfig(Section):
    preset: Annotated[PresetName, RL] = "grpo"
    """Sets the keys of a named algorithm. A key that you give beside it or after it wins."""

    advantage_estimator: Annotated[Text, RL] = "grpo"
    """`grpo`, `rloo`, `opo`, `reinforce`, `reinforce++`, `gae`, or one that a plug-in registers."""
    grpo_norm_by_std: Annotated[bool, RL] = True
    """Whether `grpo` divides by the group's standard deviation."""
    gamma: Annotated[Share, RL] = 1.0
    """The discount for each sampled token, in `reinforce`, `reinforce++` and `gae`."""
    lambd: Annotated[Share, RL] = 1.0
    """GAE's λ."""
    value_clip: Annotated[Positive, RL] = 0.2
    """How far from the batch's first estimate the critic's loss lets a value move."""
    advantage_batch_normalize: Annotated[bool, RL] = False
    """Standardise the advantages over all the batch's tokens."""

    policy_loss_type: Annotated[Text, RL] = "regular"
    """`regular`, `dual_clip`, `gspo`, `cispo`, `aipo`, `importance_sampling`, `cross_entropy`, `sapo`, `clip_cov`,
    `kl_cov`, `dppo`, or one that a plug-in registers."""
    eps_clip_low: Annotated[Share, RL] = 0.2
    """The ratio is clipped at 1 minus this. It can only bind with several updates a batch."""
    eps_clip_high: Annotated[NonNegative, RL] = 0.2
    """The ratio is clipped at 1 plus this."""
    clip_ratio_c: Annotated[Number, Field(gt=1), RL] = 3.0
    """Where `dual_clip` caps the ratio of a token with a negative advantage."""
    cispo_cap: Annotated[Number, Field(ge=1), RL] = 5.0
    """Where `cispo` caps its weight."""
    aipo_cap: Annotated[Number, Field(ge=1), RL] = 8.0
    """Where `aipo` caps its weight."""
    sapo: Annotated[SapoConfig, RL] = SapoConfig()
    clip_cov: Annotated[ClipCovConfig, RL] = ClipCovConfig()
    kl_cov: Annotated[KlCovConfig, RL] = KlCovConfig()
    dppo: Annotated[DppoConfig, RL] = DppoConfig()
    opd: Annotated[DistillationConfig, RL] = DistillationConfig()
    enable_sample_support_replay: Annotated[bool, RL] = False
    """Under top-k or top-p, [normalise each logprob](algorithms.md#replay) over the set that its token was drawn
    from."""
    dpo_beta: Annotated[Positive, DPO] = 0.1
    """For `dpo`: how strongly the policy is held to the reference."""
    loss_reduction: Annotated[Literal["token_mean", "sequence_mean", "seq_mean_token_sum_norm"], RL | SFT] = (
        "token_mean"
    )
    """What weighs the same: each token, each sequence's mean, or each sequence's sum."""
    max_seq_len: Annotated[Count | None, RL | SFT] = None
    """What `seq_mean_token_sum_norm` divides a sum by. Unset: `max_generate_length`."""

    use_kl_loss: Annotated[bool, RL] = False
    """Add the KL from the reference to the loss."""
    use_kl_in_reward: Annotated[bool, RL] = False
    """Or take it from each token's reward."""
    kl_loss_coef: Annotated[NonNegative, RL] = 0.001
    """The KL's weight in either place; with an adaptive controller, its first weight. At 0 the KL is only logged."""
    kl_estimator_type: Annotated[Literal["k1", "k2", "k3", "abs"], RL] = "k3"
    """How the KL is estimated from a sampled token."""
    kl_ctrl: Annotated[KlControlConfig, RL] = KlControlConfig()
    use_entropy_loss: Annotated[bool, RL] = False
    """Reward the entropy of the policy's whole distribution."""
    entropy_loss_coef: Annotated[Positive, RL] = 0.01
    """The entropy's weight."""

    dynamic_sampling: Annotated[DynamicSamplingConfig, RL] = DynamicSamplingConfig()
    overlong_buffer: Annotated[OverlongBufferConfig, RL] = OverlongBufferConfig()
    off_policy_correction: Annotated[CorrectionConfig, RL] = CorrectionConfig()
    params: Annotated[dict[str, Any], RL] = {}
    """Settings for your own estimator or loss."""

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.use_kl_loss and self.use_kl_in_reward:
            raise ValueError("use_kl_loss and use_kl_in_reward would count the KL twice; choose one")
        if self.clip_cov.clip_cov_lb > self.clip_cov.clip_cov_ub:
            raise ValueError("clip_cov.clip_cov_lb is over clip_cov.clip_cov_ub")
        return self

    @property
    def own_reduction(self) -> str:
        """The reduction, unless it is the preset's: a file that also serves `rl` must not change how `sft` weighs."""
        preset = PRESETS[self.preset].get("trainer.algorithm.loss_reduction")
        return "token_mean" if self.loss_reduction == preset else self.loss_reduction

    @property
    def uses_kl(self) -> bool:
        return self.use_kl_loss or self.use_kl_in_reward
