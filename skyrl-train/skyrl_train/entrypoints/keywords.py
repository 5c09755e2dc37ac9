"""Writes the Python API's keywords into the config, so that such a run is named, stored and resumed like any other.

An object that only this process has goes into the config under a name that starts with `<python`.
"""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from skyrl_gym.envs import deregister, register, resolve
from skyrl_train.config import SkyRLConfig
from skyrl_train.config.schema import from_mapping
from skyrl_train.config.trees import merge, nest
from skyrl_train.dataset.given import FROM_PYTHON, GivenRecords, name_of
from skyrl_train.dataset.prompts import CHAT, short_name
from skyrl_train.error import ConfigError
from skyrl_train.generators.chat_env import with_tools
from skyrl_train.setup.plan import Given, Settings


@contextlib.contextmanager
def with_keywords(settings: Settings | None, **keywords: Any) -> Iterator[tuple[SkyRLConfig, Given]]:
    """The config with each keyword that is not None laid over it, and the objects that it names."""
    config = settings if isinstance(settings, SkyRLConfig) else _from_mapping({} if settings is None else settings)
    given = {name: value for name, value in keywords.items() if value is not None}
    keys: dict[str, Any] = {}
    objects: dict[str, Any] = {}
    if "model" in given:
        if not isinstance(given["model"], str | os.PathLike):
            raise ConfigError("model= takes a name or a folder; write a loaded model to one with save_pretrained")
        keys["trainer.policy.model.path"] = given["model"]
    for keyword, key in (("dataset", "data.train_data"), ("eval_dataset", "data.val_data")):
        if keyword in given:
            keys[key] = _sources(given[keyword], keyword, objects)
    if "reward_funcs" in given:
        functions = _listed(given["reward_funcs"])
        keys["environment.reward_funcs"] = [_function(each, "reward_funcs", objects) for each in functions]
    if "reward_weights" in given:
        keys["environment.reward_weights"] = _listed(given["reward_weights"])
    if "choose_prompts" in given:
        keys["trainer.choose_prompts"] = _function(given["choose_prompts"], "choose_prompts", objects)
    callbacks = _listed(given.get("callbacks", ()))
    for callback in (each for each in callbacks if not callable(each)):
        raise ConfigError(f"callbacks= takes functions of a step's metrics, and {callback!r} is not one")
    with contextlib.ExitStack() as held:
        env, tools = given.get("env"), _listed(given.get("tools", ()))
        if tools:
            rewarded = keys.get("environment.reward_funcs", config.environment.reward_funcs)
            if (env := env or config.environment.env_class or (CHAT if rewarded else None)) is None:
                raise ConfigError("tools= needs reward_funcs= or env= to score the episodes")
        if env is not None:
            keys["environment.env_class"] = _environment(env, tools, held)
        yield _with_keys(config, keys), Given(objects, callbacks, names_env=env is not None)


def _from_mapping(settings: Any) -> SkyRLConfig:
    if not isinstance(settings, Mapping):
        raise ConfigError(
            f"the config must be a nested dict or a SkyRLConfig, not a {type(settings).__name__}; "
            'load_config(["@FILE"]) reads a file'
        )
    return from_mapping(settings)


def _listed(value: Any) -> list[Any]:
    return [value] if callable(value) or isinstance(value, str) or not hasattr(value, "__iter__") else list(value)


def _sources(rows: Any, keyword: str, objects: dict[str, Any]) -> list[Any]:
    names = rows if isinstance(rows, list | tuple) and rows else [rows]
    if all(isinstance(name, str | os.PathLike) for name in names):
        return list(names)
    records = GivenRecords(rows, keyword)
    objects[name := f"{FROM_PYTHON}>:{keyword}-{records.digest()}"] = records
    return [name]


def _function(function: Any, keyword: str, objects: dict[str, Any]) -> str:
    if isinstance(function, str):
        return function
    if not callable(function) or hasattr(function, "state_dict") and hasattr(function, "forward"):
        raise ConfigError(f"{keyword}= takes functions, not a {type(function).__name__}; call it from a function")
    name, count = f"{FROM_PYTHON}>:{name_of(function)}", 1
    while (unique := name if count == 1 else f"{name}_{count}") in objects:
        count += 1
    objects[unique] = function
    return unique


def _environment(env: Any, tools: Sequence[Callable[..., Any]], held: contextlib.ExitStack) -> str:
    """The environment's name. One that has none is registered for the length of the run."""
    if isinstance(env, str) and not tools:
        return env
    if not isinstance(env, str) and not callable(env):
        raise ConfigError(f"env= takes a class or its name, not a {type(env).__name__}; each episode makes its own")
    maker, kwargs = (resolve(env).load(), resolve(env).kwargs) if isinstance(env, str) else (env, {})
    maker = with_tools(maker, tools) if tools else maker
    place = "+".join([FROM_PYTHON, *(tool.__name__ for tool in tools)])
    register(name := f"{place}>:{short_name(env) if isinstance(env, str) else name_of(env)}", maker, kwargs)
    held.callback(deregister, name)
    return name


def _with_keys(config: SkyRLConfig, keys: Mapping[str, Any]) -> SkyRLConfig:
    """Sets these keys, checked as any others are, and leaves the rest exactly as it is."""

    def laid_over(section: Any, checked: BaseModel, names: Mapping[str, Any]) -> Any:
        update = {name: getattr(checked, name) for name in names}
        for name in (name for name, inner in names.items() if isinstance(inner, dict)):
            update[name] = laid_over(getattr(section, name), update[name], names[name])
        return section.model_copy(update=update)

    tree: dict[str, Any] = {}
    for key, value in keys.items():
        merge(tree, nest(key.split("."), value))
    return laid_over(config, from_mapping(tree), tree) if tree else config
