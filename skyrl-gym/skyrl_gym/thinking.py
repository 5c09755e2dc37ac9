"""Tells a reply's thinking from the rest of it, in each model family's marks and in time linear in its length."""

import re
from typing import NamedTuple


class Marks(NamedTuple):
    """The marks around a family's thinking, and the white space that its models write beside them."""

    opening: str
    closing: str
    inside: str = ""
    after: str = ""

    def around(self, thinking: str) -> str:
        return f"{self.opening}{self.inside}{self.closed(thinking)}"

    def closed(self, thinking: str) -> str:
        return f"{thinking}{self.inside}{self.closing}{self.after}"


THINK = Marks("<think>", "</think>", "\n", "\n\n")
MARKS = (THINK, Marks("[THINK]", "[/THINK]"), Marks("<|channel>thought", "<channel|>", "\n"))  # Mistral's, Gemma's
_OPENINGS = {marks: re.compile("{0}(?<![\"'`]{0})".format(re.escape(marks.opening))) for marks in MARKS}

# gpt-oss writes a reply as several messages, each on a channel. OpenAI calls that format Harmony.
HARMONY_CALL = "<|channel|>commentary to="
_CHANNEL, _START = "<|channel|>", "<|start|>assistant"
_HARMONY_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_BEFORE_CHANNEL = re.compile(r"\s*+(?:<\|start\|>assistant)?\s*+(?:to=[^\s<]*+\s*+)?")


def is_harmony(reply: str) -> bool:
    return _after_recipient(reply).startswith(_CHANNEL)


def split_thinking(reply: str, opened: Marks | None = None) -> tuple[str | None, str]:
    """Splits a reply into the thinking that it starts with, if any, and the rest.

    `opened` are the marks whose opening the prompt ended with. Thinking that is never closed takes the whole reply.
    """
    if is_harmony(reply):
        return _split_harmony(reply)
    text = reply.lstrip()
    if (marks := opened or next((one for one in MARKS if text.startswith(one.opening)), None)) is None:
        return None, reply
    thinking, _, rest = text.removeprefix(marks.opening).partition(marks.closing)
    return thinking.strip(), rest.lstrip()


def opened_by(prompt: str) -> Marks | None:
    """The marks whose opening a prompt ends with, so that the reply starts in the middle of its thinking."""
    return next((marks for marks in MARKS if prompt.rstrip().endswith(marks.opening)), None)


def closes_thinking(prompt: str) -> bool:
    """Whether a prompt ends with a closing mark, which is how a template turns thinking off."""
    return prompt.rstrip().endswith(tuple(marks.closing for marks in MARKS))


def left_open(reply: str) -> Marks | None:
    """The marks that a reply closes without having opened them, which shows that its prompt did."""
    for marks in MARKS:
        before, closing, _ = reply.partition(marks.closing)
        if closing and marks.opening not in before:
            return marks
    return None


def ends_in_thinking(reply: str) -> Marks | None:
    """The marks that a reply opens and never closes. An opening mark right after a quote is only mentioned."""
    said = after_last_closing(reply)
    return next((marks for marks, opening in _OPENINGS.items() if opening.search(said)), None)


def after_last_closing(reply: str) -> str:
    return min((reply.rpartition(marks.closing)[2] for marks in MARKS), key=len)


def settled(reply: str, opened: Marks | None = None) -> str:
    """The start of an unfinished reply that `split_thinking` will read the same way however the reply goes on."""
    if is_harmony(reply):
        return reply[: min(start_of(reply, end, reply.rfind("<|message|>") + 1) for end in _HARMONY_ENDS)]
    text, openings = reply.lstrip(), (_START, "to=", *(marks.opening for marks in MARKS))
    if any(opening.startswith(text) for opening in openings) or _CHANNEL.startswith(_after_recipient(reply)):
        return ""
    if text.startswith(_START) and "to=".startswith(text.removeprefix(_START).lstrip()):
        return ""
    marks = opened or next((one for one in MARKS if text.startswith(one.opening)), None)
    return reply if marks is None or marks.closing in reply else reply[: start_of(reply, marks.closing)]


def start_of(text: str, mark: str, first: int = 0) -> int:
    """The index, from `first` on, where `mark` occurs, or where it may start once the text goes on."""
    if (found := text.find(mark, first)) >= 0:
        return found
    return next(at for at in range(max(len(text) - len(mark), first), len(text) + 1) if mark.startswith(text[at:]))


def _after_recipient(reply: str) -> str:
    header = _BEFORE_CHANNEL.match(reply)
    return reply[header.end() :] if header else reply


def _split_harmony(reply: str) -> tuple[str | None, str]:
    """Thinking is the channel `analysis`. The rest is the other messages' text, with `HARMONY_CALL` before a call."""
    thoughts, said = [], []
    for message in re.split("|".join(map(re.escape, _HARMONY_ENDS)), reply):
        header, mark, body = message.partition("<|message|>")
        if mark and (recipient := re.search(r"to=([^\s<]++)", header)):
            said.append(f"{HARMONY_CALL}{recipient[1]}<|message|>{body}")
        elif f"{_CHANNEL}analysis" in header:
            thoughts.append(body.strip())
        else:
            said.append(body)
    return "\n".join(filter(None, thoughts)) or None, "\n".join(filter(None, said))
