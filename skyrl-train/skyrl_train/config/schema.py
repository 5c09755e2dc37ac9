"""The whole config. docs/config.md is written from its keys' types, defaults and docstrings."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import model_validator

from skyrl_train.config.generator import GeneratorConfig
from skyrl_train.config.layers import from_arguments, from_settings
from skyrl_train.config.presets import with_preset
from skyrl_train.config.section import (
    EVAL,
    EVERY_RUN,
    SAMPLING,
    SYNTHESIZE,
    TRAINING,
    Count,
    Number,
    Section,
    Text,
    Texts,
)
from skyrl_train.config.trainer import TrainerConfig


class DataConfig(Section):
    train_data: Annotated[Texts, TRAINING | SYNTHESIZE] = ()
    """Files, hub names or `generated:` sources to train on."""
    val_data: Annotated[Texts, TRAINING | EVAL] = ()
    """Sources to evaluate on. Without any, there is no evaluation."""
    columns: Annotated[dict[str, str], EVERY_RUN] = {}
    """Our column names mapped to the files', such as `prompt = "question"`."""
    system_prompt: Annotated[Text | None, EVERY_RUN] = None
    """A system message for every row. In a row that has one, it goes before that text."""
    min_reward: Annotated[Number | None, SYNTHESIZE] = None
    """`synthesize` keeps the episodes with at least this reward. Unset: those that solved their task."""
    max_per_prompt: Annotated[Count | None, SYNTHESIZE] = None
    """`synthesize` keeps at most so many episodes of a prompt, the best first."""


class EnvironmentConfig(Section):
    env_class: Annotated[Text | None, SAMPLING] = None
    """A registered id, `module:Class` or `file.py:Class`. A row's own `env_class` comes first."""
    skyrl_gym: Annotated[dict[str, dict[str, Any]], SAMPLING] = {}
    """Each environment's `env_config`, under its id or, if it has none, its class name."""
    reward_funcs: Annotated[Texts, SAMPLING] = ()
    """[Reward functions](python.md#reward-functions) as TRL takes them, each as `module:name` or `file.py:name`. Their
    values are added to the environment's reward, and with them a row needs no environment."""
    reward_weights: Annotated[tuple[Number, ...], SAMPLING] = ()
    """A weight for each of those. Unset: 1 for all."""


class SkyRLConfig(Section):
    data: DataConfig = DataConfig()
    trainer: TrainerConfig = TrainerConfig()
    generator: GeneratorConfig = GeneratorConfig()
    environment: EnvironmentConfig = EnvironmentConfig()

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, given: Any) -> Any:
        return with_preset(given) if isinstance(given, Mapping) else given

    @classmethod
    def from_cli_overrides(cls, args: Iterable[str]) -> "SkyRLConfig":
        """`load_config`, under public SkyRL's name."""
        return load_config(args)

    @classmethod
    def from_dict_config(cls, settings: Mapping[str, Any]) -> "SkyRLConfig":
        """Builds a config from nested mappings, such as dicts or OmegaConf's."""
        return from_mapping(settings)


def load_config(arguments: Iterable[str] = ()) -> SkyRLConfig:
    """Builds a config from command-line arguments: `@ FILE`, `a.b=1`, `+a.b=1` and `--a.b 1`."""
    return load_with_overrides(arguments)[0]


def load_with_overrides(arguments: Iterable[str]) -> tuple[SkyRLConfig, set[str]]:
    """As `load_config`, and also returns the keys that the overrides name."""
    return from_arguments(SkyRLConfig, arguments)


def from_mapping(settings: Mapping[str, Any]) -> SkyRLConfig:
    return from_settings(SkyRLConfig, settings)


def in_process(config: SkyRLConfig) -> bool:
    """Whether the embedded native engine serves."""
    generator = config.generator
    return (
        generator.backend == "native"
        and generator.num_inference_engines == 1
        and generator.weight_sync_backend in ("auto", "memory")
        and not generator.remote_inference_engine_urls
        and not config.trainer.placement.elsewhere
    )
