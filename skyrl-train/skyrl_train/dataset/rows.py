"""The rows of several sources as one sequence."""

import bisect
import functools
import hashlib
import itertools
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from skyrl_gym.data import Row, with_progress
from skyrl_gym.envs.base_text_env import ConversationType
from skyrl_gym.error import DataError
from skyrl_gym.pictures import fill_pictures, has_pictures, is_picture, stable_text
from skyrl_gym.rollout import ChatFormat
from skyrl_train.error import Error

logger = logging.getLogger(__name__)


class Rows(Sequence[Row]):
    """The rows of several sources, as one sequence. Making it reads every row once, and has the subclass check it."""

    def __init__(self, sources: Sequence[Sequence[Row]]) -> None:
        self._sources = sources
        self._starts = [0, *itertools.accumulate(map(len, sources))]
        self._kept: Sequence[int] = range(self._starts[-1])
        self._sees: bool | None = None  # whether the model takes pictures; None: the rows stay as they were read
        digest = hashlib.sha256()
        for row in with_progress(self, "checking"):
            self._check(row)
            digest.update(json.dumps([row.prompt, row.extras], default=stable_text).encode())
        self._digest, self._sees = digest.hexdigest()[:16], False

    @property
    def fingerprint(self) -> str:
        """Identifies the data. It changes with the rows' content and number, not with where they are stored."""
        return f"{self._digest}-{len(self)}"

    def __len__(self) -> int:
        return len(self._kept)

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Row:  # type: ignore[override]
        position = self._kept[index]
        source = bisect.bisect_right(self._starts, position) - 1
        return self._sources[source][position - self._starts[source]]

    def fit(self, chat: ChatFormat, max_prompt_length: int | None, room: int) -> None:
        """Leaves out the rows over `max_prompt_length`, and refuses any other that is over `room` tokens."""
        self._sees = hasattr(chat.tokenizer, "picture_format")
        if not self._sees:
            self.warn_of_unseen_pictures("the model takes none")
        lengths = _Lengths(functools.partial(self.longest, chat), chat, min(room, max_prompt_length or room))
        kept, dropped = [], []
        for position, row in zip(self._kept, with_progress(self, "measuring"), strict=True):
            length = max(lengths.if_over(messages, row) for messages in self.texts(row))
            if not length:
                kept.append(position)
            elif max_prompt_length is not None and length > max_prompt_length:
                dropped.append(row.origin)
            else:
                raise DataError(
                    f"{row.origin}: the row has {length} tokens, and the model and the limits allow {room}. "
                    f"Set trainer.max_prompt_length to at most that, to leave such rows out"
                )
        if dropped and not kept:
            raise DataError(f"every row is longer than trainer.max_prompt_length ({max_prompt_length} tokens)")
        if dropped:
            share = f"{len(dropped)} of {len(self)} rows"
            logger.warning("%s are over trainer.max_prompt_length and are left out; the first is %s", share, dropped[0])
            self._kept = kept

    def warn_of_unseen_pictures(self, reason: str) -> None:
        if len(self) and any(map(is_picture, _pictures_of(row := self[0]))) and not has_pictures(row.prompt):
            logger.warning("%s has a picture, which is left out: %s", row.origin, reason)

    def with_pictures(self, messages: ConversationType, row: Row) -> ConversationType:
        """The messages with the pictures of the row's column `images` or `image`, which may hold something else."""
        if self._sees is None:
            return messages
        given, placed = _pictures_of(row), has_pictures(messages)
        if not placed and not (self._sees and given and all(map(is_picture, given))):
            return messages
        try:
            return fill_pictures(messages, given, Path(row.origin.rpartition(", ")[0]).parent)
        except DataError as error:
            raise DataError(f"{row.origin}: {error}") from None

    def _check(self, row: Row) -> None:
        self.texts(row)

    def texts(self, row: Row) -> list[ConversationType]:
        """The conversations of a row that must fit the model."""
        return [row.prompt]

    def longest(self, chat: ChatFormat, messages: ConversationType) -> str:
        """The longest text that the model is given for one of `texts`."""
        return chat.render(messages)


def with_system_prompt(messages: ConversationType, text: str | None) -> ConversationType:
    if text is None:
        return messages
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    own = messages[0]["content"]
    content = f"{text}\n\n{own}" if isinstance(own, str) else [{"type": "text", "text": text}, *own]
    return [{**messages[0], "content": content}, *messages[1:]]


def _pictures_of(row: Row) -> list[Any]:
    given: Any = next((row.extras[name] for name in ("images", "image") if row.extras.get(name) is not None), [])
    return list(given) if isinstance(given, list | tuple) else [given]


class _Lengths:
    """Finds the rows that are too long, while tokenizing as few as it can.

    Tokenizing a million rows takes minutes. A token is at least a byte, so most are known to fit without that.
    """

    def __init__(self, render: Callable[[ConversationType], str], chat: ChatFormat, limit: int) -> None:
        self._render, self._chat, self._limit = render, chat, limit
        self._template_bytes: dict[tuple[str, ...], int] = {}  # what the template adds, by the messages' roles

    def if_over(self, messages: ConversationType, row: Row) -> int:
        """The length in tokens, or 0 if that is within the limit."""
        roles = tuple(message["role"] for message in messages)
        size = sum(len(str(value).encode()) for message in messages for value in message.values())
        fits = roles in self._template_bytes and size + self._template_bytes[roles] <= self._limit
        if fits and not has_pictures(messages):
            return 0
        try:
            length = len(self._chat.encode(text := self._render(messages)))
        except Error as error:
            raise DataError(f"{row.origin}: {error}") from error
        self._template_bytes[roles] = max(self._template_bytes.get(roles, 0), len(text.encode()) - size)
        return length if length > self._limit else 0
