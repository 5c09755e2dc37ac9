"""Turns the pictures of a conversation into tokens, through a transformers processor.

A model has the same placeholder id for every picture, and prefix caches and trees tell sequences apart by their ids. So
here a picture's tokens have an id of their own, made from its content, and carry the picture wherever they go. Only
the call of a model turns them back. Code that forgot to would meet an id far outside any vocabulary, and fail.
"""

import functools
import itertools
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

from skyrl_gym.error import DataError, Error
from skyrl_gym.pictures.parts import Messages, split_pictures
from skyrl_gym.pictures.picture import Picture, read_picture

FIRST_PICTURE_ID = 2**62

_AROUND_SOURCE, _FOR_TYPED_MARK = (f"P{uuid.uuid4().hex}" for _ in range(2))
_PROCESSING = threading.Lock()  # a processor changes its tokenizer's settings on each call


class PictureToken(int):
    """Stands in each of a picture's places in a sequence. `ids` are the model's own for those places."""

    picture: Picture
    ids: tuple[int, ...]

    def __new__(cls, picture: Picture, ids: Sequence[int]) -> Self:
        token = super().__new__(cls, FIRST_PICTURE_ID + (int.from_bytes(picture.digest[:8]) >> 2))
        token.picture, token.ids = picture, tuple(ids)
        return token

    def __getnewargs__(self) -> Any:
        return self.picture, self.ids


def picture_spans(ids: Sequence[int]) -> Iterator[tuple[int, PictureToken]]:
    """Where each picture of a sequence starts, and its token."""
    at = 0 if len(ids) and max(ids) >= FIRST_PICTURE_ID else len(ids)
    while at < len(ids):
        if (token := ids[at]) < FIRST_PICTURE_ID:
            at += 1
        elif not isinstance(token, PictureToken):
            raise Error("a picture's tokens have lost their picture; keep the encoded ids in lists, as they are")
        elif list(ids[at : at + len(token.ids)]) != [token] * len(token.ids):
            raise Error("a sequence is cut in the middle of a picture")
        else:
            yield at, token
            at += len(token.ids)


def with_pictures(tokens: Sequence[PictureToken], ids: Sequence[int]) -> list[int]:
    """Gives ids that came as plain numbers their pictures back."""
    by_id = {int(token): token for token in tokens}
    return [by_id.get(each, each) for each in ids]


def model_ids(ids: Sequence[int]) -> list[int]:
    """The ids with the model's own in the places of pictures."""
    if not len(ids) or max(ids) < FIRST_PICTURE_ID:
        return list(ids)
    plain: list[int] = []
    for token, run in itertools.groupby(ids):
        plain += (own for _, own in zip(run, itertools.cycle(getattr(token, "ids", (token,))), strict=False))
    return plain


class _Expansion(NamedTuple):
    """What a processor writes for a picture: the ids from its first placeholder to its last, and the text around."""

    before: str
    ids: tuple[int, ...]
    after: str


class PictureFormat:
    """Writes and encodes pictures for one model. A `ChatFormat` uses the one that is its tokenizer's `picture_format`.

    `load` gives the processor, and is first called at the first picture. `placeholder_id` is the token whose embedding
    the model replaces. `options` go to the processor.
    """

    def __init__(
        self, load: Callable[[], Any], placeholder_id: int, options: dict[str, Any], *, fetch_urls: bool = False
    ) -> None:
        self._load, self._placeholder_id, self._options, self.fetch_urls = load, placeholder_id, options, fetch_urls
        self._expansions: dict[tuple[int, int], _Expansion] = {}  # by a picture's size

    @functools.cached_property
    def processor(self) -> Any:
        return self._load()

    def process(self, image: Any) -> Any:
        """The processor's tensors for one Pillow image alone, with its `input_ids`."""
        options = {"add_special_tokens": False, "return_mm_token_type_ids": True, **self._options}
        try:
            with _PROCESSING:
                return self.processor(text=[self._mark], images=[[image]], return_tensors="pt", **options)
        except (ValueError, TypeError, RuntimeError) as error:
            raise DataError(f"the processor refuses a picture of {image.width} by {image.height}: {error}") from error

    def span_in(self, ids: Sequence[int]) -> slice:
        """The part of `process`'s ids that a `PictureToken` stands for."""
        if not (places := [at for at, token in enumerate(ids) if token == self._placeholder_id]):
            raise Error("the model's processor writes no placeholder tokens for a picture")
        return slice(places[0], places[-1] + 1)

    def token(self, source: Any) -> PictureToken:
        picture = read_picture(source, fetch=self.fetch_urls)
        return PictureToken(picture, self._expansion(picture).ids)

    def render(self, messages: Messages, template: Callable[[Messages], str]) -> str:
        """Renders messages to a text that names each picture's source in its place, for `encode`."""
        bare, sources = split_pictures(messages)
        first, *others = template(_replaced(bare, self._mark, _FOR_TYPED_MARK)).split(self._mark)
        if len(others) != len(sources):
            raise Error(
                f"the chat template shows {len(others)} of {len(sources)} pictures; try them in a user's message"
            )
        names = (source if isinstance(source, str) else read_picture(source).url for source in sources)
        rest = (f"{_AROUND_SOURCE}{name}{_AROUND_SOURCE}{text}" for name, text in zip(names, others, strict=True))
        return "".join([first, *rest]).replace(_FOR_TYPED_MARK, self._mark)

    def encode(self, text: str, encode_text: Callable[[str], list[int]]) -> list[int]:
        """Encodes a text whole, with one placeholder for each picture, so that it splits as the processor's would."""
        if len(pieces := text.split(_AROUND_SOURCE)) == 1:
            return encode_text(text)
        placeholder = self.processor.tokenizer.convert_ids_to_tokens(self._placeholder_id)
        meanings: list[PictureToken | None] = []  # of each placeholder; None: someone typed it
        for at, piece in enumerate(pieces):
            if at % 2:
                meanings.append(token := self.token(piece))
                before, _, after = self._expansion(token.picture)
                pieces[at] = before + placeholder + after
            else:
                meanings += [None] * piece.count(placeholder)
        ids, following = list[int](), iter(meanings)
        for own in encode_text("".join(pieces)):
            meaning = next(following) if own == self._placeholder_id else None
            ids += [own] if meaning is None else [meaning] * len(meaning.ids)
        return ids

    def unexpanded(self, ids: Sequence[int]) -> list[int]:
        """The ids as they were before the processor wrote out each picture, for a server that runs its own."""
        tokenizer, plain, end = self.processor.tokenizer, list[int](), 0
        encode = functools.partial(tokenizer.encode, add_special_tokens=False)
        decode = functools.partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        for at, token in picture_spans(ids):
            plain += ids[end:at]
            before, _, after = self._expansion(token.picture)
            first, end = len(plain) - len(encode(before)), at + len(token.ids) + len(encode(after))
            # White space at either edge may have merged with its neighbour's into one token.
            left, right = decode(plain[first:]), decode(model_ids(ids[at + len(token.ids) : end]))
            plain[first:] = encode(left.removesuffix(before) + self._mark + right.removeprefix(after))
        return [*plain, *ids[end:]]

    @property
    def _mark(self) -> str:
        """What a chat template writes for a picture."""
        return str(self.processor.image_token)

    def _expansion(self, picture: Picture) -> _Expansion:
        if picture.size not in self._expansions:
            ids = self.process(picture.blank())["input_ids"][0].tolist()
            span, decode = self.span_in(ids), self.processor.tokenizer.decode
            before, after = (
                decode(part, clean_up_tokenization_spaces=False) for part in (ids[: span.start], ids[span.stop :])
            )
            self._expansions[picture.size] = _Expansion(before, tuple(ids[span]), after)
        return self._expansions[picture.size]


def _replaced(value: Any, old: str, new: str) -> Any:
    if isinstance(value, dict):
        return {key: _replaced(inner, old, new) for key, inner in value.items()}
    if isinstance(value, list):
        return [_replaced(inner, old, new) for inner in value]
    return value.replace(old, new) if isinstance(value, str) else value
