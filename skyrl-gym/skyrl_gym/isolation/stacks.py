"""Says where a user's code is: where it raised, where it waits, or where its process froze or crashed."""

import re
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import Any

from skyrl_gym.error import Error

type Place = tuple[str, int | None, str]  # a frame's file, line and function

_PLUMBING = (str(Path(__file__).parent), str(Path(__file__).parents[1] / "rollout"), "<object ")
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


def describe(error: Exception) -> str:
    """Describes an error in one line, for a `Failure`.

    An error of ours gives its message. Any other also gives its type, and the place where it was raised.
    """
    try:
        message = str(error)
    except Exception:
        message = "(its message cannot be shown)"
    if isinstance(error, Error):
        return message
    frames = traceback.extract_tb(error.__traceback__)
    frames[:] = [frame for frame in frames if not frame.filename.startswith(_PLUMBING)] or frames
    where = "".join(f" ({Path(frame.filename).name}, line {frame.lineno})" for frame in frames[-1:])
    return f"{type(error).__name__}: {message}{where}"


def of_thread(frame: FrameType | None) -> str:
    """The stack that ends in this frame, from the point where a user's code was called."""
    places: list[Place] = []
    while frame is not None and not frame.f_code.co_name.startswith("_call_site"):
        places.append((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
        frame = frame.f_back
    return _one_line(reversed(places))


def of_coroutine(coroutine: Any) -> str:
    """The chain of coroutines that a suspended one waits for."""
    places: list[Place] = []
    while (frame := getattr(coroutine, "cr_frame", None)) is not None:
        places.append((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
        coroutine = coroutine.cr_await
    return _one_line(places)


def of_dump(text: str) -> tuple[int | None, str]:
    """Reads one thread's stack as `faulthandler` wrote it. Returns the remote object that it works for, and where."""
    places: list[Place] = []
    for file, line, function in _DUMPED_FRAME.findall(text):
        if owner := re.fullmatch(r"<object (\d+)>", file):
            return int(owner[1]), _one_line(reversed(places))
        places.append((file, int(line), function))
    return None, _one_line(reversed(places))


def _one_line(places: Iterable[Place]) -> str:
    """The frames, outermost first. A long stack loses its middle."""
    shown = [
        f"{name} ({Path(file).name}, line {line})" for file, line, name in places if not file.startswith(_PLUMBING)
    ]
    return " > ".join(shown if len(shown) <= 6 else [*shown[:3], "...", *shown[-2:]])
