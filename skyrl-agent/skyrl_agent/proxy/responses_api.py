"""OpenAI's Responses API."""

import functools
import itertools
import json
import time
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

# A custom tool takes free text. The model is offered it as a function with one argument.
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_PARTS: dict[str, tuple[str, Body, Body]] = {
    "reasoning": ("reasoning_text", {}, {}),
    "message": ("output_text", {"annotations": []}, {"logprobs": []}),
}


class _Text(BaseModel):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str

    def part(self) -> Body:
        return {"type": "text", "text": self.text}


class _Image(BaseModel):
    type: Literal["input_image"]
    image_url: str

    def part(self) -> Body:
        return {"type": "image_url", "image_url": {"url": self.image_url}}


type _Content = Annotated[
    list[Annotated[_Text | _Image, Field(discriminator="type")]],
    BeforeValidator(lambda given: [{"type": "text", "text": given}] if isinstance(given, str) else given),
]


class _Message(BaseModel):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class _Reasoning(BaseModel):
    type: Literal["reasoning"]
    content: list[_Text] | None = None
    summary: list[_Text] = []


class _Call(BaseModel):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    arguments: str = "{}"
    input: str = ""

    def as_chat(self) -> Body:
        arguments = self.arguments if self.type == "function_call" else {"input": self.input}
        return chat_call(self.call_id, self.name, arguments)


class _Output(BaseModel):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: _Content


def _as_items(given: Any) -> Any:
    """Text stands for a user's message, and a message may leave out its type."""
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    return (
        [{"type": "message", **one} if isinstance(one, dict) else one for one in items]
        if type(items) is list
        else items
    )


type _Item = Annotated[_Message | _Reasoning | _Call | _Output, Field(discriminator="type")]


class _Tool(BaseModel):
    type: str
    name: str = ""
    description: str | None = None
    parameters: Body | None = None


class _NamedTool(BaseModel):
    type: Literal["function", "custom"]
    name: str


class _Request(BaseModel):
    model: str | None = None
    input: Annotated[list[_Item], BeforeValidator(_as_items)] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    stream: bool = False
    store: bool = True
    tools: list[_Tool] = []
    tool_choice: Literal["auto", "none", "required"] | _NamedTool = "auto"
    parallel_tool_calls: bool = True
    text: Body = {}
    reasoning: Body = {}
    chat_template_kwargs: Body = {}


class ResponsesApi(Api):
    path: ClassVar[str] = "responses"

    def __init__(self, given: Body, model: str, stored: Stored) -> None:
        self._asked = asked = stored.read(self.path, functools.partial(validated, _Request), given, "input")
        super().__init__(given, model, stored)
        self._head = {"id": new_id("resp"), "object": "response", "created_at": int(time.time()), "model": model}
        self._head |= asked.model_dump(include={"instructions", "previous_response_id", "parallel_tool_calls"})
        self._head |= {"tools": given.get("tools") or [], "tool_choice": given.get("tool_choice") or "auto"}
        self._output: list[Body] = []
        self._is_open, self._numbers = False, itertools.count()  # whether the last item may get more text

    def as_chat(self, given: Body) -> Body:
        asked, tools = self._asked, []
        refuse(given, "conversation", "prompt", "background")
        earlier = self.recall(asked.previous_response_id, "previous_response_id") if asked.previous_response_id else []
        self._history: list[_Item] = earlier + asked.input
        pass_over(fields_beyond(given, _Request.model_fields) + fields_beyond(asked.text, ["format"], "text."))
        pass_over(fields_beyond(asked.reasoning, ["effort"], "reasoning."))
        for tool in asked.tools:
            if tool.type in ("function", "custom"):
                schema = _FREE_TEXT if tool.type == "custom" else tool.parameters
                tools.append(chat_tool(tool.name, tool.description, schema))
            else:
                pass_over([f"tools.{tool.type}"])
        choice, form = asked.tool_choice, asked.text.get("format")
        return {
            "messages": _messages(asked.instructions, self._history),
            "max_tokens": asked.max_output_tokens,
            "stream": asked.stream,
            "tools": tools,
            "tool_choice": choice if isinstance(choice, str) else {"function": {"name": choice.name}},
            "parallel_tool_calls": asked.parallel_tool_calls,
            "response_format": {**form, "json_schema": form} if isinstance(form, dict) else form,
            "reasoning_effort": asked.reasoning.get("effort"),
            "chat_template_kwargs": asked.chat_template_kwargs,
        }

    def whole(self, completion: Body, stop: str | None) -> Body:
        list(self._add(completion["choices"][0]["message"]))  # the same items as in a stream, without their events
        list(self._close())
        return self._finished(completion)

    def opening(self, prompt_tokens: int) -> Iterator[bytes]:
        for kind in ("created", "in_progress"):
            yield self._event(kind, response={**self._head, "status": "in_progress", "output": []})

    def chunk(self, chunk: Body) -> Iterator[bytes]:
        return self._add(chunk["choices"][0]["delta"])

    def closing(self, completion: Body, stop: str | None, of_chat: bytes) -> Iterator[bytes]:
        yield from self._close()
        response = self._finished(completion)
        yield self._event(response["status"], response=response)

    def error_event(self, error: ApiError) -> bytes:
        problem = {"code": "server_error", "message": str(error)}
        return self._event("failed", response={**self._head, "status": "failed", "output": [], "error": problem})

    def _add(self, delta: Body) -> Iterator[bytes]:
        for key, kind in (("reasoning_content", "reasoning"), ("content", "message")):
            if text := delta.get(key):
                if not self._is_open or self._output[-1]["type"] != kind:
                    yield from self._open(kind)
                self._output[-1]["content"][0]["text"] += text
                yield self._of_part(f"{_PARTS[kind][0]}.delta", delta=text, **_PARTS[kind][2])
        for call in delta.get("tool_calls", ()):
            yield from self._close()
            yield from self._call(call["id"], **call["function"])

    def _open(self, kind: str) -> Iterator[bytes]:
        yield from self._close()
        item: Body = (
            {"id": new_id("msg"), "role": "assistant"} if kind == "message" else {"id": new_id("rs"), "summary": []}
        )
        self._output.append(item := item | {"type": kind, "status": "in_progress", "content": []})
        self._is_open = True
        yield self._of_item("output_item.added", item=item)
        item["content"].append(part := {"type": _PARTS[kind][0], "text": "", **_PARTS[kind][1]})
        yield self._of_part("content_part.added", part=part)

    def _close(self) -> Iterator[bytes]:
        if self._is_open:
            self._is_open, item = False, self._output[-1]
            item["status"], [part] = "completed", item["content"]
            yield self._of_part(f"{part['type']}.done", text=part["text"], **_PARTS[item["type"]][2])
            yield self._of_part("content_part.done", part=part)
            yield self._of_item("output_item.done", item=item)

    def _call(self, id: str, name: str, arguments: str) -> Iterator[bytes]:
        kind, key, text = "function_call", "arguments", arguments
        if any((tool.type, tool.name) == ("custom", name) for tool in self._asked.tools):
            kind, key, text = "custom_tool_call", "input", str(json.loads(arguments).get("input", ""))
        item = {"id": new_id("fc"), "type": kind, "call_id": id, "name": name, key: text, "status": "completed"}
        self._output.append(item)
        yield self._of_item("output_item.added", item=item | {key: "", "status": "in_progress"})
        yield self._of_item(f"{kind}_{key}.delta", item_id=item["id"], delta=text)
        yield self._of_item(f"{kind}_{key}.done", item_id=item["id"], **{key: text})
        yield self._of_item("output_item.done", item=item)

    def _finished(self, completion: Body) -> Body:
        """The finished response, which is stored for a later request to go on from."""
        if self._asked.store:
            self.store(str(self._head["id"]), self._history + validated(_Request, {"input": self._output}).input)
        counts = completion["usage"]
        ending: Body = {"status": "completed", "incomplete_details": None}
        usage = {
            "input_tokens": counts["prompt_tokens"],
            "output_tokens": counts["completion_tokens"],
            "total_tokens": counts["total_tokens"],
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        }
        if completion["choices"][0]["finish_reason"] == "length":
            ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return {**self._head, **ending, "error": None, "output": self._output, "usage": usage}

    def _event(self, kind: str, **fields: Any) -> bytes:
        return named_event({"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields})

    def _of_item(self, kind: str, **fields: Any) -> bytes:
        return self._event(kind, output_index=len(self._output) - 1, **fields)

    def _of_part(self, kind: str, **fields: Any) -> bytes:
        return self._of_item(kind, item_id=self._output[-1]["id"], content_index=0, **fields)


def _messages(instructions: str | None, items: list[_Item]) -> list[Body]:
    """Chat messages. A reply's items become one message, and so do the instructions at the start."""
    messages: list[Body] = [{"role": "system", "content": instructions}] if instructions else []
    for item in items:
        last: Body = messages[-1] if messages else {"role": None}
        if isinstance(item, _Output):
            content = chat_content([one.part() for one in item.output])
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
        elif isinstance(item, _Message) and item.role != "assistant":
            role, content = item.role.replace("developer", "system"), chat_content([one.part() for one in item.content])
            if role == last["role"] == "system" and isinstance(content, str) and isinstance(last["content"], str):
                last["content"] += f"\n\n{content}"
            else:
                messages.append({"role": role, "content": content})
        else:
            if last["role"] != "assistant" or not isinstance(item, _Call) and (last["content"] or last["tool_calls"]):
                messages.append(last := {"role": "assistant", "content": "", "tool_calls": []})
            if isinstance(item, _Call):
                last["tool_calls"].append(item.as_chat())
            elif isinstance(item, _Reasoning):
                last["reasoning"] = "\n".join(part.text for part in item.content or item.summary)
            else:
                last["content"] = chat_content([one.part() for one in item.content])
    return messages
