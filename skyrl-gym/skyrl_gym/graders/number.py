"""Reads numbers from replies and ground truths, to compare them by exact value however they are written."""

import re
from decimal import Decimal
from fractions import Fraction

from skyrl_gym.tags import after_thinking

__all__ = ["final_number", "gold_number", "parse_number"]

MAX_ANSWER_LENGTH = 1000  # characters

_DECIMAL = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_NUMBER = re.compile(
    rf"(?P<before>\D*?)(?P<sign>-|\bminus |\bnegative )?[$€£¥₹ ]{{0,3}}"
    rf"(?:(?P<whole>\d+) (?=\d+/\d))?(?P<top>{_DECIMAL})(?:e(?P<exponent>[-+]?\d{{1,3}}))?"
    rf"(?: ?/ ?(?P<bottom>{_DECIMAL}))?(?: ?(?P<scale>hundred|thousand|million|billion|trillion)\b)?(?P<after>\D*)"
)
_SCALES = {None: 1, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_LATEX_FRACTION = re.compile(r"(\d?) ?\\[dt]?frac ?\{(-?[\d.,]+)\}\{([\d.,]+)\}")
_DECORATION = re.compile(r"\\(?:boxed|text|textbf|mathrm|mathbf|left|right)\b|\\[,!;()\[\]]|\\(?=[$% ])|[*_`{}]")
_SQUARED_UNIT = re.compile(r"(?<=[a-z])(?:\^[23]|[²³])")
# Beside a number, each of these makes it another value or one guess among several.
_CHANGES_VALUE = re.compile(r"[±∓^√π<>≤≥≠\\²³¼½¾⅓⅔]|\+ ?/? ?-|\+/|\b(?:or|not|pi|sqrt|squared|cubed|half)\b")
# As spreadsheets in other countries write numbers. Only a ground truth is read so: in a reply, 9,10 is two guesses.
_GROUPED_BY_SPACES = re.compile(r"-?\d{1,3}(?:[\s'’]\d{3})+(?:[.,]\d+)?")
_DECIMAL_COMMA = re.compile(r"-?(?:0,\d+|\d+,(?:\d\d?|\d{4,})|\d{1,3}(?:\.\d{3})+,\d+|\d{1,3}(?:\.\d{3}){2,})")
# A spreadsheet's error, and the two ways in which accountants write a negative number.
_NOT_PLAINLY_A_NUMBER = re.compile(r"#DIV/0!|Err:\d+|[$€£]?\([^()]*\)|[^-]*\d ?-")


def parse_number(text: str) -> Fraction | None:
    """The value of the one number that the text states, with any currency, units or emphasis around it.

    Text with no number, or with several, has no value.
    """
    if len(text) > MAX_ANSWER_LENGTH or re.search(r"\d[*_ ]*\*[*_ ]*\d", text):
        return None
    text = _LATEX_FRACTION.sub(r"\1 \2/\3", text.lower().replace("−", "-").replace("–", "-").replace("{,}", ","))
    text = " ".join(_SQUARED_UNIT.sub("", _DECORATION.sub("", text)).split())
    match = None if _CHANGES_VALUE.search(text) else _NUMBER.fullmatch(text)
    if match is None:
        return None
    top, bottom = (Fraction((match[part] or "1").replace(",", "")) for part in ("top", "bottom"))
    if bottom == 0:
        return None
    value = int(match["whole"] or 0) + top * Fraction(10) ** int(match["exponent"] or 0) / bottom
    return value * _SCALES[match["scale"]] * (-1 if match["sign"] else 1)


def final_number(reply: str) -> Fraction | None:
    """The number after the last `####` that follows the reply's thinking.

    A mark with no digit after it is a Markdown heading, and is passed over.
    """
    for part in reversed(after_thinking(reply).split("####")[1:]):
        line = part.lstrip("#").lstrip().partition("\n")[0]
        if re.search(r"\d", line):
            return parse_number(line.rstrip("# "))
    return None


def gold_number(truth: object) -> Fraction | None:
    """The value of a ground truth: a number, its text, or a worked solution that ends in `#### <number>`."""
    if isinstance(truth, bool) or not isinstance(truth, str | int | float | Decimal):
        return None
    text = str(truth).strip()
    if _NOT_PLAINLY_A_NUMBER.fullmatch(text):
        return None
    if _GROUPED_BY_SPACES.fullmatch(text):
        text = re.sub(r"[\s'’]", "", text).replace(",", ".")
    elif _DECIMAL_COMMA.fullmatch(text):
        text = text.replace(".", "").replace(",", ".")
    return final_number(text) if "####" in text else parse_number(text)
