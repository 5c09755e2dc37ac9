"""Prompts, each with the environment that runs its episodes."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from skyrl_gym.data import Row
from skyrl_gym.envs import EnvSpec, resolve
from skyrl_gym.error import DataError
from skyrl_train.config import SkyRLConfig
from skyrl_train.config.trainer import teacher_of
from skyrl_train.dataset.given import read_source
from skyrl_train.dataset.rows import Rows, with_system_prompt
from skyrl_train.error import ConfigError, Error

NO_ENVIRONMENT = "generator"  # the env_class of a row that has none, which a user's own generator may not need
CHAT = "skyrl_train.generators.chat_env:Chat"  # that of a row that has none, if reward functions or a teacher judge it


def short_name(env_class: str) -> str:
    """An environment's id, or the class's name where it is given as `module:Class` or `file.py:Class`."""
    return env_class.rpartition(":")[2]


class Prompts(Rows):
    """The rows that episodes start from. Every row that it gives has an `env_class`."""

    def __init__(
        self,
        sources: Sequence[Sequence[Row]],
        config: SkyRLConfig,
        *,
        own_generator: bool = False,
        teaches: bool = False,
    ) -> None:
        self._config = config
        self._needs_env = not own_generator and config.generator.generator_class is None
        self.envs: dict[str, EnvSpec] = {}
        self.columns: set[str] = set()  # that any row has, besides its prompt
        self._teachers = config.trainer.teacher.by_role() if teaches else {}
        unnamed = CHAT if self._needs_env and (config.environment.reward_funcs or self._teachers) else NO_ENVIRONMENT
        self._env_class = config.environment.env_class or unnamed
        if config.environment.env_class is not None:
            resolve(config.environment.env_class).load()
        super().__init__(sources)

    @classmethod
    def read(
        cls,
        names: Iterable[str],
        config: SkyRLConfig,
        objects: Mapping[str, Any] | None = None,
        *,
        teaches: bool = False,
    ) -> "Prompts":
        return cls([read_source(name, config.data.columns, objects or {}) for name in names], config, teaches=teaches)

    @property
    def has_rewards(self) -> bool:
        """False if only a teacher judges these rows."""
        return bool(self._config.environment.reward_funcs) or [*self.envs] != [CHAT]

    def __getitem__(self, index: int) -> Row:  # type: ignore[override]
        row = super().__getitem__(index)
        prompt = with_system_prompt(self.with_pictures(row.prompt, row), self._config.data.system_prompt)
        return dataclasses.replace(row, prompt=prompt, env_class=row.env_class or self._env_class)

    def _check(self, row: Row) -> None:
        env_class, max_turns = str(row.env_class), self._config.generator.max_turns
        self.columns.update(row.extras)
        if self._teachers and teacher_of(row.extras) not in self._teachers:
            known = ", ".join(self._config.trainer.teacher.others) or "none"
            raise ConfigError(
                f"{row.origin} has the teacher {row.extras.get('teacher')!r}, and trainer.teacher.others names "
                f"{known}. A row without one gets trainer.teacher.model"
            )
        if env_class == NO_ENVIRONMENT:
            if self._needs_env:
                raise ConfigError(
                    f"{row.origin} names no environment; set environment.env_class, such as gsm8k, "
                    "or give reward_funcs"
                )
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
