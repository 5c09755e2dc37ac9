"""The whole config. docs/config.md is written from its keys' types, defaults and docstrings."""

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import model_validator

from skyrl_train.config.generator import GeneratorConfig
from skyrl_train.config.presets import with_preset
from skyrl_train.config.section import Count, Number, Section, Text, Texts
from skyrl_train.config.trainer import TrainerConfig


class DataConfig(Section):
    train_data: Texts = ()
    """Files, hub names or `generated:` sources to train on."""
    val_data: Texts = ()
    """Sources to evaluate on. Without any, there is no evaluation."""
    columns: dict[str, str] = {}
    """Our column names mapped to the files', such as `prompt = "question"`."""
    min_reward: Number | None = None
    """`synthesize` keeps the episodes with at least this reward. Unset: those that solved their task."""
    max_per_prompt: Count | None = None
    """`synthesize` keeps at most so many episodes of a prompt, the best first."""


class EnvironmentConfig(Section):
    env_class: Text | None = None
    """A registered id, `module:Class` or `file.py:Class`. A row's own `env_class` comes first."""
    skyrl_gym: dict[str, dict[str, Any]] = {}
    """Each environment's `env_config`, under its id or, if it has none, its class name."""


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
        from skyrl_train.config.layers import load_config

        return load_config(args)

    @classmethod
    def from_dict_config(cls, settings: Mapping[str, Any]) -> "SkyRLConfig":
        """From nested mappings, such as dicts or OmegaConf's."""
        from skyrl_train.config.layers import from_mapping

        return from_mapping(settings)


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
