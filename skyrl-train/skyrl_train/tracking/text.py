"""Keeping a model's or a user's text from acting on whatever shows it."""

import re

# Control characters but for tab and newline, the marks that reorder text, and halves of surrogate pairs.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    r"""Spells out what a terminal would obey: an escape becomes the four characters `\x1b`."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), str(text))


def shorten(text: str, most: int) -> str:
    """Leaves out the middle of a text that has more than so many characters."""
    if len(text) <= most:
        return text
    return f"{text[: most // 2]}\n[{len(text) - most // 2 * 2} characters left out]\n{text[-(most // 2) :]}"
