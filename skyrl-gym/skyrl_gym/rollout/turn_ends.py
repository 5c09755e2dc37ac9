"""Finds the tokens that end the assistant's turn in a chat template, and joins a reply to what follows with one."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any

from skyrl_gym.rollout.dialect import CALL, QUESTION, REPLY, RESULT, TWO_CALLS, Dialect
from skyrl_gym.rollout.messages import MARK

# Llama 3 ends calls with it, and its template writes it only if it is given `builtin_tools`.
_END_OF_MESSAGE = "<|eom_id|>"


class TurnEnds:
    """The tokens at which sampling stops: the `declared` ones, such as the tokenizer's EOS, and the template's.

    A base model's EOS often is not the token that its template ends a turn with. Only a token that was added to the
    vocabulary counts as the template's, so that no ordinary text ends a turn.
    """

    def __init__(self, tokenizer: Any, dialect: Dialect, declared: Collection[int]) -> None:
        self._tokenizer, self._dialect = tokenizer, dialect
        added = tokenizer.get_added_vocab() if dialect.prompt else {}
        self._added = {*added.values(), *declared}
        self.ids = set(declared)
        self.of_reply: int | None = None  # what the template writes after a reply that a user answers
        self.of_call: int | None = None  # and after a call that a result answers
        self.ends_calls = False  # whether it writes an end after a lone call at all
        self._closing: int | None = None  # what it writes after the last reply
        if dialect.prompt:
            self._find_reply_ends()
        if dialect.shows_calls:
            self._find_call_end()
        if _END_OF_MESSAGE in added and _END_OF_MESSAGE in dialect.source:
            self.ids.add(added[_END_OF_MESSAGE])

    def joined(self, sampled: int, after: list[int]) -> list[int]:
        """What follows the text of a reply that ended with `sampled`, given what the template puts `after` it.

        A turn has one end. The sampled one stays if the template's only closes the turn. If the template's says what
        comes next, as GLM's `<|user|>` and `<|observation|>` do, it takes the sampled one's place.
        """
        marks = self._leading_marks(after)
        if (end := next((token for token in marks if token in self.ids), None)) is None:
            return after if marks else [sampled, *after]
        stays = end == self._closing and sampled != self.of_call
        return [sampled if stays else end, *after[after.index(end) + 1 :]]

    def through_end(self, ids: list[int], *, calls: bool) -> list[int]:
        """Cuts the template's rendering of a last reply after the token at which sampling would stop, or adds that."""
        ends = [at for at, token in enumerate(ids) if token in self.ids]
        if not ends:
            choices = (self.of_call if calls else None, self.of_reply, self._tokenizer.eos_token_id)
            return ids + [end for end in choices if end is not None][:1]
        while len(ends) > 1 and not self._tokenizer.decode(ids[ends[-2] + 1 : ends[-1]]).strip():
            ends.pop()  # some templates write the EOS after the turn's own end
        return ids[: ends[-1] + 1]

    def _find_reply_ends(self) -> None:
        probe = self._dialect.probe
        # gpt-oss ends its thinking with the token that also ends a past reply, and sampling must go on there.
        inside = self._encode(self._dialect.after_thinking)

        def end_in(rendering: str) -> int | None:
            marks = self._leading_marks(self._after_mark(rendering))
            declared = [token for token in marks if token in self.ids]
            return next(iter(declared or [token for token in marks if token not in inside]), None)

        self.of_reply = end_in(probe(REPLY, QUESTION, header=True))
        self.ids |= {self.of_reply} if self.of_reply is not None else set()
        self._closing = end_in(probe(REPLY))
        self.ids |= {self._closing} if self._closing is not None else set()

    def _find_call_end(self) -> None:
        probe = self._dialect.probe
        calls = TWO_CALLS if self._dialect.shows_several_calls else CALL
        last, answered = self._after_mark(probe(calls)), self._after_mark(
            probe(calls, RESULT).partition(RESULT["content"])[0]
        )
        known = [token for token in answered if token in self.ids]
        if known:
            candidates = known
        elif self._closing is None:  # no turn is closed, so the result's header ends it
            candidates = self._leading_marks(answered[len(last) :]) if self.of_reply is not None else []
        else:
            candidates = self._leading_marks(last[::-1])
        if candidates:
            self.of_call = candidates[0]
            self.ids.add(self.of_call)
            self.ends_calls = self.of_call in self._after_mark(probe(CALL, RESULT).partition(RESULT["content"])[0])

    def _leading_marks(self, ids: Sequence[int]) -> list[int]:
        """The added tokens that `ids` start with, leaving out white space."""

        def is_blank(token: int) -> bool:
            return not self._tokenizer.decode([token]).strip()

        run = itertools.takewhile(lambda token: token in self._added or is_blank(token), ids)
        return [token for token in run if token in self.ids or not is_blank(token)]

    def _after_mark(self, rendering: str) -> list[int]:
        _, mark, after = rendering.rpartition(MARK)
        return self._encode(after) if mark else []

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)
