"""Splits a test's cases between the default tier, which must be quick, and the integration tier."""

from collections.abc import Iterable
from typing import Any

import pytest


def slow_except(cases: Iterable[Any], *quick: Any) -> list[Any]:
    """The cases for `parametrize`, all marked `slow` but those in `quick`. A tuple holds several arguments."""
    cases = list(cases)
    if unknown := [case for case in quick if case not in cases]:
        raise ValueError(f"not among the cases: {unknown}")
    return [
        pytest.param(*(case if isinstance(case, tuple) else [case]), marks=[] if case in quick else pytest.mark.slow)
        for case in cases
    ]
