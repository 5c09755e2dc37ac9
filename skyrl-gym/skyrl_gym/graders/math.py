"""Grades answers in LaTeX by comparing their values."""

import re

from skyrl_gym.error import GradingError
from skyrl_gym.graders.number import MAX_ANSWER_LENGTH, parse_number
from skyrl_gym.sandbox.workers import WorkerPool, WorkerTimeout
from skyrl_gym.tags import after_thinking

__all__ = ["final_answer", "math_equal"]

_workers = WorkerPool("skyrl_gym.graders.symbolic:equal")
_MARK = re.compile(r"\\(?:boxed|fbox) ?\{|answer[*_]{0,2} ?:", re.IGNORECASE)
# Narrower than `parse_number`, to which the x of 2x would be a unit.
_PLAIN_NUMBER = re.compile(r"\\?\$?-?\\?\$?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d*)?(?:/\d+)?\$?")
# math-verify would add up numbers in a row, and drop a second answer in \text as if it were a unit.
_HEDGE = re.compile(r"^[\d.]+(?: +[\d.]+)+$|[\d}] *\\(?:text|mbox|mathrm)\w*\{[^{}]*(?:(?<!\^)\d|\bnot\b)")
_UNITS = re.compile(
    r"(?<=[\d}$]) (?!or\b|and\b|not\b|pi\b|squared|cubed|factorial|\w+illion|thousand|hundred)[a-z]{3,}$"
)


def final_answer(reply: str) -> str | None:
    r"""The last answer that the reply states after its thinking, as `\boxed{...}` or on a line after `Answer:`."""
    reply, mark = after_thinking(reply), None
    for mark in _MARK.finditer(reply):  # noqa: B007
        pass
    if mark is None:
        return None
    if not mark[0].endswith("{"):
        line = reply[mark.end() :].lstrip("*_ \t\r\n").partition("\n")[0].strip()
        return line if 0 < len(line) <= MAX_ANSWER_LENGTH else None
    depth, rest = 1, reply[mark.end() : mark.end() + MAX_ANSWER_LENGTH + 1]
    for token in re.finditer(r"\\.|[{}]", rest):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            return rest[: token.start()].strip() or None
    return None


def math_equal(answer: str, gold: str | int | float, *, timeout: float = 10.0) -> bool:
    """Whether the two have the same value, exactly: 0.333 is not 1/3. It may be called on any thread.

    A comparison that takes more than `timeout` seconds is a `GradingError`.
    """
    if len(answer) > MAX_ANSWER_LENGTH:
        return False
    answer, gold = _bare(answer), _bare(
        re.sub(r"e([-+]\d+)$", r"*10^{\1}", str(gold)) if isinstance(gold, float) else str(gold)
    )
    if not answer or answer == gold:
        return bool(answer)
    if _HEDGE.search(answer) and not _HEDGE.search(gold):
        return False
    if _PLAIN_NUMBER.fullmatch(answer) and _PLAIN_NUMBER.fullmatch(gold):
        value = parse_number(answer)
        return value is not None and value == parse_number(gold)
    try:
        return _workers.call(answer, gold, timeout=timeout)
    except WorkerTimeout:
        raise GradingError(f"comparing {answer[:100]!r} with {gold[:100]!r} took more than {timeout:g} s") from None


def _bare(text: str) -> str:
    """Strips the emphasis, full stop, unit and math delimiters around an answer."""
    text = _UNITS.sub("", text.strip("*_` \t\r\n").removesuffix(".").strip("*_` "))
    for opening, closing in (("$$", "$$"), ("$", "$"), (r"\(", r"\)"), (r"\[", r"\]")):
        inner = text[len(opening) : -len(closing)]
        if text.startswith(opening) and text.endswith(closing) and opening not in inner:
            text = inner.strip()
    return text.replace("−", "-").replace("±", r"\pm ").replace("{,}", ",").replace(r",\!", ",")
