"""Converts OpenAI's messages and tools to those that a chat template takes."""

from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BaseModel, Field, model_validator

from skyrl_gym.envs.base_text_env import MessageType
from skyrl_gym.rollout.messages import THINKING_KEYS, normalized


class _Function(BaseModel):
    name: str = Field(min_length=1)
    arguments: str | dict[str, Any] = "{}"


class _Call(BaseModel):
    id: str | None = None
    function: _Function


class _TextPart(BaseModel):
    type: Literal["text"]
    text: str


class _Url(BaseModel):
    url: str = Field(pattern=r"^(data:|https?://)")  # never a path: a client may not read the server's files


class _PicturePart(BaseModel):
    type: Literal["image_url"]
    image_url: _Url


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Annotated[_TextPart | _PicturePart, Field(discriminator="type")]] | None = None
    name: str | None = None
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices(*THINKING_KEYS))
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        return self

    def for_template(self) -> MessageType:
        role = "system" if self.role == "developer" else self.role
        return normalized({**self.model_dump(exclude_none=True), "role": role})


def check_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Checks the form of a tool's schema. It is returned as it was written, since a template shows it to the model."""
    function = tool.get("function")
    if tool.get("type") != "function" or not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError('a tool has the form {"type": "function", "function": {"name": ..., "parameters": {...}}}')
    if not isinstance(function.get("parameters") or {}, dict):
        raise ValueError("a tool's parameters are a JSON schema")
    return tool
