"""Turning the metrics of many episodes into one set."""

from typing import Any

from skyrl_gym.envs.base_text_env import default_aggregate_metrics
from skyrl_gym.envs.registration import resolve
from skyrl_gym.isolation.containment import watched

__all__ = ["aggregate_for_environment", "default_aggregate_metrics"]

_AGGREGATE_SECONDS = 60.0


def aggregate_for_environment(env_name: str, metrics: list[dict[str, Any]]) -> dict[str, Any]:
    """Aggregates by the environment's own `aggregate_metrics`, or by the mean where it has none."""
    aggregate = getattr(resolve(env_name).load(), "aggregate_metrics", default_aggregate_metrics)
    with watched(f"aggregate_metrics did not return within {_AGGREGATE_SECONDS:g} s", _AGGREGATE_SECONDS) as call:
        return call.run(lambda: aggregate(metrics))
