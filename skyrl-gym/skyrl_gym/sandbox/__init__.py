"""Sandboxes that run the code that a model wrote."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from skyrl_gym.sandbox.backends import Machine
    from skyrl_gym.sandbox.python import ProcessResult, Sandbox
    from skyrl_gym.sandbox.session import Session, SessionSettings

__all__ = ["Machine", "ProcessResult", "Sandbox", "Session", "SessionSettings"]


def __getattr__(name: str) -> Any:
    # Worker processes import this package, and should not wait for pydantic.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from skyrl_gym.sandbox import python, session

    return getattr(session if name.startswith(("Session", "Machine")) else python, name)
