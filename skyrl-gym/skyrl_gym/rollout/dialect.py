"""Finds out how a chat template wants messages spelled, and spells them so.

Templates differ in where they look for thinking, in the type of a call's arguments, and in the roles that they know.
Most leave out what they do not expect without an error, so each trait is found by rendering a small conversation.
"""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from skyrl_gym.envs.base_text_env import ConversationType, MessageType
from skyrl_gym.error import Error
from skyrl_gym.pictures import has_pictures
from skyrl_gym.rollout.messages import (
    MARK,
    THINKING_KEYS,
    as_call,
    normalized,
    with_calls_apart,
    with_calls_written,
    with_thinking_apart,
    without,
)
from skyrl_gym.thinking import MARKS, THINK, left_open, opened_by

type Tools = Sequence[dict[str, Any]] | None
type Render = Callable[[ConversationType, Tools, bool], str]  # the last: whether to add the next reply's header

QUESTION = {"role": "user", "content": "Question"}
REPLY = {"role": "assistant", "content": MARK}
CALL = {"role": "assistant", "content": "", "tool_calls": [as_call("probe", {"text": MARK}, "call00000")]}
TWO_CALLS = {**CALL, "tool_calls": [as_call("probe", {"text": "First"}, "call00001"), *CALL["tool_calls"]]}
RESULT = {"role": "tool", "name": "probe", "tool_call_id": "call00000", "content": "TheResult"}

_SCHEMA = {"type": "object", "properties": {"text": {"type": "string", "description": "Text."}}, "required": ["text"]}
_TOOLS = [{"type": "function", "function": {"name": "probe", "description": "Probes.", "parameters": _SCHEMA}}]


class Dialect:
    """The traits of one template. `source` is its text, and is empty if something else stands in for a template."""

    def __init__(self, render: Render, source: str) -> None:
        self._render, self.source = render, source
        self.marks = next((marks for marks in MARKS if marks.closing in source), THINK)

    def spell(self, messages: ConversationType) -> ConversationType:
        """The messages as this template takes them."""
        if not self.prompt:
            return messages
        turns: list[tuple[MessageType, ConversationType]] = []  # each message, and the tool results that follow it
        for message in map(normalized, messages):
            if message.get("role") == "tool" and turns:
                turns[-1][1].append(message)
            else:
                turns.append((message, []))
        spelled: ConversationType = []
        for message, results in turns:
            if message.get("role") == "assistant":
                message, results = _paired(self._read(message, answered=bool(results)), results, len(spelled))
                message = self._spell_reply(message)
            spelled += [message, *self._spell_results(results, called="tool_calls" in message)]
        return self._in_parts_if_wanted(spelled)

    def probe(self, *messages: MessageType, header: bool = False) -> str:
        """Renders a question and these messages, spelled for the template. It is empty if the template refuses."""
        try:
            return self._attempt(self.spell([QUESTION, *messages]), header)
        except Error:
            return ""

    @cached_property
    def prompt(self) -> str:
        """The rendering of a lone question. If there is none, nothing can be found out, and messages stay as given."""
        return self._try(header=True) if self.source else ""

    @cached_property
    def _wants_parts(self) -> bool:
        """Whether content must be a list of parts, as in the templates of some vision models."""
        with_text, with_parts = (self._attempt([one], True) for one in (QUESTION, _in_parts(QUESTION)))
        return QUESTION["content"] not in with_text and QUESTION["content"] in with_parts

    @cached_property
    def shows_system(self) -> bool:
        messages = [{"role": "system", "content": MARK}, QUESTION]
        return not self.prompt or MARK in self._attempt(self._in_parts_if_wanted(messages), True)

    @property
    def shows_calls(self) -> bool:
        return bool(self.prompt) and self._arguments_as_text is not None

    @cached_property
    def shows_several_calls(self) -> bool:
        first_alone = self._styled({**CALL, "tool_calls": TWO_CALLS["tool_calls"][:1]})
        return self.shows_calls and self._try(self._styled(TWO_CALLS)) not in ("", self._try(first_alone))

    @cached_property
    def written_call(self) -> str:
        """A call as the template writes it, through the end of its turn."""
        opening, call = self._try(REPLY).partition(MARK)[0], self._try(self._styled(CALL))
        return call[len(os.path.commonprefix([opening, call])) :] if self.shows_calls else ""

    @cached_property
    def thinking_key(self) -> str | None:
        """The key under which the template looks for a reply's thinking. Some show it only beside a call."""
        replies = [REPLY, *([self._styled(CALL)] if self.shows_calls else [])]
        shown = (key for key in THINKING_KEYS for one in replies if "Thought" in self._try({**one, key: "Thought"}))
        return next(shown, None)

    @cached_property
    def after_thinking(self) -> str:
        """What the template writes between a reply's thinking and its content. Empty if it does not show both."""
        between, mark, _ = self.probe({**REPLY, "reasoning_content": "Thought"}).partition("Thought")[2].partition(MARK)
        return between if mark else ""

    @cached_property
    def _strips_thinking(self) -> bool:
        """Whether the template takes thinking out of the content of even the last reply, as DeepSeek-R1's does."""
        return "Thought" not in self._try({**REPLY, "content": self.marks.around("Thought") + MARK})

    @cached_property
    def _gap(self) -> str:
        """The white space that the template adds between its prompt and a reply, which a sampled reply has already."""
        gap = self._try(REPLY).partition(MARK)[0].removeprefix(self.prompt)
        return gap if gap.isspace() else ""

    @cached_property
    def _arguments_as_text(self) -> bool | None:
        """Whether a call's arguments must be JSON text, and not a dict. None if the template shows neither."""
        silent, printed_dict = self._try(without(CALL, "tool_calls")), str({"text": MARK})
        for as_text, call in ((False, CALL), (True, _with_text_arguments(CALL))):
            if (rendering := self._try(call)) not in ("", silent) and printed_dict not in rendering:
                return as_text
        return None

    @cached_property
    def _takes_calls_as_text(self) -> bool:
        """Whether a call that is left in a reply's content gives the rendering that a parsed one does."""
        parsed = self._try(self._styled(CALL), RESULT, header=True)
        before, _, after = self._try(REPLY, RESULT, header=True).partition(MARK)
        if not after or not parsed.startswith(before) or not parsed.endswith(after):
            return False
        return parsed == self._try({**REPLY, "content": parsed[len(before) : -len(after)].strip()}, RESULT, header=True)

    @cached_property
    def _takes_thinking_and_content_with_calls(self) -> bool:
        return bool(self._try({**self._styled({**CALL, "content": "Text"}), str(self.thinking_key): "Thought"}))

    @cached_property
    def _wants_short_ids(self) -> bool:
        """Whether a call's id must have nine characters, as in Mistral's older templates."""
        call = self._styled({**CALL, "tool_calls": [as_call("probe", {}, "call_of_another_length")]})
        return self.shows_calls and not self._try(call)

    @cached_property
    def _shows_results(self) -> dict[bool, bool]:
        """Whether the template shows a tool's result, by whether the reply before it has a parsed call."""
        replies = {False: REPLY, True: self._styled(CALL)}
        return {called: RESULT["content"] in self._try(one, RESULT, header=True) for called, one in replies.items()}

    def _read(self, reply: MessageType, *, answered: bool) -> MessageType:
        """Takes out of a reply's content what this template wants apart. The rest stays as the model wrote it."""
        if self.thinking_key or answered and self._strips_thinking:
            reply = with_thinking_apart(reply)
        # With no result after it, bare JSON or a call in the middle of a sentence may be just text.
        text = str(reply["content"]).strip()
        is_call = answered or text.endswith(">") and not text.startswith("{")
        if is_call and self.shows_calls and not self._takes_calls_as_text:
            parsed = with_calls_apart(reply)
            return parsed if len(parsed.get("tool_calls", ())) == 1 or self.shows_several_calls else reply
        return reply

    def _spell_reply(self, reply: MessageType) -> MessageType:
        content, thinking = reply["content"], reply.get("reasoning_content")
        if not isinstance(content, str):
            return reply
        content, has_calls = content.removeprefix(self._gap), "tool_calls" in reply
        reply = without(reply, "reasoning_content") | {"content": content}
        if thinking and self.thinking_key is None:
            written = "" if self._strips_thinking else self.marks.around(thinking)
            reply["content"] = written + with_thinking_apart(reply)["content"]
        elif thinking and has_calls and content and not self._takes_thinking_and_content_with_calls:
            reply |= {"content": "", str(self.thinking_key): f"{thinking}\n{content}"}
        elif thinking:
            reply[str(self.thinking_key)] = thinking
        elif (marks := left_open(content)) and marks == opened_by(self.prompt):
            reply["content"] = self.prompt[self.prompt.rindex(marks.opening) :] + content
        if not has_calls:
            return reply
        if not self.shows_calls:
            return with_calls_written(reply)
        if (count := len(reply["tool_calls"])) > 1 and not self.shows_several_calls:
            raise Error(f"the chat template shows one tool call in a message, and this has {count}; split the message")
        calls = [{**call, "id": self._id(call["id"])} for call in reply["tool_calls"]]
        return self._styled({**reply, "tool_calls": calls})

    def _spell_results(self, results: ConversationType, *, called: bool) -> ConversationType:
        """Results that the template would refuse or leave out become one user message."""
        if not results:
            return []
        if self._shows_results[called]:
            return [one | {key: self._id(one[key]) for key in one.keys() & {"tool_call_id"}} for one in results]
        if has_pictures(results):
            opening, closing = ({"type": "text", "text": tag} for tag in ("<tool_response>", "</tool_response>\n"))
            parts = [part for one in results for part in (opening, *_in_parts(one)["content"], closing)]
            return [{"role": "user", "content": [*parts[:-1], closing | {"text": closing["text"].strip()}]}]
        lines = (f"<tool_response>{result['content']}</tool_response>" for result in results)
        return [{"role": "user", "content": "\n".join(lines)}]

    def _id(self, given: Any) -> Any:
        too_long = len(str(given)) != 9 and self._wants_short_ids
        return hashlib.sha256(str(given).encode()).hexdigest()[:9] if too_long else given

    def _styled(self, reply: MessageType) -> MessageType:
        return _with_text_arguments(reply) if self._arguments_as_text else reply

    def _try(self, *messages: MessageType, header: bool = False) -> str:
        return self._attempt(self._in_parts_if_wanted([QUESTION, *messages]), header)

    def _in_parts_if_wanted(self, messages: ConversationType) -> ConversationType:
        return [*map(_in_parts, messages)] if self._wants_parts else messages

    def _attempt(self, messages: ConversationType, header: bool) -> str:
        for tools in (_TOOLS, None):  # some templates show calls only if there are tools, and some refuse tools
            try:
                return self._render(messages, tools, header)
            except Error:
                continue
        return ""


def _paired(reply: MessageType, results: ConversationType, position: int) -> tuple[MessageType, ConversationType]:
    """Gives each call an id, and each result its call's id and name. Those without an id are paired in order."""
    if "tool_calls" not in reply:
        return reply, results
    answered = [result.get("tool_call_id") for result in results] + [None] * len(reply["tool_calls"])
    calls = [{"id": answered[at] or f"c{position:05}{at:03}", **call} for at, call in enumerate(reply["tool_calls"])]
    paired = []
    for at, result in enumerate(results):
        in_order = calls[min(at, len(calls) - 1)]
        call = next((call for call in calls if call["id"] == answered[at]), in_order)
        paired.append({"name": call["function"]["name"], "tool_call_id": call["id"], **result})
    return {**reply, "tool_calls": calls}, paired


def _with_text_arguments(reply: MessageType) -> MessageType:
    calls = []
    for call in reply["tool_calls"]:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        calls.append(as_call(name, text, call["id"]))
    return {**reply, "tool_calls": calls}


def _in_parts(message: MessageType) -> MessageType:
    content = message.get("content")
    return {**message, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else message
