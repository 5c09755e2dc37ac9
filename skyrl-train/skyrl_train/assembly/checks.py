"""The checks of a training run that need the model's config and tokenizer, and none of its weights."""

from typing import Any

from skyrl_train.algorithms.estimators import ESTIMATORS
from skyrl_train.algorithms.policy_loss import POLICY_LOSSES
from skyrl_train.assembly.parts import Parts
from skyrl_train.assembly.placed_parts import check_placement
from skyrl_train.assembly.plan import Plan
from skyrl_train.assembly.roles import roles_of
from skyrl_train.assembly.tinker_parts import check_offered
from skyrl_train.config import SkyRLConfig
from skyrl_train.error import ConfigError
from skyrl_train.methods.correction import correction_of


def check_against_model(plan: Plan[Any], *, planning: bool = False) -> Parts:
    """All that can be checked without loading weights or asking a server."""
    check_fit(plan, parts := open_parts(plan, planning=planning))
    return parts


def open_parts(plan: Plan[Any], *, planning: bool = False) -> Parts:
    if plan.command == "rl":
        _check_algorithm(plan.config)
    parts = Parts(plan.config, planning=planning)
    if plan.config.trainer.strategy == "tinker":
        check_offered(plan.config, plan.command)
        parts.limit_context(None)
    else:
        check_placement(parts, plan.command)
    return parts


def check_fit(plan: Plan[Any], parts: Parts) -> None:
    room = parts.prompt_room if plan.command == "rl" else parts.model.config.max_position_embeddings
    for rows in (plan.training, plan.validation):
        rows.fit(parts.chat, plan.config.trainer.max_prompt_length, room)
    for role in roles_of(plan.config, plan.command):
        parts.source(role)  # which refuses a model that cannot read the policy's tokens


def _check_algorithm(config: SkyRLConfig) -> None:
    algorithm, sampling = config.trainer.algorithm, config.generator.sampling_params
    group_size, estimator = config.generator.n_samples_per_prompt, ESTIMATORS[algorithm.advantage_estimator]
    if POLICY_LOSSES[algorithm.policy_loss_type].scope == "pair":
        raise ConfigError(f"the loss '{algorithm.policy_loss_type}' needs pairs; run `skyrl-train dpo`")
    correction_of(config.trainer)
    needs = {estimator.name: estimator.min_group_size, "dynamic sampling": 2 if algorithm.dynamic_sampling.type else 1}
    for name, needed in needs.items():
        if group_size < needed:
            raise ConfigError(
                f"{name} compares the episodes of a prompt, so generator.n_samples_per_prompt "
                f"must be at least {needed}, not {group_size}"
            )
    if sampling.temperature == 0 or sampling.top_k == 1:
        raise ConfigError(
            "generator.sampling_params is greedy (temperature 0 or top_k 1), so the policy never explores"
        )
    if (algorithm.overlong_buffer.len or 0) > sampling.max_generate_length:
        raise ConfigError("trainer.algorithm.overlong_buffer.len is over generator.sampling_params.max_generate_length")
