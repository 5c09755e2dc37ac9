"""Rows for `sft` and `dpo`: conversations whose assistant messages are to be learnt."""

import contextlib
import json
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

from skyrl_gym.data import Row, with_progress
from skyrl_gym.envs.base_text_env import ConversationType, MessageType
from skyrl_gym.error import DataError, Error
from skyrl_gym.records import fold, read_records
from skyrl_gym.rollout import ChatFormat
from skyrl_gym.tags import after_thinking
from skyrl_train.dataset.given import FROM_PYTHON, not_here, read_source
from skyrl_train.dataset.rows import Rows, with_system_prompt

_PROMPTS = ("prompt", "question", "problem")
_COMPLETIONS = ("completion", "response", "answer")


class Conversation(NamedTuple):
    messages: ConversationType
    first: int  # the assistant's messages from this index on carry loss
    tools: Sequence[dict[str, Any]] | None


class Conversations(Rows):
    """The rows of an `sft` or `dpo` run.

    A row gives one conversation, or with `pairs` two: the chosen and the rejected.
    """

    def __init__(
        self,
        names: Iterable[str],
        columns: Mapping[str, str],
        *,
        pairs: bool,
        system_prompt: str | None = None,
        objects: Mapping[str, Any] | None = None,
    ) -> None:
        self._pairs, self._system_prompt, self._objects = pairs, system_prompt, objects or {}
        super().__init__([self._read(name, columns) for name in names])

    def of(self, row: Row) -> list[Conversation]:
        try:
            found = self._pair(row) if self._pairs else [self._demonstration(row)]
            for messages, first, _ in found:
                if not any(message["role"] == "assistant" for message in messages[max(first, 1) :]):
                    raise DataError(
                        "there is no assistant's message to learn. Give 'messages', or 'prompt' and 'completion'; "
                        "data.columns maps these names to your own"
                    )
        except DataError as error:
            raise DataError(f"{row.origin}: {error}") from None
        found = [each._replace(messages=self.with_pictures(each.messages, row)) for each in found]
        return found if self._system_prompt is None else [*map(self._with_system_prompt, found)]

    def fit(self, chat: ChatFormat, max_prompt_length: int | None, room: int) -> None:
        """Checks the rows' lengths as `Rows.fit` does, and refuses a reply that the template would lose a part of.

        Rendering every reply would take minutes, so it tries the first of each shape.
        """
        super().fit(chat, max_prompt_length, room)
        tried = set()
        for row in with_progress(self, "checking replies"):
            for messages, first, tools in self.of(row):
                for index in range(max(first, 1), len(messages)):
                    if messages[index]["role"] == "assistant" and (shape := _shape(messages[index])) not in tried:
                        tried.add(shape)
                        try:
                            chat.reply_ids(messages[: index + 1], tools)
                        except Error as error:
                            raise DataError(f"{row.origin}: {error}") from error

    def longest(self, chat: ChatFormat, messages: ConversationType) -> str:
        """A template may drop thinking from the history, so a reply after its own context can be the longest text."""
        texts = [chat.render(messages)]
        for index, message in enumerate(messages):
            if index and message["role"] == "assistant" and _may_think(message):
                texts.append(chat.render(messages[:index]) + chat.decode(chat.reply_ids(messages[: index + 1])))
        return max(texts, key=len)

    def texts(self, row: Row) -> list[ConversationType]:
        return [conversation.messages for conversation in self.of(row)]

    def _with_system_prompt(self, conversation: Conversation) -> Conversation:
        messages = with_system_prompt(conversation.messages, self._system_prompt)
        first = max(conversation.first, 1) + len(messages) - len(conversation.messages)
        return Conversation(messages, first, conversation.tools)

    def _read(self, name: str, columns: Mapping[str, str]) -> Sequence[Row]:
        """Reads one source's rows. The gym's reader wants a prompt, so this finds which column is to serve as that."""
        wanted = [*columns.values(), *_PROMPTS, "messages", "chosen"]
        if name in self._objects:
            record = self._objects[name][0]
        elif name.startswith(FROM_PYTHON):
            raise not_here(name)
        else:
            _, record = next(iter(read_records(name, wanted)), ("", {}))
        has = {fold(column): column for column in record} | dict(columns)
        mapping: dict[str, str] = {ours: has[ours] for ours in ("chosen", "rejected", "tools") if ours in has}
        prompt = next((has[usual] for usual in _PROMPTS if usual in has), None)
        completion = next((has[usual] for usual in _COMPLETIONS if usual in has), None)
        if self._pairs:
            if record and not {"chosen", "rejected"} <= has.keys():
                raise DataError(f"{name} needs the columns 'chosen' and 'rejected'; it has {list(record)}")
            prompt = prompt or has.get("chosen")
            mapping |= {"chosen_alone": has["chosen"]} if prompt and prompt == has.get("chosen") else {}
        elif "messages" in has and not ("completion" in has and prompt):
            prompt = has["messages"]
        elif completion is not None:
            mapping["completion"] = completion
        others = {ours: theirs for ours, theirs in columns.items() if ours != "messages"}
        return read_source(name, others | mapping | ({"prompt": prompt} if prompt else {}), self._objects)

    def _demonstration(self, row: Row) -> Conversation:
        if "completion" not in row.extras:
            return Conversation(row.prompt, 0, _tools(row))
        return Conversation([*row.prompt, *_replies(row, "completion")], len(row.prompt), _tools(row))

    def _pair(self, row: Row) -> list[Conversation]:
        chosen, rejected = _replies(row, "chosen"), _replies(row, "rejected")
        if chosen == rejected:
            raise DataError("'chosen' and 'rejected' are the same")
        if chosen[0]["role"] == rejected[0]["role"] == "assistant" and "chosen_alone" not in row.extras:
            return [
                Conversation([*row.prompt, *replies], len(row.prompt), _tools(row)) for replies in (chosen, rejected)
            ]
        shared = next((at for at, (a, b) in enumerate(zip(chosen, rejected, strict=False)) if a != b), len(chosen))
        if not shared:
            raise DataError("'chosen' and 'rejected' must follow a 'prompt', or be conversations that begin alike")
        return [Conversation(messages, shared, _tools(row)) for messages in (chosen, rejected)]


def _shape(reply: MessageType) -> tuple[Any, ...]:
    """What decides whether a template can show a reply: its keys, its kind of content, and if it has several calls."""
    content, calls = reply.get("content"), reply.get("tool_calls")
    if isinstance(content, list):
        kind: Any = frozenset(str(part.get("type")) for part in content if isinstance(part, dict))
    else:
        kind = "none" if not content else "text" if after_thinking(content) == content else "thinking"
    return frozenset(key for key in reply if reply[key]), kind, isinstance(calls, list) and len(calls) > 1


def _may_think(reply: MessageType) -> bool:
    keys, kind, _ = _shape(reply)
    return kind not in ("none", "text") or not keys <= {"role", "content", "tool_calls"}


def _replies(row: Row, column: str) -> ConversationType:
    value = row.extras.get(column)
    if isinstance(value, str) and value.lstrip().startswith('[{"'):  # a table's cell
        with contextlib.suppress(ValueError, RecursionError):
            value = parsed if _is_chat(parsed := json.loads(value)) else value
    if isinstance(value, str | int | float) and str(value).strip():
        return [{"role": "assistant", "content": str(value)}]
    if not _is_chat(value):
        raise DataError(
            f"'{column}' must be text, or messages with a 'role' and a 'content', not {reprlib.repr(value)}"
        )
    given = [{key: item for key, item in message.items() if item is not None} for message in value]
    return [{"content": "", **message, "role": message["role"].strip().lower()} for message in given]


def _is_chat(value: Any) -> TypeGuard[ConversationType]:
    def is_message(item: Any) -> bool:
        said = isinstance(item, dict) and (
            isinstance(item.get("content"), str | list) or item.get("tool_calls") or item.get("function_call")
        )
        return bool(said) and isinstance(item.get("role"), str)

    return isinstance(value, list) and bool(value) and all(map(is_message, value))


def _tools(row: Row) -> list[dict[str, Any]] | None:
    tools = row.extras.get("tools") or None
    if isinstance(tools, str):
        with contextlib.suppress(ValueError, RecursionError):
            tools = json.loads(tools)
    if not isinstance(tools, list | None):
        raise DataError(f"'tools' must be a list of JSON schemas, not {reprlib.repr(tools)}")
    return tools
