"""The base class of the APIs that the proxy speaks. It is OpenAI's chat API, to and from which the others translate."""

import itertools
import json
import operator
import uuid
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from pydantic import BaseModel, ValidationError

from skyrl_agent.proxy.request import ProxyRequest
from skyrl_gym.chat import ApiError, event

STORED_REPLIES = 16  # that a request can name, in place of sending its history

type Body = dict[str, Any]


class Stored:
    """What the APIs keep between an episode's requests."""

    def __init__(self) -> None:
        self.replies: dict[str, Any] = {}
        self._histories: dict[str, tuple[list[Any], list[Any]]] = {}  # an API's last: as written, and as validated

    def read[Model](self, api: str, validate: Callable[[Body], Model], given: Body, key: str) -> Model:
        """Validates a request whose history is `given[key]`. What repeats the last request's is not validated again."""
        if not isinstance(written := given.get(key), list):
            return validate(given)
        earlier, known = self._histories.get(api, ([], []))
        same = sum(itertools.takewhile(bool, map(operator.eq, written, earlier)))
        request = validate(given | {key: known[:same] + written[same:]})
        self._histories[api] = earlier[:same] + written[same:], getattr(request, key)
        return request


class Api:
    """Serves one request: reads it, and writes the chat completion or its chunks in the client's format."""

    path: ClassVar[str] = "chat/completions"

    def __init__(self, given: Body, model: str, stored: Stored) -> None:
        self.model, self.stored = model, stored
        self.request = stored.read(Api.path, ProxyRequest.read, self.as_chat(given), "messages")

    def as_chat(self, given: Body) -> Body:
        return given

    def recall(self, reply_id: str, param: str) -> Any:
        """What was stored with an earlier reply."""
        if reply_id not in self.stored.replies:
            problem = f"{param} must name one of the last {STORED_REPLIES} stored replies"
            raise ApiError(problem, 404, param=param, code="thread_not_found")
        return self.stored.replies[reply_id]

    def store(self, reply_id: str, history: Any) -> None:
        (replies := self.stored.replies)[reply_id] = history
        if len(replies) > STORED_REPLIES:
            del replies[next(iter(replies))]

    def whole(self, completion: Body, stop: str | None) -> Body:
        """The response. `stop` is the stop string that ended the reply, if one did."""
        return completion

    def opening(self, prompt_tokens: int) -> Iterator[bytes]:
        """The events that start a stream."""
        yield from ()

    def chunk(self, chunk: Body) -> Iterator[bytes]:
        yield event(chunk)

    def closing(self, completion: Body, stop: str | None, of_chat: bytes) -> Iterator[bytes]:
        """The events that end a stream. `of_chat` are those of the chat API."""
        yield of_chat

    @staticmethod
    def error(error: ApiError) -> Body:
        return error.body()

    def error_event(self, error: ApiError) -> bytes:
        return event(error.body())


def validated[Model: BaseModel](model: type[Model], given: Body) -> Model:
    try:
        return model.model_validate({key: value for key, value in given.items() if value is not None})
    except ValidationError as error:
        raise ApiError.invalid(error) from None


def refuse(given: Body, *fields: str) -> None:
    """For fields without which the request would mean something else."""
    if field := next(filter(given.get, fields), None):
        raise ApiError(f"{field} is not supported", param=field, code="unsupported_parameter")


def named_event(body: Body) -> bytes:
    return b"event: " + body["type"].encode() + b"\n" + event(body)


def new_id(kind: str) -> str:
    return f"{kind}_{uuid.uuid4().hex[:24]}"


def chat_tool(name: str, description: str | None, parameters: Body | None) -> Body:
    described = {"description": description} if description else {}
    return {"type": "function", "function": {"name": name, **described, "parameters": parameters or {}}}


def chat_call(id: str, name: str, arguments: str | Body) -> Body:
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {"id": id, "type": "function", "function": {"name": name, "arguments": text}}


def chat_content(parts: list[Body]) -> str | list[Body]:
    """These APIs' text blocks are paragraphs, and not pieces of one."""
    return "\n".join(part["text"] for part in parts) if all("text" in part for part in parts) else parts
