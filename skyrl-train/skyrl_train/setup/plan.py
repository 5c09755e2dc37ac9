"""Checks the config and the rows as far as that needs neither torch nor a model, so mistakes are refused at once."""

import collections
import contextlib
import functools
import logging
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from skyrl_gym.envs import load_module, resolve
from skyrl_gym.isolation import Workers
from skyrl_train.checkpoints.code_digests import code_digests
from skyrl_train.config import SkyRLConfig
from skyrl_train.config.effects import Command, check_effects
from skyrl_train.config.schema import from_mapping
from skyrl_train.dataset.conversations import Conversations
from skyrl_train.dataset.given import FROM_PYTHON, not_here
from skyrl_train.dataset.prompts import Prompts, short_name, unused_env_configs
from skyrl_train.dataset.rows import Rows
from skyrl_train.error import ConfigError
from skyrl_train.generators.base import GeneratorInterface
from skyrl_train.generators.chat_env import Chat
from skyrl_train.generators.skyrl_gym_generator import SkyRLGymGenerator
from skyrl_train.rollout.prompt_choice import PromptChooser
from skyrl_train.rollout.reward_function import RewardFunction
from skyrl_train.rollout.rewards import Rewards
from skyrl_train.tracking.callbacks import Callback
from skyrl_train.tracking.services import check_trackers

logger = logging.getLogger(__name__)

type Settings = SkyRLConfig | Mapping[str, Any]
type MakeGenerator = Callable[[SkyRLConfig, Any, Any], GeneratorInterface]  # from the config, tokenizer and engine


def default_generator(config: SkyRLConfig, tokenizer: Any, engine: Any) -> GeneratorInterface:
    name = config.generator.generator_class
    chosen: Any = SkyRLGymGenerator if name is None else resolve(name).load()
    if isinstance(chosen, type) and issubclass(chosen, SkyRLGymGenerator):
        return chosen(
            config.generator, config.environment.skyrl_gym, engine, tokenizer, config.trainer.policy.model.path
        )
    try:
        generator = chosen(config, tokenizer, engine)
    except TypeError as error:
        raise ConfigError(
            f"generator.generator_class: cannot call {name}(config, tokenizer, engine): {error}"
        ) from error
    if not callable(getattr(generator, "generate", None)):
        raise ConfigError(f"generator.generator_class: {name} has no method 'generate'")
    return generator


@dataclass(frozen=True)
class Given:
    """What a Python caller hands over beside the config."""

    objects: Mapping[str, Any] = field(default_factory=dict)  # rows and functions, by the names that the config has
    callbacks: Sequence[Callback] = ()
    names_env: bool = False  # whether a keyword chose the environment

    def function(self, name: str, key: str) -> Callable[..., Any]:
        """The function that a config key names."""
        if name in self.objects:
            return self.objects[name]
        if name.startswith(FROM_PYTHON):
            raise not_here(name)
        if ":" not in name:
            raise ConfigError(f"{key} takes module:function or file.py:function, not '{name}'")
        return resolve(name).load()


@dataclass(frozen=True)
class Plan[Data: Rows]:
    command: Command
    config: SkyRLConfig
    training: Data
    validation: Data
    make_generator: MakeGenerator = default_generator
    shares_state: bool = True  # whether its environments may share state with a caller in this process
    given: Given = field(default_factory=Given)

    @property
    def env_workers(self) -> int:
        """How many worker processes the environments run in, beside each process that plays episodes."""
        generator = self.config.generator
        if generator.env_workers is not None:
            return generator.env_workers
        stays = self.shares_state or generator.generator_class is not None
        return int(not stays or generator.env_memory_gb is not None)

    @property
    def takes_calls(self) -> bool:
        """Whether a reward function needs the thread that starts the run. Ask within `hosting_environments`."""
        return any(function.runs_here for function in self.reward_functions())

    def reward_functions(self) -> list[RewardFunction]:
        if self.command in ("sft", "dpo"):
            return []
        names = self.config.environment.reward_funcs
        weights = self.config.environment.reward_weights or [1.0] * len(names)
        if len(weights) != len(names):
            raise ConfigError(f"there are {len(weights)} reward_weights for {len(names)} reward_funcs")
        if twice := [name for name, count in collections.Counter(map(short_name, names)).items() if count > 1]:
            raise ConfigError(f"two reward_funcs are called {twice[0]}, and would share a metric; rename one")
        return [
            RewardFunction(
                short_name(name),
                self.given.function(name, "environment.reward_funcs"),
                weight,
                None if name in self.given.objects else name,
            )
            for name, weight in zip(names, weights, strict=True)
        ]

    def rewards(self, prompts: Prompts) -> Rewards | None:
        """What scores the episodes of these rows after they are played. It refuses a function that cannot."""
        if not (functions := self.reward_functions()) or not len(prompts):
            return None
        columns = sorted(prompts.columns - {"prompt", "completion", "prompts", "completions", "completion_ids"})
        for function in functions:
            function.check(columns)
        makers = {name: spec.load() for name, spec in prompts.envs.items()}
        unscored = [name for name, maker in makers.items() if isinstance(maker, type) and issubclass(maker, Chat)]
        trainer, generator = self.config.trainer, self.config.generator
        in_epochs = (trainer.epoch_limit or 0) * math.ceil(len(self.training) / trainer.train_batch_size)
        steps = min(filter(None, (in_epochs, trainer.max_training_steps)), default=1)
        return Rewards(functions, columns, unscored, generator.env_timeout, steps, generator.backend != "openai")

    def prompt_hook(self) -> Callable[..., Any] | None:
        name = self.config.trainer.choose_prompts if self.command == "rl" else None
        return None if name is None else self.given.function(name, "trainer.choose_prompts")

    def chooser(self) -> PromptChooser | None:
        trainer, hook = self.config.trainer, self.prompt_hook()
        return PromptChooser(trainer, self.training, hook) if hook or trainer.set_aside_after else None

    def code_digests(self) -> dict[str, str]:
        """Digests of the user's code that the run depends on: environments, functions, plug-ins and the generator."""
        specs = [spec for rows in (self.training, self.validation) for spec in getattr(rows, "envs", {}).values()]
        specs += [resolve(name)] if (name := self.config.generator.generator_class) else []
        plugins = map(load_module, self.config.trainer.plugins)
        parts = [part for spec in specs for part in (spec.load(), *spec.kwargs.values())]
        functions = [*(each.function for each in self.reward_functions()), self.prompt_hook()]
        parts += [*functions, *map(type, functions)]  # a callable object's code is its class's
        return code_digests([*parts, *plugins, self.make_generator])


@contextlib.contextmanager
def hosting_environments(plan: Plan[Any]) -> Iterator[None]:
    """Gives the environments their worker processes for the length of a run, if they are to have any.

    Those that stay in this process may change its working folder, so that is put back afterwards.
    """
    config, count = plan.config, plan.env_workers if plan.command in ("rl", "eval", "synthesize") else 0
    on_ray = plan.command == "rl" and config.trainer.placement.on_ray and config.trainer.placement.num_env_workers
    with contextlib.chdir(os.getcwd()), contextlib.ExitStack() as held:
        if count and not on_ray:  # there each actor has its own
            held.enter_context(Workers(count, memory_gb=config.generator.env_memory_gb, imports=config.trainer.plugins))
        yield


def plan_episodes(
    command: Command, settings: Settings, given: Given | None = None, *, shares_state: bool = True
) -> Plan[Prompts]:
    config, given = checked_config(command, settings), given or Given()
    if (env := config.environment.env_class or "").startswith(FROM_PYTHON) and not given.names_env:
        raise not_here(env)
    read = functools.partial(Prompts.read, config=config, objects=given.objects, teaches=command == "rl")
    training = read(() if command == "eval" else required(config, "train_data"))
    held_out = required(config, "val_data") if command == "eval" else config.data.val_data if command == "rl" else ()
    validation = read(held_out)
    if given.names_env and env not in training.envs | validation.envs:
        raise ConfigError("env= and tools= would have no effect, since every row names its own env_class")
    if unused := unused_env_configs(config, training, validation):
        if command == "rl" or not config.data.train_data or not config.data.val_data:
            raise ConfigError(unused)
        logger.warning("%s", unused)  # the rows that this command does not read may use it
    plan = Plan(command, config, training, validation, shares_state=shares_state, given=given)
    for prompts in (training, validation):
        plan.rewards(prompts)
    plan.prompt_hook()
    return plan


def plan_conversations(command: Command, settings: Settings, given: Given | None = None) -> Plan[Conversations]:
    config, given = checked_config(command, settings), given or Given()
    sources = (required(config, "train_data"), config.data.val_data)
    training, validation = (
        Conversations(
            names,
            config.data.columns,
            pairs=command == "dpo",
            system_prompt=config.data.system_prompt,
            objects=given.objects,
        )
        for names in sources
    )
    return Plan(command, config, training, validation, given=given)


def checked_config(command: Command, settings: Settings, *, refuse: bool = True) -> SkyRLConfig:
    config = settings if isinstance(settings, SkyRLConfig) else from_mapping(settings)
    trainer, generator = config.trainer, config.generator
    check_effects(config, command, refuse=refuse)
    if not (command == "eval" and trainer.eval_checkpoints):
        require_model(config)
    if command == "rl" and generator.backend == "openai":
        raise ConfigError("generator.backend=openai serves eval and synthesize; an endpoint cannot take new weights")
    if command in ("eval", "synthesize") and generator.backend == "openai" and generator.endpoint.url is None:
        raise ConfigError("generator.backend=openai needs generator.endpoint.url")
    if (
        command == "sft"
        and trainer.algorithm.own_reduction == "seq_mean_token_sum_norm"
        and not trainer.algorithm.max_seq_len
    ):
        raise ConfigError("in sft, seq_mean_token_sum_norm needs trainer.algorithm.max_seq_len")
    if command in ("rl", "sft", "dpo"):
        check_trackers(config)
    for plugin in trainer.plugins:
        load_module(plugin)
    if generator.generator_class is not None:
        if ":" not in generator.generator_class:
            raise ConfigError("generator.generator_class must be module:Class or file.py:Class")
        resolve(generator.generator_class).load()
    return config


def with_servers(config: SkyRLConfig) -> SkyRLConfig:
    """Fills in the servers' URLs for `orchestrator`.

    A server that the config does not name is on this machine, at its command's usual port.
    """
    if config.trainer.placement.on_ray:
        raise ConfigError("trainer.placement.policy_num_gpus_per_node asks for Ray; run `skyrl-train rl`, or unset it")
    placement = config.trainer.placement
    placement = placement.model_copy(update={"trainer_url": placement.trainer_url or "http://127.0.0.1:8001"})
    urls = config.generator.remote_inference_engine_urls or ("http://127.0.0.1:8000",)
    return config.model_copy(
        update={
            "trainer": config.trainer.model_copy(update={"placement": placement}),
            "generator": config.generator.model_copy(update={"remote_inference_engine_urls": urls}),
        }
    )


def require_model(config: SkyRLConfig) -> None:
    if config.trainer.policy.model.path is None:
        raise ConfigError("trainer.policy.model.path is required")


def required(config: SkyRLConfig, key: str) -> tuple[str, ...]:
    if not (names := getattr(config.data, key)):
        raise ConfigError(f"data.{key} is required")
    return names
