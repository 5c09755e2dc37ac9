"""Tool-using agents on long tasks: run them, grade them, and hand their exact tokens to a trainer."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from skyrl_agent.agents.base import Agent
    from skyrl_agent.auto import AutoAgentRunner
    from skyrl_agent.episode.episode import Episode
    from skyrl_agent.episode.result import Result, load_result
    from skyrl_agent.runtime import Runtime
    from skyrl_agent.tasks.base import Assignment, Grade, Task

__all__ = ["Agent", "Assignment", "AutoAgentRunner", "Episode", "Grade", "Result", "Runtime", "Task", "load_result"]

_HOMES = {
    "Agent": "agents.base",
    "AutoAgentRunner": "auto",
    "Episode": "episode.episode",
    "Runtime": "runtime",
    **dict.fromkeys(("Result", "load_result"), "episode.result"),
    **dict.fromkeys(("Assignment", "Grade", "Task"), "tasks.base"),
}


def __getattr__(name: str) -> Any:
    """Imports a name when it is first used, so that the command starts fast."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
