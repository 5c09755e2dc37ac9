"""Turns a written assistant message into the text that a sampler would have drawn for it.

A template renders history, which is not always what the model writes. It may strip thinking, and its prompt may open
the thinking or close it.
"""

from skyrl_gym.envs.base_text_env import ConversationType, MessageType
from skyrl_gym.error import Error
from skyrl_gym.rollout.dialect import REPLY, Dialect, Render, Tools
from skyrl_gym.rollout.messages import MARK, normalized, with_thinking_apart, without
from skyrl_gym.thinking import closes_thinking, opened_by

_LAST_WORDS = MARK[::-1]


def drawn_text(
    history: ConversationType, message: MessageType, tools: Tools, render: Render, dialect: Dialect
) -> tuple[str, bool]:
    """The text after the prompt, with all that the template writes after it, and whether thinking had to be left out.

    It raises `Error` if the template would lose anything else.
    """
    message = normalized(message)
    apart = with_thinking_apart(message)
    thinking, answer = apart.get("reasoning_content"), without(apart, "reasoning_content")
    _check(answer, dialect)
    # A template may render the history anew once a reply follows, so only what comes after the history is compared.
    last = normalized(history[-1])
    if isinstance(last["content"], str):
        history = [*history[:-1], {**last, "content": last["content"] + _LAST_WORDS}]

    def after_history(*reply: MessageType) -> str:
        return render([*history, *reply], tools, not reply).rpartition(_LAST_WORDS)[2]

    header = after_history()
    opened, closed = opened_by(header), closes_thinking(header)
    whole = after_history(answer if closed else message)
    text = whole.removeprefix(header)
    keeps_thinking = closed or not thinking or thinking in text and whole != after_history(answer)
    if not (whole.startswith(header) and keeps_thinking and (opened is None or opened.closing in text)):
        opening, whole = after_history(REPLY).partition(MARK)[0], after_history(answer)
        if not whole.startswith(opening):
            raise Error("the chat template renders the reply so that its start cannot be found")
        text = whole.removeprefix(opening)
        if opened:
            text = (thinking or "") + (dialect.after_thinking or opened.closed("")) + text
        elif thinking and not closed:
            text = dialect.marks.around(thinking) + text
    if "tool_calls" in answer and answer["content"].strip() not in text:
        raise Error("the chat template leaves out the 'content' of a message with 'tool_calls'; give only one of them")
    return text, closed and bool(thinking)


def _check(answer: MessageType, dialect: Dialect) -> None:
    if not isinstance(content := answer["content"], str):
        kinds = [part.get("type") if isinstance(part, dict) else part for part in content]
        raise Error(f"a reply's content must be text, or parts of text and thinking, and this has {kinds!r:.200}")
    if "tool_calls" in answer and not dialect.shows_calls:
        raise Error(
            "the chat template leaves out 'tool_calls'. Write the calls into 'content', "
            "or give a generator.chat_template that renders them"
        )
