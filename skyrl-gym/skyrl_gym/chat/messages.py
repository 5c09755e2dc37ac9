"""Converts OpenAI's messages and tools to those that a chat template takes."""

import json
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from skyrl_gym.envs.base_text_env import ConversationType, MessageType


class _Function(BaseModel):
    name: str = Field(min_length=1)
    arguments: str | dict[str, Any] = "{}"

    def for_template(self) -> dict[str, Any]:
        """Returns the function call in the form that a chat template takes.

        Templates take the arguments as an object. Arguments that are not one stay as the model wrote them.
        """
        try:
            arguments = json.loads(self.arguments) if isinstance(self.arguments, str) else self.arguments
        except (ValueError, RecursionError):
            arguments = None
        return {"name": self.name, "arguments": arguments if isinstance(arguments, dict) else self.arguments}


class _Call(BaseModel):
    id: str | None = None
    function: _Function


class _TextPart(BaseModel):
    type: Literal["text"]
    text: str


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_TextPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        return self

    def for_template(self) -> MessageType:
        content = "".join(part.text for part in self.content) if isinstance(self.content, list) else self.content
        message = {"role": "system" if self.role == "developer" else self.role, "content": content or ""}
        message |= self.model_dump(include={"name", "reasoning_content", "tool_call_id"}, exclude_none=True)
        calls = [{"id": call.id, "type": "function", "function": call.function.for_template()} for call in self.calls]
        return {**message, "tool_calls": calls} if calls else message

    @property
    def calls(self) -> list[_Call]:
        return self.tool_calls or []


def check_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Checks the form of a tool's schema. It is returned as it was written, since a template shows it to the model."""
    function = tool.get("function")
    if tool.get("type") != "function" or not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError('a tool has the form {"type": "function", "function": {"name": ..., "parameters": {...}}}')
    if not isinstance(function.get("parameters") or {}, dict):
        raise ValueError("a tool's parameters are a JSON schema")
    return tool


def with_calls_written(messages: ConversationType) -> ConversationType:
    """Writes each message's tool calls into its text, for a template that knows nothing of `tool_calls`.

    Each call appears as the model was asked to write it.
    """
    return [_written(message) if "tool_calls" in message else message for message in messages]


def _written(message: dict[str, Any]) -> MessageType:
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in message["tool_calls"]]
    lines = [message["content"], *(f"<tool_call>{call}</tool_call>" for call in calls)]
    return {"role": message["role"], "content": "\n".join(filter(None, lines))}
