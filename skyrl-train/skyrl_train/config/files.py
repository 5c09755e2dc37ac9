"""Writes the resolved config, as a run folder and a checkpoint keep it."""

import re
from typing import Any

import tomli_w

from skyrl_train.config.generator import SHARED_WITH_EVALUATION
from skyrl_train.config.layers import FORMAT_VERSION, NULL
from skyrl_train.config.presets import PRESETS
from skyrl_train.config.schema import SkyRLConfig
from skyrl_train.config.trees import look_up, merge, nest, replaced

_SECRET = re.compile(r"(^|_)(api_?key|secret(_key)?|password|(access|api|auth|hf)_(token|key))$|^token$", re.IGNORECASE)


def stored_settings(config: SkyRLConfig) -> dict[str, Any]:
    """The config as plain data, without secrets. An unset key is left out, unless the preset would then set it."""
    settings = config.model_dump(mode="json", exclude_none=True)
    for key in PRESETS[config.trainer.algorithm.preset]:
        merge(settings, nest(key.split("."), look_up(settings, key)))
    return _without_secrets(settings)


def to_toml(config: SkyRLConfig, command: str) -> str:
    settings = stored_settings(config)
    training, evaluation = (settings["generator"][f"{phase}sampling_params"] for phase in ("", "eval_"))
    for name in SHARED_WITH_EVALUATION:
        if evaluation[name] == training[name]:
            del evaluation[name]  # so that it goes on following an override of its twin
    return tomli_w.dumps({"format_version": FORMAT_VERSION, "made_by": command, **replaced(settings, None, NULL)})


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_secrets(item) for key, item in value.items() if not _SECRET.search(key)}
    if isinstance(value, list):
        return [_without_secrets(item) for item in value]
    return re.sub(r"^(\w+://)[^/@\s]+@", r"\1", value) if isinstance(value, str) else value
