"""The one form to which the proxy brings a request in any API: OpenAI's chat request, with what steers the reply."""

import functools
import json
import logging
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from skyrl_gym.chat import ChatRequest, Message
from skyrl_gym.tags import after_thinking

logger = logging.getLogger(__name__)

MAX_CHOICES = 64

# The trainer must know how each token was drawn, so the task file decides these.
_SAMPLING = {"temperature", "top_p", "top_k", "seed", "stop_token_ids", "ignore_eos"}
# litellm takes these for thinking too, and moves them out of the content.
_OTHER_THINKING = re.compile(r"\A\s*+<(?:budget:)?think(?:ing)?>.*?</(?:budget:)?thinking>", re.DOTALL)


class _Name(BaseModel):
    name: str


class _NamedTool(BaseModel):
    function: _Name


class _Schema(BaseModel):
    content: dict[str, Any] = Field(default={"type": "object"}, alias="schema")


class _Format(BaseModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _Schema = _Schema()


class ProxyMessage(Message):
    @functools.cached_property
    def essence(self) -> tuple[Any, ...]:
        """The message in a form in which histories can be compared.

        It leaves out what a program may change when it sends a reply back: the ids of tool calls, white space at the
        ends, and the thinking, wherever that is kept.
        """
        message = self.for_template()
        if isinstance(content := message["content"], str):
            is_reply = message["role"] == "assistant"
            content = (after_thinking(_OTHER_THINKING.sub("", content, 1)) if is_reply else content).strip()
        return message["role"], content, [call["function"] for call in message.get("tool_calls", ())]


class ProxyRequest(ChatRequest):
    messages: Annotated[list[ProxyMessage], Field(min_length=1)]  # type: ignore[assignment]
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    tool_choice: Literal["auto", "none", "required"] | _NamedTool = "auto"  # type: ignore[assignment]
    parallel_tool_calls: bool = True
    response_format: _Format = _Format()
    reasoning_effort: str | None = None

    @classmethod
    def read(cls, given: dict[str, Any]) -> Self:
        """Validates a chat request, and logs the fields that will have no effect."""
        request = cls.parse(given, lenient=True)
        pass_over(fields_beyond(given, cls.model_fields.keys() - _SAMPLING))
        return request

    @model_validator(mode="after")
    def _has_the_chosen_tool(self) -> Self:
        if self.must_call and not self.callable_tools:
            raise ValueError("tool_choice asks for a tool that is not among the tools")
        return self

    @property
    def offered_tools(self) -> list[dict[str, Any]]:
        return [] if self.tool_choice == "none" else self.tools

    @property
    def callable_tools(self) -> list[dict[str, Any]]:
        if not isinstance(self.tool_choice, _NamedTool):
            return self.offered_tools
        return [tool for tool in self.tools if tool["function"]["name"] == self.tool_choice.function.name]

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def answer_schema(self) -> dict[str, Any] | None:
        """The JSON schema that a reply must follow, unless it calls a tool."""
        return None if self.response_format.type == "text" else self.response_format.json_schema.content

    @property
    def format_instruction(self) -> str:
        schema = self.answer_schema
        return "" if schema is None else f"Answer in JSON with this schema: {json.dumps(schema, ensure_ascii=False)}"

    @property
    def template_kwargs(self) -> dict[str, Any]:
        effort = self.reasoning_effort
        asked = {"enable_thinking": False} if effort == "none" else {"reasoning_effort": effort} if effort else {}
        return asked | self.chat_template_kwargs

    def after(self, count: int) -> Self:
        """The request without its first messages."""
        return self.model_copy(update={"messages": self.messages[count:]})


def fields_beyond(given: Mapping[str, Any], known: Iterable[str], prefix: str = "") -> list[str]:
    return [prefix + name for name in given.keys() - known if given[name] not in (None, [], {})]


def pass_over(fields: Iterable[str]) -> None:
    for field in fields:
        _log_once(field[:100])


@functools.lru_cache(maxsize=1024)
def _log_once(field: str) -> None:
    logger.warning("the proxy passes over %r in requests; docs/agents.md lists what takes effect", field)
