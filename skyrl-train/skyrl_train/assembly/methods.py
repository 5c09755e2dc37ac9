"""Putting a method together from its parts."""

import functools
from pathlib import Path

from skyrl_train.assembly.maker import Maker
from skyrl_train.assembly.parts import Parts
from skyrl_train.assembly.plan import Plan
from skyrl_train.assembly.roles import has_critic, has_reference
from skyrl_train.controller.groups import GroupSource
from skyrl_train.controller.logprob_gap import GapAlarm
from skyrl_train.dataset.conversations import Conversations
from skyrl_train.dataset.prompts import Prompts
from skyrl_train.evaluation.evaluator import Evaluator
from skyrl_train.methods.policy_update import PolicyUpdate
from skyrl_train.methods.rl import Reinforcement
from skyrl_train.methods.supervised import Supervised


def reinforcement(plan: Plan[Prompts], parts: Parts, maker: Maker, folder: Path) -> Reinforcement:
    config, trainer, generator = plan.config, plan.config.trainer, plan.config.generator
    learner = maker.learner(trainer.policy.optimizer_config)
    reference = maker.reference(learner) if has_reference(config, plan.command) else None
    critic = maker.critic() if has_critic(config, plan.command) else None
    engine = maker.engine(learner)  # last, since one on the same GPU takes its share of the memory that it finds free
    source = functools.partial(
        GroupSource,
        maker.generator(plan.make_generator, engine),
        parts.chat,
        timeout=generator.batch_timeout,
    )
    held_out = source(plan.validation, generator.eval_sampling_params, generator.eval_n_samples_per_prompt)
    update = PolicyUpdate(
        config,
        learner,
        reference,
        critic,
        GapAlarm(trainer.logprob_gap, float32=parts.exact),
    )
    retries = min(trainer.max_staleness, 1) if trainer.episode_retries is None else trainer.episode_retries
    return Reinforcement(
        config,
        engine,
        maker.weight_sync(learner, engine),
        source(plan.training, generator.sampling_params, generator.n_samples_per_prompt, retries=retries),
        Evaluator(held_out, trainer.eval_batch_size, trainer.seed, folder),
        update,
        learner.cost,
    )


def supervised(plan: Plan[Conversations], parts: Parts, maker: Maker) -> Supervised:
    learner = maker.learner(plan.config.trainer.policy.optimizer_config)
    reference = maker.reference(learner) if has_reference(plan.config, plan.command) else None
    return Supervised(plan.config.trainer, learner, reference, parts.chat, plan.training, plan.validation)
