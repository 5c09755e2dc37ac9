"""Finding tagged and fenced text in a reply, in time linear in its length."""

import re

from skyrl_gym.thinking import after_last_closing, ends_in_thinking, is_harmony, split_thinking

__all__ = ["after_thinking", "last_fenced", "last_tagged"]

_FENCE = re.compile(r"^[ \t]*+```++[^`\n]*+$|(?<!`)```++[ \t\r]*+$|```python[ \t\r]*+$", re.MULTILINE)


def after_thinking(reply: str) -> str:
    """What follows the last `</think>`, or another family's closing mark. The opening may have been the template's.

    A reply that ends while it is thinking has said nothing. Of a gpt-oss reply, it is the text outside the channel
    `analysis`.
    """
    if is_harmony(reply):
        return split_thinking(reply)[1]
    return "" if ends_in_thinking(reply) else after_last_closing(reply)


def last_tagged(reply: str, name: str) -> str | None:
    """The text inside the last complete `<name>...</name>`."""
    end = reply.rfind(f"</{name}>")
    start = reply.rfind(f"<{name}>", 0, max(end, 0))
    if start < 0:
        return None
    return reply[start + len(name) + 2 : reply.index(f"</{name}>", start)]


def last_fenced(reply: str) -> str | None:
    """The text inside the last complete Markdown code block."""
    found, start = None, None
    for fence in _FENCE.finditer(reply):
        if start is None:
            start = fence.end() + 1
        else:
            found, start = reply[start : fence.start()], None
    return found
