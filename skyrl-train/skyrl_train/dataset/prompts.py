"""Prompts, each with the environment that runs its episodes."""

import dataclasses
from collections.abc import Iterable, Sequence

from skyrl_gym.data import Row, read_rows
from skyrl_gym.envs import EnvSpec, resolve
from skyrl_gym.error import DataError
from skyrl_train.config import SkyRLConfig
from skyrl_train.dataset.rows import Rows
from skyrl_train.error import ConfigError, Error

NO_ENVIRONMENT = "generator"  # the env_class of a row that has none, which a user's own generator may not need


def short_name(env_class: str) -> str:
    """An environment's id, or the class's name where it is given as `module:Class` or `file.py:Class`."""
    return env_class.rpartition(":")[2]


class Prompts(Rows):
    """The rows that episodes start from. Every row that it gives has an `env_class`."""

    def __init__(self, sources: Sequence[Sequence[Row]], config: SkyRLConfig, *, own_generator: bool = False) -> None:
        self._config = config
        self._needs_env = not own_generator and config.generator.generator_class is None
        self.envs: dict[str, EnvSpec] = {}
        if config.environment.env_class is not None:
            resolve(config.environment.env_class).load()
        super().__init__(sources)

    @classmethod
    def read(cls, names: Iterable[str], config: SkyRLConfig) -> "Prompts":
        return cls([read_rows(name, config.data.columns) for name in names], config)

    def __getitem__(self, index: int) -> Row:  # type: ignore[override]
        row = super().__getitem__(index)
        return dataclasses.replace(row, env_class=row.env_class or self._config.environment.env_class or NO_ENVIRONMENT)

    def _check(self, row: Row) -> None:
        env_class, max_turns = str(row.env_class), self._config.generator.max_turns
        if env_class == NO_ENVIRONMENT:
            if self._needs_env:
                raise ConfigError(f"{row.origin} names no environment; set environment.env_class, such as gsm8k")
            return
        if env_class not in self.envs:
            self.envs[env_class] = resolve(env_class)
        name, extras = short_name(env_class), (
            row.extras if max_turns is None else {**row.extras, "max_turns": max_turns}
        )
        try:
            self.envs[env_class].check_row(self._config.environment.skyrl_gym.get(name, {}), extras)
        except DataError as error:
            raise DataError(f"{row.origin}: {error}") from error
        except Error as error:
            raise ConfigError(f"{name}: {error}") from error
        except (Exception, SystemExit) as error:
            raise DataError(f"{row.origin}: {name}.check_row raised {error!r}") from error


def unused_env_configs(config: SkyRLConfig, *datasets: Prompts) -> str | None:
    used = {short_name(name) for prompts in datasets for name in prompts.envs}
    for name in sorted(config.environment.skyrl_gym.keys() - used):
        return f"environment.skyrl_gym.{name} would have no effect: the rows use {', '.join(sorted(used)) or 'none'}"
    return None
