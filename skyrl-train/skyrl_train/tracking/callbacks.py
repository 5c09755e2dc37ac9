"""Hands a step's metrics to the user's callbacks."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

type Callback = Callable[[dict[str, Any]], Any]


async def run_callbacks(callbacks: Sequence[Callback], line: Mapping[str, Any]) -> bool:
    """Calls each with a line of metrics, and says whether any asked the run to stop.

    Only a boolean asks that, numpy's or torch's too. A lambda that ends in `file.write` returns a number.
    """
    stops = False
    for callback in callbacks:
        answer = callback(dict(line))
        answer = await answer if inspect.isawaitable(answer) else answer
        stops |= (answer.item() if getattr(answer, "shape", None) == () else answer) is True
    return stops
