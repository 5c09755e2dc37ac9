"""Keeping a tool's result short enough for a context."""

MAX_RESULT_CHARACTERS = 10_000


def clip(text: str, limit: int = MAX_RESULT_CHARACTERS) -> str:
    """Shortens a long text by cutting out its middle.

    It keeps the start, and the end, where a traceback has its point.
    """
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[{len(text) - limit // 2 * 2} characters left out]\n{text[-(limit // 2) :]}"
