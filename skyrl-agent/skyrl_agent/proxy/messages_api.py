"""Anthropic's Messages API."""

import functools
import json
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, Field

from skyrl_agent.proxy.api import (
    Api,
    Body,
    Stored,
    chat_call,
    chat_content,
    chat_tool,
    named_event,
    new_id,
    refuse,
    validated,
)
from skyrl_agent.proxy.request import fields_beyond, pass_over
from skyrl_gym.chat import ApiError

_ERRORS = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 413: "request_too_large"}
_ERRORS |= {429: "rate_limit_error", 500: "api_error"}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# Claude Code starts its system prompt with a block that differs in every request.
_BILLING = "x-anthropic-billing-header"
_SIGNATURE = "unsigned"  # clients drop a thinking block that has none

_AS_BLOCKS = BeforeValidator(lambda given: [{"type": "text", "text": given}] if isinstance(given, str) else given)


class _Text(BaseModel):
    type: Literal["text"]
    text: str

    def part(self) -> Body:
        return {"type": "text", "text": self.text}


class _Source(BaseModel):
    type: Literal["base64", "url"]
    media_type: str = ""
    data: str = ""
    url: str = ""


class _Image(BaseModel):
    type: Literal["image"]
    source: _Source

    def part(self) -> Body:
        url = self.source.url or f"data:{self.source.media_type};base64,{self.source.data}"
        return {"type": "image_url", "image_url": {"url": url}}


class _Thinking(BaseModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _ToolUse(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Body


class _ToolResult(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[Annotated[_Text | _Image, Field(discriminator="type")]], _AS_BLOCKS] = []


type _Block = Annotated[_Text | _Image | _Thinking | _ToolUse | _ToolResult, Field(discriminator="type")]


class _Message(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[_Block], _AS_BLOCKS]

    @functools.cached_property
    def in_chat(self) -> list[Body]:
        return list(self._as_chat())

    def _as_chat(self) -> Iterator[Body]:
        parts = [block.part() for block in self.content if isinstance(block, _Text | _Image)]
        if self.role == "assistant":
            thinking = "".join(block.thinking for block in self.content if isinstance(block, _Thinking))
            calls = [chat_call(one.id, one.name, one.input) for one in self.content if isinstance(one, _ToolUse)]
            yield {"role": "assistant", "content": chat_content(parts), "reasoning": thinking, "tool_calls": calls}
            return
        results = [block for block in self.content if isinstance(block, _ToolResult)]
        for result in results:
            content = chat_content([block.part() for block in result.content])
            yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}
        if parts or not results:
            yield {"role": self.role, "content": chat_content(parts)}


class _Tool(BaseModel):
    name: str = ""
    description: str | None = None
    input_schema: Body | None = None  # Anthropic's own tools have none


class _ToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def as_chat(self) -> Any:
        return {"any": "required", "tool": {"function": {"name": self.name}}}.get(self.type, self.type)


class _OutputConfig(BaseModel):
    effort: str | None = None
    format: Body | None = None


class _Thread(BaseModel):
    """Asks the server to keep the conversation. The SDK's tool runner does so unless it is told not to."""

    type: Literal["create", "continue"]
    previous_message_id: str = ""


class _Request(BaseModel):
    model: str | None = None
    messages: Annotated[list[_Message], Field(min_length=1)]
    system: Annotated[list[_Text], _AS_BLOCKS] = []
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    stop_sequences: list[str] = []
    stream: bool = False
    tools: list[_Tool] = []
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: Body = {}
    thread: _Thread | None = None
    output_config: _OutputConfig = _OutputConfig()
    chat_template_kwargs: Body = {}


class MessagesApi(Api):
    path: ClassVar[str] = "messages"

    def __init__(self, given: Body, model: str, stored: Stored) -> None:
        super().__init__(given, model, stored)
        self._head = {"id": new_id("msg"), "type": "message", "role": "assistant", "model": model}
        self._blocks, self._open = 0, ""  # how many a stream has started, and the type of the unfinished one

    def as_chat(self, given: Body) -> Body:
        asked = self.stored.read(self.path, functools.partial(validated, _Request), given, "messages")
        refuse(given, "compaction")
        if asked.thread and asked.thread.type == "continue":
            earlier = self.recall(asked.thread.previous_message_id, "thread.previous_message_id")
            asked.system, asked.tools, asked.messages = earlier.system, earlier.tools, earlier.messages + asked.messages
        self._asked = asked
        if asked.messages[-1].role == "assistant":
            raise ApiError("the last message is the assistant's, and the proxy does not continue one", param="messages")
        pass_over(fields_beyond(given, _Request.model_fields) + fields_beyond(asked.thinking, ["type"], "thinking."))
        pass_over(f"tools.{tool.name}" for tool in asked.tools if tool.input_schema is None)
        system = chat_content([block.part() for block in asked.system if not block.text.startswith(_BILLING)])
        messages = [{"role": "system", "content": system}] if system else []
        messages += [one for message in asked.messages for one in message.in_chat]
        tools = [tool for tool in asked.tools if tool.input_schema is not None]
        thinks = {"enable_thinking": asked.thinking.get("type") != "disabled"} if asked.thinking else {}
        schema = asked.output_config.format
        return {
            "messages": messages,
            "max_tokens": asked.max_tokens,
            "stop": asked.stop_sequences,
            "stream": asked.stream,
            "tools": [chat_tool(tool.name, tool.description, tool.input_schema) for tool in tools],
            "tool_choice": asked.tool_choice.as_chat(),
            "parallel_tool_calls": not asked.tool_choice.disable_parallel_tool_use,
            "response_format": {"type": "json_schema", "json_schema": schema} if schema else None,
            "reasoning_effort": asked.output_config.effort,
            "chat_template_kwargs": thinks | asked.chat_template_kwargs,
        }

    def whole(self, completion: Body, stop: str | None) -> Body:
        message, blocks = completion["choices"][0]["message"], []
        if thinking := message.get("reasoning_content"):
            blocks.append({"type": "thinking", "thinking": thinking, "signature": _SIGNATURE})
        if message["content"]:
            blocks.append({"type": "text", "text": message["content"]})
        blocks += map(_tool_use, message.get("tool_calls", ()))
        if self._asked.thread:
            messages = [*self._asked.messages, _Message.model_validate({"role": "assistant", "content": blocks})]
            self.store(self._head["id"], self._asked.model_copy(update={"messages": messages}))
        return {**self._head, "content": blocks, **_ending(completion, stop), "usage": _usage(completion)}

    def opening(self, prompt_tokens: int) -> Iterator[bytes]:
        usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
        message: Body = {**self._head, "content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield named_event({"type": "message_start", "message": message})

    def chunk(self, chunk: Body) -> Iterator[bytes]:
        delta = chunk["choices"][0]["delta"]
        for key, kind, more in (("reasoning_content", "thinking", {"signature": ""}), ("content", "text", {})):
            if text := delta.get(key):
                if self._open != kind:
                    yield from self._start({"type": kind, kind: "", **more})
                yield self._delta({"type": f"{kind}_delta", kind: text})
        for call in delta.get("tool_calls", ()):
            yield from self._start(_tool_use(call) | {"input": {}})
            yield self._delta({"type": "input_json_delta", "partial_json": call["function"]["arguments"]})

    def closing(self, completion: Body, stop: str | None, of_chat: bytes) -> Iterator[bytes]:
        yield from self._stop()
        usage = self.whole(completion, stop)["usage"]  # which also stores the thread
        yield named_event({"type": "message_delta", "delta": _ending(completion, stop), "usage": usage})
        yield named_event({"type": "message_stop"})

    @staticmethod
    def error(error: ApiError) -> Body:
        # Anthropic's clients know a full context by these words.
        words = f"prompt is too long: {error}" if error.code == "context_length_exceeded" else str(error)
        kind = _ERRORS.get(error.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": words, "details": {"error_code": error.code}}}

    def error_event(self, error: ApiError) -> bytes:
        return named_event(self.error(error))

    def _start(self, block: Body) -> Iterator[bytes]:
        yield from self._stop()
        self._blocks, self._open = self._blocks + 1, block["type"]
        yield named_event({"type": "content_block_start", "index": self._blocks - 1, "content_block": block})

    def _delta(self, delta: Body) -> bytes:
        return named_event({"type": "content_block_delta", "index": self._blocks - 1, "delta": delta})

    def _stop(self) -> Iterator[bytes]:
        if self._open == "thinking":
            yield self._delta({"type": "signature_delta", "signature": _SIGNATURE})
        if self._open:
            yield named_event({"type": "content_block_stop", "index": self._blocks - 1})


def _tool_use(call: Body) -> Body:
    function = call["function"]
    return {"type": "tool_use", "id": call["id"], "name": function["name"], "input": json.loads(function["arguments"])}


def _ending(completion: Body, stop: str | None) -> Body:
    reason = _STOP_REASONS[completion["choices"][0]["finish_reason"]]
    if stop and reason == "end_turn":
        return {"stop_reason": "stop_sequence", "stop_sequence": stop}
    return {"stop_reason": reason, "stop_sequence": None}


def _usage(completion: Body) -> Body:
    usage = completion["usage"]
    return {"input_tokens": usage["prompt_tokens"], "output_tokens": usage["completion_tokens"]}
