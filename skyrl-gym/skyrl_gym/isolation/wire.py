"""The messages between a run and its workers: pickled tuples, each after its length.

Both ends are this same program, and they talk over a socket pair that no other process can connect to.

| To the worker | Means | Answer |
|---|---|---|
| `("load", key, recipe, sys.path)` | Import what a kind of object needs | `("loaded",)` |
| `("call", number, owner, key, method, arguments)` | Call the owner's method | `("answer", number, kind, value)` |
| `("cancel", owner)`, `("forget", owner)` | Cancel its call; drop the object | None |
| `("ping",)` | Show that the event loop runs | `("pong",)` |

An answer's kind is `result`, `error` or `late`. Unasked, a worker says `("stuck",)` once it holds a thread for good.
"""

import pickle
import struct
from typing import Any

MAX_RESULT_BYTES = 256 * 2**20
READ_BYTES = 2**16

_LENGTH = struct.Struct("!Q")


def encode(*message: Any) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(body)) + body


def take_messages(received: bytearray) -> list[tuple[Any, ...]]:
    """Removes the whole messages from the start of the buffer, and returns them."""
    messages, start = [], 0
    while len(received) - start >= _LENGTH.size:
        end = start + _LENGTH.size + _LENGTH.unpack_from(received, start)[0]
        if end > len(received):
            break
        messages.append(pickle.loads(received[start + _LENGTH.size : end]))
        start = end
    del received[:start]
    return messages
