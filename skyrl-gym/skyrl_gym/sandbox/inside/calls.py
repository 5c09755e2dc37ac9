"""Lets tests call a model's function that runs in another sandbox.

Both ends of the call are here. Only plain data passes between them, as one line of JSON.

The tests never share a process with the code that they test. So it cannot read their expected values, end them
early, or return an object that claims to equal anything.
"""

import builtins
import json
import os
import sys
from collections import deque
from collections.abc import Callable, ItemsView, Iterator, KeysView, Mapping, ValuesView
from io import TextIOWrapper

_COLLECTIONS: dict = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset, "deque": deque}
_NUMBERS = {"Decimal": "decimal", "Fraction": "fractions"}  # by module, which is imported only if it is needed


class Opaque:
    """Stands for a result that is not plain data, such as a `re.Match`. It is true or false, and equals nothing."""

    def __init__(self, truth: object) -> None:
        self._truth = bool(truth)

    def __bool__(self) -> bool:
        return self._truth


_DECODERS: dict = {
    "int": lambda digits: int(digits, 16),
    "bytes": bytes.fromhex,
    "complex": lambda parts: complex(*parts),
    "range": lambda parts: range(*map(decode, parts)),  # type: ignore[call-overload]
    "dict": lambda pairs: {decode(key): decode(inner) for key, inner in pairs},
    "keys": lambda keys: dict.fromkeys(map(decode, keys)).keys(),
    "items": lambda pairs: {decode(key): decode(inner) for key, inner in pairs}.items(),
    "values": lambda values: dict(enumerate(map(decode, values))).values(),
    "iterator": lambda values: iter([*map(decode, values)]),
    "opaque": Opaque,
}


def encode(value: object, strict: bool = True) -> object:
    """A value as JSON. Unless it is `strict`, an iterator is drained, and what is not plain data becomes `Opaque`."""
    if value is None or isinstance(value, (bool, str, float)):
        return value
    if isinstance(value, int):
        return ["int", hex(value)]  # Python refuses to print very long decimals
    if isinstance(value, (bytes, bytearray)):
        return ["bytes", value.hex()]
    if isinstance(value, complex):
        return ["complex", [value.real, value.imag]]
    if isinstance(value, range):
        return ["range", [encode(part) for part in (value.start, value.stop, value.step)]]
    for name, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return [name, [encode(inner, strict) for inner in value]]
    if isinstance(value, (Mapping, ItemsView)):
        name, pairs = ("dict", value.items()) if isinstance(value, Mapping) else ("items", value)
        return [name, [[encode(key, strict), encode(inner, strict)] for key, inner in pairs]]
    if isinstance(value, (KeysView, ValuesView)):
        return ["keys" if isinstance(value, KeysView) else "values", [encode(inner, strict) for inner in value]]
    if _NUMBERS.get(type(value).__name__) == type(value).__module__:
        return [type(value).__name__, str(value)]
    if type(value).__module__ == "numpy":
        return encode(value.tolist(), strict)  # type: ignore[attr-defined]
    if strict:
        raise TypeError(f"a {type(value).__name__} is not plain data")
    if isinstance(value, Iterator):
        return ["iterator", [encode(inner, strict) for inner in value]]
    return ["opaque", bool(value)]


def decode(written: object) -> object:
    if isinstance(written, dict):
        raise ValueError("not an encoded value")
    if not isinstance(written, list):
        return written
    name, content = written
    if name in _COLLECTIONS:
        return _COLLECTIONS[name](map(decode, content))
    if name in _NUMBERS and len(content) <= 4000 and not (name == "Fraction" and "e" in content.lower()):
        return getattr(__import__(_NUMBERS[name]), name)(content)  # the bounds keep a short text from taking long
    if name not in _DECODERS:
        raise ValueError("not an encoded value")
    return _DECODERS[name](content)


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
            reply = [None, encode(result, strict=False), encode(args, strict=False)]
        print(json.dumps(reply), file=replies)


def run_tests(stub: str, tests: str, name: str, modules: "list[str]") -> None:
    """Runs the tests, and sends their calls to the model's function in the other sandbox.

    `modules` are imported for them. Standard error ends with `passed <calls>`, or with `broken <why>` if the tests are
    at fault.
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
            stop(f"broken {error}, and only that can be passed to {name}")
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
        shown = space.get("check")
        space[name] = candidate
        space.update({module: __import__(module) for module in modules if module not in space})
        exec(compile(tests, "tests.py", "exec"), space)
        check: Callable | None = space.get("check")
        if check not in (None, shown, candidate):  # the function under test may have that name too
            check(candidate)
    except BaseException as error:
        if isinstance(error, NameError) and str(error):  # one that the function raised comes with no message
            stop(f"broken {error}. They run apart from the solution, and can use only its function {name}")
        stop("failed" if calls else f"broken {error!r}".replace("\n", " "))
    stop(f"passed {calls}")


def _exception(name: str) -> Exception:
    kind = getattr(builtins, name)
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
