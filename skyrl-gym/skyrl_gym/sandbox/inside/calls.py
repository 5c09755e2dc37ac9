"""Lets tests call a model's function that runs in another sandbox.

Both ends of the call are here. Only plain data passes between them, as one line of JSON.

The tests never share a process with the code that they test. So it cannot read their expected values, end them
early, or return an object that claims to equal anything.
"""

import json
import os
import sys
from collections import deque
from collections.abc import Callable
from io import TextIOWrapper

_COLLECTIONS: dict = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset, "deque": deque}


def encode(value: object) -> object:
    if value is None or isinstance(value, (bool, str, float)):
        return value
    if isinstance(value, int):
        return ["int", hex(value)]  # Python refuses to print very long decimals
    if isinstance(value, (bytes, bytearray)):
        return ["bytes", value.hex()]
    if isinstance(value, complex):
        return ["complex", [value.real, value.imag]]
    if isinstance(value, dict):
        return ["dict", [[encode(key), encode(inner)] for key, inner in value.items()]]
    for name, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return [name, [encode(inner) for inner in value]]
    if type(value).__module__ == "numpy":
        return encode(value.tolist())  # type: ignore[attr-defined]
    raise TypeError(f"a {type(value).__name__} is not plain data")


def decode(written: object) -> object:
    if isinstance(written, dict):
        raise ValueError("not an encoded value")
    if not isinstance(written, list):
        return written
    name, content = written
    if name == "dict":
        return {decode(key): decode(inner) for key, inner in content}
    if name in _COLLECTIONS:
        return _COLLECTIONS[name](map(decode, content))
    return int(content, 16) if name == "int" else bytes.fromhex(content) if name == "bytes" else complex(*content)


def take_streams() -> "tuple[TextIOWrapper, TextIOWrapper]":
    """Takes over standard input and output for our own use, and returns them. What the code prints is dropped."""
    streams = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    os.dup2(nowhere, 1)
    return streams


def load(sources: "list[str]") -> dict:
    module = sys.modules["solution"] = type(sys)("solution")
    for source in sources:
        exec(compile(source, "solution.py", "exec"), module.__dict__)
    return module.__dict__


def answer_calls(sources: "list[str]", name: str) -> None:
    """Loads the model's code, and answers each call to its function `name`.

    The function may also be a method of a class `Solution`, as on LeetCode.
    """
    requests, replies = take_streams()
    space = load(sources)
    function = getattr(space["Solution"](), name) if hasattr(space.get("Solution"), name) else space[name]
    for line in requests:
        args, kwargs = map(decode, json.loads(line))
        try:
            result = function(*args, **kwargs)  # type: ignore[misc, arg-type]
        except Exception as error:
            reply: list = [next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == "builtins")]
        else:
            reply = [None, encode(result), encode(args)]
        print(json.dumps(reply), file=replies)


def run_tests(stub: str, tests: str, name: str) -> None:
    """Runs the tests, and sends their calls to the model's function in the other sandbox.

    Standard error ends with `passed <calls>`, or with `broken <why>` if the tests are at fault.
    """
    replies, requests = take_streams()
    calls = 0

    def stop(verdict: str) -> None:
        os.write(2, f"\n{verdict}\n".encode())
        os._exit(0)

    def candidate(*args: object, **kwargs: object) -> object:
        nonlocal calls
        try:
            request = json.dumps([encode(args), encode(kwargs)])
        except TypeError as error:
            stop(f"broken {error}")
        calls += 1
        try:
            print(request, file=requests)
            raised, *values = json.loads(replies.readline())
            outcome = _exception(raised) if raised else _result(args, *values)
        except Exception:
            stop("failed")  # not by an exception, which a test might be expecting
        if raised:
            raise outcome  # type: ignore[misc]
        return outcome

    try:
        space = load([stub])
        space[name] = candidate
        exec(compile(tests, "tests.py", "exec"), space)
        check: Callable = space.get("check", lambda candidate: None)
        check(candidate)
    except BaseException as error:
        stop("failed" if calls else f"broken {error!r}".replace("\n", " "))
    stop(f"passed {calls}")


def _exception(name: str) -> Exception:
    kind = getattr(sys.modules["builtins"], name)
    if not issubclass(kind, Exception):
        raise ValueError(name)
    return kind.__new__(kind)


def _result(args: tuple, result: object, changed: object) -> object:
    """Decodes a call's result, and repeats on `args` what the function did to its arguments in place."""
    for ours, theirs in zip(args, decode(changed), strict=True):  # type: ignore[call-overload]
        if type(ours) is type(theirs) is list and ours != theirs:
            ours[:] = theirs
        elif type(ours) is type(theirs) and type(ours) in (dict, set) and ours != theirs:
            ours.clear()
            ours.update(theirs)
    return decode(result)
