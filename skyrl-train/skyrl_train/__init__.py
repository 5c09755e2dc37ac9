"""Reinforcement learning on language models."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from skyrl_train.config import SkyRLConfig, load_config
    from skyrl_train.entrypoints.api import dpo, evaluate, open_engine, sft, synthesize, train
    from skyrl_train.entrypoints.result import RunResult
    from skyrl_train.rollout.prompt_choice import PromptHistory

__all__ = [
    "PromptHistory",
    "RunResult",
    "SkyRLConfig",
    "dpo",
    "evaluate",
    "load_config",
    "open_engine",
    "sft",
    "synthesize",
    "train",
]

_HOMES = {
    "PromptHistory": "rollout.prompt_choice",
    "RunResult": "entrypoints.result",
    "SkyRLConfig": "config",
    "load_config": "config",
    **dict.fromkeys(("dpo", "evaluate", "open_engine", "sft", "synthesize", "train"), "entrypoints.api"),
}


def __getattr__(name: str) -> Any:
    """Imports a name when it is first used, so that the command starts fast."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
