"""Finds out that messages are far too long for a context, without tokenizing all of them."""

from collections.abc import Callable

from skyrl_gym.envs.base_text_env import ConversationType

_PIECE = 16_384  # characters


def overflows(messages: ConversationType, limit: int | None, count_tokens: Callable[[str], int]) -> bool:
    """Whether the messages' text alone has well over `limit` tokens. The cost depends on the limit, not on the text.

    False proves nothing: the text is then short enough to tokenize whole. The assistant's messages do not count,
    since a template may drop their thinking.
    """
    texts = []
    for content in (message.get("content") for message in messages if message.get("role") != "assistant"):
        parts = content if isinstance(content, list) else [{"text": content}]
        texts += [part["text"] for part in parts if isinstance(part, dict) and isinstance(part.get("text"), str)]
    if limit is None or sum(map(len, texts)) <= max(4 * limit, _PIECE):
        return False
    text, tokens = "".join(texts), 0
    for start in range(0, len(text), _PIECE):
        tokens += count_tokens(text[start : start + _PIECE])
        if tokens > 2 * limit + 16:  # room for the tokens that were cut in two, and for what a template trims
            return True
    return False
