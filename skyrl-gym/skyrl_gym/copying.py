"""Makes fast deep copies of rows, which are copied several times in each episode."""

import copy
from typing import Any

_IMMUTABLE = frozenset({str, int, float, bool, bytes, type(None)})


def own_copy(value: Any) -> Any:
    """Returns a deep copy, as `copy.deepcopy` does, but several times faster on what JSON can hold."""
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if kind is dict:
        return {key: own_copy(inner) for key, inner in value.items()}
    if kind is list:
        return [own_copy(inner) for inner in value]
    return copy.deepcopy(value)
