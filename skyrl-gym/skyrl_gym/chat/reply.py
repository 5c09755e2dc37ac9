"""Decodes a reply's tokens to text, and turns that text into an assistant's message."""

import json
import uuid
from collections.abc import Sequence
from typing import Any

from skyrl_gym.rollout import ChatFormat
from skyrl_gym.thinking import Marks, opened_by, settled, split_thinking, start_of
from skyrl_gym.tools import ToolCall
from skyrl_gym.tools.call_formats import typed
from skyrl_gym.tools.calls import split_calls, start_of_calls

_HEADER_TOKENS = 32  # at a prompt's end, which is enough to hold a mark that opens the thinking

type Tools = Sequence[dict[str, Any]]


def assistant_message(text: str, tools: Tools = (), opened: Marks | None = None) -> dict[str, Any]:
    """Turns a reply's text into an assistant's message, with any thinking and tool calls.

    The content is what comes between the thinking and the first call. If a call cannot be read, all calls stay text.
    `opened` are the marks of the thinking that the prompt has opened.
    """
    thinking, said = split_thinking(text, opened)
    content, calls = split_calls(said, tools) if tools else (said, [])
    message: dict[str, Any] = {"role": "assistant", "content": content}
    message |= {"reasoning_content": thinking} if thinking else {}
    if not calls:
        return message
    return message | {"content": content or None, "tool_calls": [_as_call(call, tools) for call in calls]}


class ReplyText:
    """Decodes a reply as its tokens arrive, for streaming.

    The text leaves out the token that ends the turn, and is cut before a stop string. Given the `prompt` of a chat, it
    also takes the thinking out of the content.
    """

    def __init__(
        self, chat: ChatFormat, stop: Sequence[str] = (), tools: Tools = (), prompt: Sequence[int] | None = None
    ) -> None:
        self._chat, self._stop, self._tools, self._is_chat = chat, stop, tools, prompt is not None
        self._opened = opened_by(chat.decode(prompt[-_HEADER_TOKENS:])) if prompt else None
        self._ids: list[int] = []
        self._text = ""
        self._given = {"content": 0, "reasoning_content": 0}  # characters
        self._context = self._decoded = 0  # a token's text can depend on those before it

    def add(self, ids: Sequence[int]) -> dict[str, str]:
        """Takes more tokens, and returns the new `content` and `reasoning_content` that are safe to send.

        It holds back half of a character, and anything that may turn out to be a stop string, a mark or a tool call.
        """
        self._ids += ids
        window = self._chat.reply_text(self._ids[self._context :])
        if not window.endswith("\ufffd") and self._ids and self._ids[-1] not in self._chat.end_ids:
            self._text += window[len(self._chat.decode(self._ids[self._context : self._decoded])) :]
            self._context, self._decoded = self._decoded, len(self._ids)
        certain = self._text[: min((start_of(self._text, stop) for stop in self._stop), default=None)]
        if not self._is_chat:
            return self._give({"content": certain})
        if self._chat._reads_by_schema:  # which reads only a whole reply
            return self._give({})
        thinking, said = split_thinking(settled(certain, self._opened), self._opened)
        content = said[: start_of_calls(said)].rstrip() if self._tools else said
        return self._give({"content": content, "reasoning_content": thinking})

    def finish(self, ids: Sequence[int] = ()) -> tuple[dict[str, str], dict[str, Any]]:
        """Takes the last tokens. Returns what `add` has not given, and the whole message."""
        ids = [*self._ids, *ids]
        text = self._chat.reply_text(ids)
        end = min((text.index(stop) for stop in self._stop if stop in text), default=None)
        if not self._is_chat:
            message = {"role": "assistant", "content": text[:end]}
        elif end is None and self._chat._reads_by_schema and (action := self._chat.action(ids, self._tools)) != text:
            message = assistant_message(action, self._tools)
        else:
            message = assistant_message(text[:end], self._tools, self._opened)
        return self._give(message), message

    def _give(self, message: dict[str, Any]) -> dict[str, str]:
        new = {key: (message.get(key) or "")[given:] for key, given in self._given.items()}
        self._given = {key: given + len(new[key]) for key, given in self._given.items()}
        return {key: text for key, text in new.items() if text or key == "content"}


def _as_call(call: ToolCall, tools: Tools) -> dict[str, Any]:
    schema = next((tool["function"].get("parameters") for tool in tools if tool["function"]["name"] == call.name), None)
    function = {"name": call.name, "arguments": json.dumps(typed(call.arguments, schema), ensure_ascii=False)}
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
