"""Defines `Env`, the smallest interface that an environment must have."""

from typing import Any, Self, TypedDict

__all__ = ["Env", "EnvStepOutput"]


class EnvStepOutput(TypedDict):
    observations: Any
    reward: float
    done: bool
    metadata: dict[str, Any]


class Env[Observation, Action]:
    """One episode of a task: `init`, then `step` until it is done, then `close`. Any of the three may be async."""

    _owned_groups: Any = None  # the tool groups to close, which `make` sets where no episode will close them

    def init(self, prompt: Observation) -> Any:
        """Returns the first observation and a dict of extra information."""
        return prompt, {}

    def step(self, action: Action) -> Any:
        """Takes the policy's action and returns an `EnvStepOutput`."""
        raise TypeError(f"{type(self).__name__} must define step(action)")

    def close(self) -> Any:
        """Frees what the episode holds."""
        self._close_owned_groups()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            closing = self.close()
            if hasattr(closing, "__await__"):
                closing.close()
                raise TypeError(f"{type(self).__name__}.close is async: use `async with`")
        finally:
            self._close_owned_groups()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        try:
            closing = self.close()
            if hasattr(closing, "__await__"):
                await closing
        finally:
            self._close_owned_groups()

    def _close_owned_groups(self) -> None:
        if self._owned_groups is not None:
            self._owned_groups.close()
