"""Finds the pictures in messages, as transformers and OpenAI write them, and brings them to one form.

That form is OpenAI's, `{"type": "image_url", "image_url": {"url": ...}}`, so messages stay plain JSON.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from skyrl_gym.error import DataError
from skyrl_gym.pictures.picture import WEB, is_pillow_image, read_picture

type Messages = list[dict[str, Any]]

_KINDS = ("image", "image_url", "input_image")
_PICTURE_NAME = re.compile(r"data:image/|https?://|.*\.(png|jpe?g|webp|gif|bmp|tiff?|avif|heic)$", re.IGNORECASE)
_IN_TEXT = "<image>"  # where many data sets mark a picture's place


def has_pictures(messages: Sequence[Mapping[str, Any]]) -> bool:
    return any(isinstance(content := one.get("content"), list) and any(map(_is_part, content)) for one in messages)


def is_picture(value: Any) -> bool:
    """Whether a row's cell holds a picture, and not, say, the name of a container's image."""
    if isinstance(value, Mapping):
        return bool(value.get("bytes") or value.get("path"))
    if isinstance(value, str | Path):
        return bool(_PICTURE_NAME.match(str(value)))
    return isinstance(value, bytes) or is_pillow_image(value) or hasattr(value, "__array_interface__")


def replace_pictures(messages: Messages, replacement: Callable[[Any, dict[str, Any]], dict[str, Any]]) -> Messages:
    """The messages with each picture's part replaced. `replacement` gets its source, or None, and the part."""

    def part_of(part: Any) -> Any:
        if isinstance(part, Mapping):  # Parquet gives each part the keys of all, and templates test for the key
            part = {key: value for key, value in part.items() if value is not None}
        return replacement(_source_of(part), part) if _is_part(part) else part

    return [{**one, "content": [*map(part_of, one["content"])]} if has_pictures([one]) else one for one in messages]


def inline_pictures(messages: Messages, *, fetch: bool = False) -> Messages:
    """The messages with each picture as a data URL, since a file may be overwritten before the episode ends.

    A web address stays, unless it may be fetched.
    """

    def inlined(source: Any, part: dict[str, Any]) -> dict[str, Any]:
        if source is None:
            raise DataError("a message has an image part with no picture in it")
        if not isinstance(source, str) or not source.startswith("data:" if fetch else ("data:", *WEB)):
            return as_part(read_picture(source, fetch=fetch).url)
        return part if part["type"] == "image_url" and isinstance(part.get("image_url"), dict) else as_part(source)

    return replace_pictures(messages, inlined)


def fill_pictures(messages: Messages, pictures: Sequence[Any], folder: Path) -> Messages:
    """Puts a row's `pictures` into its messages, and makes each picture's source a string.

    They go to the empty image parts, or else to as many `<image>` marks, or else before the first user's message. A
    relative path is looked for in `folder`, then in the working directory.
    """
    if pictures and not has_pictures(messages):
        messages = _with_places(messages, len(pictures))
    sources = split_pictures(messages)[1]
    if (places := sum(source is None for source in sources)) and places != len(pictures):
        raise DataError(f"the messages have places for {places} pictures, and the row has {len(pictures)}")
    given = iter(pictures)

    def filled(source: Any, part: dict[str, Any]) -> dict[str, Any]:
        source = _unwrapped(next(given)) if source is None else source
        if not isinstance(source, str | Path):
            return as_part(read_picture(source).url)
        if str(source).startswith(("data:", "file://", *WEB)):
            return part if part["type"] == "image_url" and isinstance(part.get("image_url"), dict) else as_part(source)
        return as_part(folder / source if (folder / source).is_file() else source)

    return replace_pictures(messages, filled)


def split_pictures(messages: Messages) -> tuple[Messages, list[Any]]:
    """The messages with bare image parts, as chat templates take them, and the pictures' sources in order."""
    sources: list[Any] = []

    def bare(source: Any, part: dict[str, Any]) -> dict[str, Any]:
        sources.append(source)
        return {"type": "image"}

    return replace_pictures(messages, bare), sources


def as_part(source: str | Path) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": str(source)}}


def _with_places(messages: Messages, count: int) -> Messages:
    def parts(message: dict[str, Any]) -> list[Any]:
        content = message.get("content") or ""
        return content if isinstance(content, list) else [{"type": "text", "text": content}]

    def at_marks(message: dict[str, Any]) -> dict[str, Any]:
        pieces = filter(None, re.split(f"({_IN_TEXT})", message["content"]))
        return {
            **message,
            "content": [{"type": "image"} if one == _IN_TEXT else {"type": "text", "text": one} for one in pieces],
        }

    marks = [one["content"].count(_IN_TEXT) if isinstance(one.get("content"), str) else 0 for one in messages]
    if sum(marks) == count:
        return [at_marks(one) if own else one for one, own in zip(messages, marks, strict=True)]
    if (at := next((at for at, one in enumerate(messages) if one["role"] == "user"), None)) is None:
        raise DataError("the row has pictures, and no user's message to put them in")
    first = {**messages[at], "content": [*[{"type": "image"}] * count, *parts(messages[at])]}
    return [*messages[:at], first, *messages[at + 1 :]]


def _is_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _KINDS


def _source_of(part: Mapping[str, Any]) -> Any:
    if "base64" in part:
        return f"data:;base64,{part['base64']}"
    return next((_unwrapped(part[key]) for key in ("image_url", "image", "url", "path") if key in part), None)


def _unwrapped(source: Any) -> Any:
    """Takes the source out of OpenAI's `{"url": ...}`, or of the `{"bytes": ..., "path": ...}` that datasets stores."""
    if not isinstance(source, Mapping):
        return source
    return source.get("url") or source.get("bytes") or source.get("path") or source
