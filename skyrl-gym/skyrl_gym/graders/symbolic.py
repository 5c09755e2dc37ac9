"""Compares two LaTeX expressions with math-verify. That may never end, so it runs in a worker process."""

import logging
import re
from typing import Any

import math_verify
import sympy

_DIGITS = 120

logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own timeouts are off


def equal(answer: str, gold: str) -> bool:
    ours, theirs = _parse(answer), _parse(gold)
    if ours is None or theirs is None:
        return re.sub(r"\s", "", answer) == re.sub(r"\s", "", gold)
    if not math_verify.verify(theirs, ours, float_rounding=_DIGITS, numeric_precision=_DIGITS, timeout_seconds=None):
        return False
    return not _differ(ours, theirs)


def _parse(latex: str) -> Any:
    # Boxed, so that math-verify reads the whole text and does not look for an answer inside it.
    boxed = rf"\boxed{{{latex.replace(r'\$', '').replace('$', '')}}}"
    config = [math_verify.LatexExtractionConfig(boxed_match_priority=0)]
    found = math_verify.parse(boxed, config, "no_fallback", "first_match", parsing_timeout=None)
    if not found:
        return None
    # Decimals are exact. math-verify would round them.
    with sympy.evaluate(False):
        return found[0].xreplace({number: sympy.Rational(str(number)) for number in found[0].atoms(sympy.Float)})


def _differ(first: Any, second: Any) -> bool:
    """Whether two numbers differ, judged by their ratio. math-verify takes any two very small numbers for equal."""
    if not all(isinstance(one, sympy.Expr) and one.is_number and one.is_finite for one in (first, second)):
        return False
    if first.has(sympy.UnevaluatedExpr) or second.has(sympy.UnevaluatedExpr):  # a percentage
        return False
    first, second = first.evalf(_DIGITS), second.evalf(_DIGITS)
    if first == 0 or second == 0:
        return False
    return bool(abs(first - second) > sympy.Rational(1, 10**100) * abs(second))


equal("x + 1", "1 + x")  # the parser builds its tables on first use, which should not count against an answer's time
