"""Grades programs by running tests that they cannot see."""

import ast
import json
import math
import re
import reprlib
import warnings
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

from skyrl_gym.error import DataError, GradingError
from skyrl_gym.sandbox.inside import calls, source
from skyrl_gym.sandbox.python import Sandbox

__all__ = ["passes_cases", "passes_tests"]

# What LeetCode's starter code takes for granted.
_PRELUDE = (
    "from typing import *\nfrom collections import *\nfrom functools import *\nfrom itertools import *\n"
    "from heapq import *\nfrom bisect import *\nfrom math import *\nfrom builtins import pow\n"
    "import bisect, collections, functools, heapq, itertools, math, operator, re, string, sys\n"
    "sys.setrecursionlimit(100_000)\n"
)
_NUMBER = re.compile(r"[-+]?(?:\d{1,400}(?:\.\d{0,400})?|\.\d{1,400})(?:[eE][-+]?\d{1,3})?", re.ASCII)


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
        _program("run_tests", runnable_stub(stub), tests, entry_point),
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

    Expected outputs are compared out here, and never enter the sandbox.
    """
    sandbox = sandbox or Sandbox()
    for name, given, expected in read_cases(cases):
        if name is None:
            result = sandbox.run(code, stdin=given, timeout=timeout)
            passed = result.ok and _same_output(result.stdout, expected)
        else:
            request = json.dumps([calls.encode(given), calls.encode({})]) + "\n"
            result = sandbox.run(_program("answer_calls", [_PRELUDE, code], name), stdin=request, timeout=timeout)
            passed = result.ok and _returned(result.stdout, expected)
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


def _same_output(output: str, expected: str) -> bool:
    """Whether the output is the expected one, compared line by line and word by word, with numbers by value."""
    ours, theirs = ([line.split() for line in text.strip().split("\n")] for text in (output, expected))
    if list(map(len, ours)) != list(map(len, theirs)):
        return False
    return all(_same_word(*words) for lines in zip(ours, theirs, strict=True) for words in zip(*lines, strict=True))


def _same_word(word: str, expected: str) -> bool:
    if word == expected:
        return True
    # Only where one has a point: 0011 may be a string of bits.
    numbers = "." in word + expected and _NUMBER.fullmatch(word) and _NUMBER.fullmatch(expected)
    return bool(numbers) and Decimal(word) == Decimal(expected)


def _returned(reply: str, expected: Any) -> bool:
    try:
        raised, result, _ = json.loads(reply)
        return raised is None and _same_value(calls.decode(result), expected)
    except (ValueError, TypeError, RecursionError, OverflowError):
        return False


def _same_value(value: Any, expected: Any) -> bool:
    if isinstance(expected, list):
        return (
            isinstance(value, list | tuple) and len(value) == len(expected) and all(map(_same_value, value, expected))
        )
    if isinstance(expected, float) and isinstance(value, int | float):
        return math.isclose(value, expected, rel_tol=1e-9)
    return bool(value == expected)
