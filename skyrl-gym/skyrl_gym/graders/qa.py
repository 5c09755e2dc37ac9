"""Grades short answers to questions by comparing them as SQuAD does (Rajpurkar et al., 2016)."""

import re
import unicodedata
from collections.abc import Iterable

from skyrl_gym.graders.number import MAX_ANSWER_LENGTH, parse_number

__all__ = ["qa_match"]

_NUMBER = re.compile(r"[-−]?\d[\d,]*(?:\.\d+)?")


def qa_match(answer: str, targets: str | Iterable[str]) -> bool:
    """Whether the answer is one of the targets, ignoring case, punctuation and articles. Numbers go by value."""
    if len(answer) > MAX_ANSWER_LENGTH or not (ours := _normal(answer)):
        return False
    return any(ours == _normal(target) for target in ([targets] if isinstance(targets, str) else targets))


def _normal(text: str) -> list[str]:
    def by_value(number: re.Match[str]) -> str:
        # Without this, dropping the punctuation would make 1.8 into 18 and -4 into 4.
        hyphen = number.start() > 0 and number.string[number.start() - 1].isalnum()
        value = parse_number(number[0].lstrip("-−") if hyphen else number[0])
        if value is None:
            return number[0].replace(",", " ")
        return f" {str(value).replace('-', 'minus').replace('/', 'over')} "

    text = _NUMBER.sub(by_value, unicodedata.normalize("NFKC", text).casefold())
    words = "".join(one for one in text if unicodedata.category(one)[0] != "P" and one not in "$`").split()
    # A target such as "A" or "!!!" would be left with nothing.
    return [word for word in words if word not in ("a", "an", "the")] or words or text.split()
