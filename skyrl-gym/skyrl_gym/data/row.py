"""Defines `Row`, which is one task, and `RowStore`, a sequence of rows that need not fit in memory."""

import contextlib
import pickle
import tempfile
import threading
import weakref
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, overload

from skyrl_gym.envs.base_text_env import ConversationType
from skyrl_gym.error import DataError
from skyrl_gym.temporary import no_room

_IN_MEMORY = 64 * 2**20  # bytes


@dataclass(frozen=True)
class Row:
    prompt: ConversationType
    env_class: str | None  # a registered id, which overrides the config's
    extras: dict[str, Any]  # every other column
    origin: str  # such as "train.jsonl, line 7"
    is_text: bool = field(default=False, compare=False)  # whether the source has the prompt as text, not as messages


class RowStore(Sequence[Row]):
    """Keeps rows in a nameless temporary file. Each look-up gives a new copy, whatever became of the source since.

    Only bytes that this object pickled are ever unpickled.
    """

    def __init__(self, rows: Iterable[Row]) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._offsets = array("Q", [0])
        for row in rows:
            try:
                size = self._file.write(pickle.dumps((row.prompt, row.env_class, row.extras, row.origin, row.is_text)))
            except RecursionError:
                raise DataError(f"{row.origin}: the row is nested too deeply") from None
            except OSError as error:
                raise self._no_room(error) from None
            self._offsets.append(self._offsets[-1] + size)
        try:
            self._file.flush()
        except OSError as error:
            raise self._no_room(error) from None

    def _no_room(self, error: OSError) -> DataError:
        with contextlib.suppress(OSError):  # closing tries once more to write, and frees the space
            self._file.close()
        return DataError(no_room(f"data of over {_IN_MEMORY // 2**20} MiB", error))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    @overload
    def __getitem__(self, index: int) -> Row: ...

    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...

    def __getitem__(self, index: int | slice) -> Row | list[Row]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        position = range(len(self))[index]
        with self._lock:
            self._file.seek(self._offsets[position])
            stored = self._file.read(self._offsets[position + 1] - self._offsets[position])
        return Row(*pickle.loads(stored))

    def __reduce__(self) -> tuple[Any, ...]:
        return RowStore, (list(self),)
