"""The engine's end of its two pipes to the API process.

The queue is the source of truth; the pipes only save polling it.
"""

import json
import os
import sys
import threading
from collections.abc import Collection
from typing import Any


class Link:
    def __init__(self) -> None:
        self._out = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)  # whatever a library prints must not pass for a message
        self.orders: dict[str, Any] = json.loads(sys.stdin.buffer.readline())
        self._work = threading.Event()
        self._running: set[str] = set()
        threading.Thread(target=self._listen, daemon=True).start()

    def wait_for_work(self, seconds: float) -> bool:
        if woken := self._work.wait(seconds):
            self._work.clear()
        return woken

    def running(self, ids: Collection[str]) -> None:
        """Tells the API process which requests are running, and so are to blame if the engine dies now."""
        if set(ids) != self._running:
            self._running = set(ids)
            self.send(running=list(ids))

    def send(self, **message: Any) -> None:
        print(json.dumps(message), file=self._out, flush=True)

    def _listen(self) -> None:
        while os.read(0, 4096):
            self._work.set()
        os._exit(0)  # the API is gone, and nothing here needs saving
