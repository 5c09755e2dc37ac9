"""Grades programs by running tests that they cannot see."""

import ast
import functools
import itertools
import json
import math
import re
import reprlib
import sys
import warnings
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from skyrl_gym.error import DataError, GradingError
from skyrl_gym.sandbox.inside import calls, source
from skyrl_gym.sandbox.python import Sandbox

__all__ = ["passes_cases", "passes_tests"]

TOLERANCE = 1e-6  # absolute or relative, as contests usually allow

# What LeetCode's starter code takes for granted.
_PRELUDE = (
    "from typing import *\nfrom collections import *\nfrom functools import *\nfrom itertools import *\n"
    "from heapq import *\nfrom bisect import *\nfrom math import *\nfrom builtins import pow\n"
    "import bisect, collections, functools, heapq, itertools, math, operator, re, string, sys\n"
    "sys.setrecursionlimit(100_000)\n"
)
_NUMBER = re.compile(r"[-+]?(?:\d{1,400}(?:\.\d{0,400})?|\.\d{1,400})(?:[eE][-+]?\d{1,3})?", re.ASCII)
_REAL = re.compile(r"\.|[eE][-+]")


def passes_tests(
    code: str, tests: str, entry_point: str, *, stub: str = "", sandbox: Sandbox | None = None, timeout: float = 10.0
) -> bool:
    """Whether a function passes `tests`: Python that defines `check(candidate)`, or asserts on the function by name.

    `stub` is the code that the task showed. `code` is a whole definition, or an indented body that continues the stub.
    """
    check_tests(tests, entry_point)
    continues = next((line[0] in " \t" for line in code.split("\n") if line.strip()), False)
    sources = [f"{stub}\n{code}"] if continues and stub else [runnable_stub(stub), code]
    tester, _ = (sandbox or Sandbox())._run_connected(
        _program("run_tests", runnable_stub(stub), tests, entry_point, _modules_used(tests)),
        _program("answer_calls", sources, entry_point),
        timeout,
    )
    verdict, _, detail = tester.stderr.rstrip("\n").rpartition("\n")[2].partition(" ")
    if verdict == "broken":
        raise GradingError(f"the tests cannot run: {detail}")
    if (verdict, detail) == ("passed", "0"):
        raise GradingError(f"the tests never call {entry_point}")
    return tester.ok and verdict == "passed"


def check_tests(tests: object, entry_point: object) -> None:
    if not isinstance(entry_point, str) or not entry_point.isidentifier():
        raise DataError(f"entry_point must be the name of a function, not {reprlib.repr(entry_point)}")
    if not isinstance(tests, str) or (tree := _tree(tests)) is None:
        raise DataError(f"test must be Python source, not {reprlib.repr(tests)}")
    if not any(
        isinstance(node, ast.Assert | ast.Raise) or "assert" in getattr(node, "attr", "") for node in ast.walk(tree)
    ):
        raise DataError("the tests assert nothing")


def _modules_used(tests: str) -> list[str]:
    """The standard modules that tests use by name, as in `sys.getsizeof`.

    MBPP's count on the solution's imports. Those are never run beside the tests, since they could bind any name.
    """
    nodes = [*ast.walk(tree)] if (tree := _tree(tests)) else []
    owners = {node.value.id for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)}
    bound = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    bound |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    return sorted((owners - bound) & sys.stdlib_module_names)


def runnable_stub(stub: str) -> str:
    """Returns the stub as a program that can run, or an empty string if it is not Python."""
    return next((one for one in (stub, f"{stub.rstrip()} pass") if _tree(one) is not None), "")


def _tree(text: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
            return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _program(function: str, *arguments: Any) -> str:
    return f"{source('calls')}\n{function}(*{arguments!r})\n"


def passes_cases(
    code: str, cases: Sequence[Mapping[str, Any]], *, sandbox: Sandbox | None = None, timeout: float = 6.0
) -> bool:
    """Whether a program passes every case in LiveCodeBench's form, each in a new sandbox with `timeout` seconds.

    Expected outputs are compared out here, and never enter the sandbox. A real number may be off by `TOLERANCE`.
    """
    return passes_cases_within(TOLERANCE, code, cases, sandbox, timeout)


def passes_cases_within(
    tolerance: float, code: str, cases: Sequence[Mapping[str, Any]], sandbox: Sandbox | None, timeout: float
) -> bool:
    """`passes_cases`, with another bound on the absolute or relative error of a real number."""
    sandbox = sandbox or Sandbox()
    for name, given, expected in read_cases(cases):
        if name is None:
            result = sandbox.run(code, stdin=given, timeout=timeout)
            passed = result.ok and _same_output(result.stdout, expected, tolerance)
        else:
            request = json.dumps([calls.encode(given), calls.encode({})]) + "\n"
            result = sandbox.run(_program("answer_calls", [_PRELUDE, code], name), stdin=request, timeout=timeout)
            passed = result.ok and _returned(result.stdout, expected, tolerance)
        if not passed:
            return False
    return True


def read_cases(cases: object) -> list[tuple[str | None, Any, Any]]:
    """Checks and parses test cases. Each gives the function to call or None, its input, and the expected output."""
    if not isinstance(cases, list | tuple) or not cases:
        raise DataError(f"there are no test cases in {reprlib.repr(cases)}")
    read: list[tuple[str | None, Any, Any]] = []
    for number, case in enumerate(cases, 1):
        if not isinstance(case, Mapping) or not all(isinstance(case.get(key), str) for key in ("input", "output")):
            raise DataError(f"test case {number} needs an 'input' and an 'output', both text")
        if case.get("testtype") != "functional":
            read.append((None, case["input"], case["output"]))
            continue
        try:
            name = case["metadata"]["func_name"]
            arguments = [json.loads(line) for line in case["input"].split("\n") if line.strip()]
            read.append((str.strip(name), arguments, json.loads(case["output"])))
        except (KeyError, TypeError, ValueError, RecursionError):
            raise DataError(
                f"test case {number} is functional, so it needs metadata.func_name, one JSON value on each line of "
                "its input, and a JSON output"
            ) from None
    return read


def _same_output(output: str, expected: str, tolerance: float) -> bool:
    """Whether the output is the expected one, compared line by line and word by word, with numbers by value."""
    ours, theirs = ([line.split() for line in text.strip().split("\n")] for text in (output, expected))
    if list(map(len, ours)) != list(map(len, theirs)):
        return False
    words = zip(itertools.chain(*ours), itertools.chain(*theirs), strict=True)
    return all(_same_word(word, wanted, tolerance) for word, wanted in words)


def _same_word(word: str, expected: str, tolerance: float) -> bool:
    if word == expected:
        return True
    # Only where one has a point or a signed exponent: 0011 may be a string of bits, and 1e5 one of hex digits.
    if not (_REAL.search(word + expected) and _NUMBER.fullmatch(word) and _NUMBER.fullmatch(expected)):
        return False
    ours, theirs = Fraction(word), Fraction(expected)
    allowed = (
        Fraction(str(tolerance)) * max(Fraction(1), abs(theirs)) if _REAL.search(expected) else 0
    )  # an integer is exact
    return abs(ours - theirs) <= allowed


def _returned(reply: str, expected: Any, tolerance: float) -> bool:
    try:
        raised, result, _ = json.loads(reply)
        return raised is None and _same_value(calls.decode(result), expected, tolerance)
    except (ValueError, TypeError, RecursionError, ArithmeticError):
        return False


def _same_value(value: Any, expected: Any, tolerance: float) -> bool:
    same = functools.partial(_same_value, tolerance=tolerance)
    if isinstance(expected, list):
        return isinstance(value, list | tuple) and len(value) == len(expected) and all(map(same, value, expected))
    if isinstance(expected, dict) and isinstance(value, dict):
        return value.keys() == expected.keys() and all(same(value[key], expected[key]) for key in expected)
    if isinstance(expected, float) and isinstance(value, int | float):
        return math.isclose(value, expected, rel_tol=tolerance, abs_tol=tolerance)
    return bool(value == expected)
