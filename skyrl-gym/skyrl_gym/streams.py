"""Keeps a command going when nothing reads its output any more."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

__all__ = ["lasting_output"]


@contextlib.contextmanager
def lasting_output() -> Iterator[None]:
    """Within the block, what cannot be written to standard output or error is dropped, and raises nothing.

    Ctrl-C on `command | tee log` ends `tee` first, and the command still has its work to save.
    """
    streams = {name: _Lasting(stream) for name in ("stdout", "stderr") if (stream := getattr(sys, name)) is not None}
    for name, stream in streams.items():
        setattr(sys, name, stream)
    try:
        yield
    finally:
        for name, stream in streams.items():
            stream.flush()  # or the interpreter's own last flush would fail, and change the exit status
            if getattr(sys, name) is stream:
                setattr(sys, name, stream.inner)


class _Lasting:
    def __init__(self, inner: Any) -> None:
        self.inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def write(self, text: str) -> int:
        with self._dropping():
            self.inner.write(text)
        return len(text)

    def flush(self) -> None:
        with self._dropping():
            self.inner.flush()

    @contextlib.contextmanager
    def _dropping(self) -> Iterator[None]:
        try:
            yield
        except BlockingIOError:  # the reader is only slow
            return
        except OSError:  # a closed pipe, a terminal that has gone, or a full disk
            with contextlib.suppress(OSError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self.inner.fileno())
