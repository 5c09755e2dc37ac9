"""Converts a record with the user's column names to a `Row`."""

import functools
import logging
import reprlib
from collections.abc import Mapping
from typing import Any

from skyrl_gym.data.row import Row
from skyrl_gym.envs.base_text_env import ConversationType
from skyrl_gym.envs.registration import spec
from skyrl_gym.error import DataError, RegistrationError
from skyrl_gym.records.names import fold

logger = logging.getLogger(__name__)

_ROLES = {"system", "developer", "user", "assistant", "tool"}
# Our name, and the columns that are taken for it when no mapping names one. Earlier wins.
USUAL_COLUMNS = {
    "prompt": ("prompt", "question", "problem"),
    "ground_truth": ("ground_truth", "answer", "golden_answers"),
    "env_class": ("env_class",),
    "data_source": ("data_source",),
    "reward_spec": ("reward_spec",),
    "reward_model": ("reward_model",),
    "extra_info": ("extra_info",),
    "max_turns": ("max_turns",),
}


def to_row(record: dict[str, Any], columns: Mapping[str, str], origin: str) -> Row:
    try:
        found = _match(tuple(record), tuple(columns.items()))
        values = {ours: _follow(record, path) for ours, path in found.items()}
        taken = {found[ours][0] for ours in ("prompt", "env_class") if len(found.get(ours, ())) == 1}
        extras = {name: value for name, value in record.items() if name not in taken}
        prompt, env_class, truth = values.pop("prompt"), values.pop("env_class", None), values.pop("ground_truth", None)
        extras.update(values)
        for column in ("reward_spec", "reward_model"):
            if isinstance(inner := extras.get(column), dict) and "ground_truth" not in inner:
                extras[column] = {"ground_truth" if fold(key) == "ground_truth" else key: inner[key] for key in inner}
        _place_truth(extras, truth, mapped="ground_truth" in columns)
        return Row(_messages(prompt), _registered(env_class), extras, origin, isinstance(prompt, str))
    except UnicodeEncodeError:
        raise DataError(f"{origin}: the prompt holds half of a surrogate pair, which is not text") from None
    except (DataError, RegistrationError) as error:
        raise DataError(f"{origin}: {error}") from None


@functools.lru_cache(maxsize=256)
def _match(names: tuple[str, ...], columns: tuple[tuple[str, str], ...]) -> dict[str, tuple[str, ...]]:
    """Finds, for each of our column names, the user's column that holds it and then any keys inside that column."""
    found: dict[str, tuple[str, ...]] = {}
    for ours, theirs in columns:
        head, *inner = [theirs] if _find(names, theirs) else theirs.split(".")
        if (name := _find(names, head)) is None:
            raise DataError(f"there is no column '{theirs}' to take '{ours}' from; the columns are {list(names)}")
        found[ours] = (name, *inner)
    for ours, usual in USUAL_COLUMNS.items():
        if ours not in found and (name := next(filter(None, (_find(names, one) for one in usual)), None)):
            found[ours] = (name,)
    if "prompt" not in found:
        raise DataError(
            f"there is no column 'prompt', 'question' or 'problem'; map 'prompt' to one of the columns {list(names)}"
        )
    return found


def _find(names: tuple[str, ...], wanted: str) -> str | None:
    if wanted in names:
        return wanted
    alike = [name for name in names if fold(name) == fold(wanted)]
    if len(alike) > 1:
        raise DataError(f"the columns {alike} could each be '{wanted}'; rename one, or map it by its exact name")
    return alike[0] if alike else None


def _follow(record: dict[str, Any], path: tuple[str, ...]) -> Any:
    value: Any = record
    for key in path:
        if not isinstance(value, dict) or key not in value:
            raise DataError(f"the row has no '{'.'.join(path)}'")
        value = value[key]
    return value


def _place_truth(extras: dict[str, Any], truth: Any, mapped: bool) -> None:
    """Stores the ground truth in the row's `reward_spec`.

    A column that the user mapped replaces the row's own ground truth. A column that is only guessed never does.
    """
    reward_spec = extras.get("reward_spec")
    if not mapped:
        specs = (reward_spec, extras.get("reward_model"))
        if truth is None or any(isinstance(one, dict) and one.get("ground_truth") is not None for one in specs):
            return
    if not isinstance(reward_spec, dict | None):
        raise DataError(f"reward_spec must be an object, not {reprlib.repr(reward_spec)}")
    extras["reward_spec"] = {**(reward_spec or {}), "ground_truth": truth}


def _messages(prompt: Any) -> ConversationType:
    if prompt is None or prompt == [] or isinstance(prompt, str) and not prompt.strip():
        raise DataError("the prompt is empty")
    if isinstance(prompt, str):
        prompt.encode()
        return [{"role": "user", "content": prompt}]
    if not isinstance(prompt, list):
        raise DataError(f"the prompt must be text or a list of messages, not {reprlib.repr(prompt)}")
    messages = [_message(message, number) for number, message in enumerate(prompt, 1)]
    if not any(message["content"] or "tool_calls" in message for message in messages):
        raise DataError("the prompt is empty")
    for message in messages:
        if message["role"] not in _ROLES:
            _warn_of_role(message["role"])
    return messages


@functools.lru_cache(maxsize=100)
def _warn_of_role(role: str) -> None:
    logger.warning("a message has the role %r; most chat templates know only system, user, assistant and tool", role)


def _message(written: Any, number: int) -> dict[str, Any]:
    if isinstance(written, dict):
        # Parquet gives every message the keys of every other, as nulls, and chat templates test for the key.
        message = {
            fold(key) if fold(key) in ("role", "content") else key: value
            for key, value in written.items()
            if value is not None
        }
        if isinstance(message.get("role"), str) and (
            isinstance(message.get("content"), str | list) or message.keys() & {"tool_calls", "function_call"}
        ):
            str(message.get("content")).encode()
            return {"content": "", **message, "role": message["role"].strip().lower()}
    raise DataError(f"message {number} of the prompt needs a 'role' and a text 'content': {reprlib.repr(written)}")


def _registered(env_class: Any) -> str | None:
    if env_class is None or env_class == "":
        return None
    if not isinstance(env_class, str):
        raise DataError(f"env_class must be the id of an environment, not {reprlib.repr(env_class)}")
    try:
        return spec(env_class.strip()).id
    except RegistrationError:
        if ":" in env_class:
            raise DataError(
                f"env_class '{env_class}' is not a registered id. Data cannot name code to import: "
                "give it in the config, or register it"
            ) from None
        raise
