"""Adapts an OpenEnv server to our interface, over its WebSocket protocol. Each episode is a session."""

import contextlib
import json
import time
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import PositiveFloat

from skyrl_gym.adapters.outside import read_seed, require, seeded_rows
from skyrl_gym.endpoint import MAX_RESPONSE_BYTES, check_url, get_json, is_loopback
from skyrl_gym.envs.base_text_env import BaseTextEnvStepOutput, ConversationType
from skyrl_gym.envs.task_env import TaskEnv, finish, stated_answer
from skyrl_gym.error import DataError, ServerError
from skyrl_gym.settings import Settings
from skyrl_gym.tools.call_formats import ToolCall
from skyrl_gym.tools.calls import parse_tool_calls
from skyrl_gym.tools.clipping import clip
from skyrl_gym.tools.counts import count_call

_WAIT_FOR_ROOM = 3.0  # seconds; a session that we closed takes the server a moment to free


class OpenEnvSettings(Settings):
    url: str  # such as http://127.0.0.1:8000
    timeout: PositiveFloat = 60.0  # seconds, for each message


class _Refused(ServerError):
    def __init__(self, data: Mapping[str, Any]) -> None:
        super().__init__(f"the OpenEnv server says: {data.get('message')}")
        self.data = data


class OpenEnv(TaskEnv):
    """An OpenEnv server with its tools, named by the setting `url` and reset with the row's `seed` and `reset`."""

    settings_class = OpenEnvSettings
    default_max_turns = 20
    _action_schemas: dict[str, dict[str, Any]] = {}
    socket: Any = None
    total = 0.0

    @classmethod
    def generate_rows(cls, split: str, count: int | None) -> Iterator[dict[str, Any]]:
        return seeded_rows(split, count, "You act in an environment. Each of your replies is your next action.")

    @classmethod
    def read_truth(cls, settings: Any, extras: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the arguments for the server's reset, from the row's `seed` and `reset`."""
        require("websockets", extra="openenv")
        if settings.url not in cls._action_schemas:
            schema = get_json(f"{settings.url.rstrip('/')}/schema", timeout=settings.timeout)
            if not isinstance(schema, dict) or not isinstance(schema.get("action"), dict):
                raise ServerError("the server's /schema has no action; is it an OpenEnv server?")
            cls._action_schemas[settings.url] = schema["action"]
        reset, seed = extras.get("reset") or {}, read_seed(extras)
        if not isinstance(reset, Mapping):
            raise DataError(f"the column 'reset' must be an object, not {reset!r:.100}")
        return {**reset} if seed is None else {"seed": seed, **reset}

    def init(self, prompt: ConversationType) -> tuple[ConversationType, dict[str, Any]]:
        first = self._open()
        listed = self._send("mcp", {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}).get("result") or {}
        self.tools = [_schema(tool) for tool in listed.get("tools", ())]
        schema = self._action_schemas[self.settings.url]
        fields = {name: field for name, field in schema.get("properties", {}).items() if name != "metadata"}
        needed = schema.get("required") or list(fields)
        self.text_field = needed[0] if len(needed) == 1 and fields[needed[0]].get("type") == "string" else None
        text = _observation_text(first)
        if not self.tools and self.text_field is None:
            text += f"\n\nReply with one JSON object that has these fields: {json.dumps(fields)}"
        return [*prompt, {"role": "user", "content": text.strip() or "Begin."}], {"tools": self.tools}

    def step(self, action: str) -> BaseTextEnvStepOutput:
        self.turns += 1
        result: dict[str, Any] = {}
        messages, reward = [], 0.0
        calls = parse_tool_calls(action, self.tools) if self.tools else []
        for call in calls:
            result, text = self._call_tool(call)
            messages.append({"role": "tool", "name": call.name, "content": text})
            reward += result.get("reward") or 0.0
            if result.get("done"):
                break
        if not self.tools:
            result, text = self._act(stated_answer(action, "action"))
            messages, reward = [{"role": "user", "content": text}], result.get("reward") or 0.0
        self.total += reward
        # With tools, a reply that calls none is the model's last word.
        if result.get("done") or not messages or self.turns >= self.max_turns:
            return finish(bool((result.get("metadata") or {}).get("success", self.total > 0)), reward)
        return {"observations": messages, "reward": reward, "done": False, "metadata": {"success": False}}

    def close(self) -> None:
        if self.socket is not None:
            with contextlib.suppress(Exception):  # the server may have gone first
                self.socket.send('{"type": "close"}')
            self.socket.close()
            self.socket = None

    def get_metrics(self) -> dict[str, Any]:
        return {"turns": self.turns}

    def _act(self, text: str) -> tuple[dict[str, Any], str]:
        try:
            action = {self.text_field: text} if self.text_field else dict(json.loads(text).items())
            result = self._send("step", action)
        except (ValueError, AttributeError, RecursionError):
            return {}, "Error: the action must be one JSON object."
        except _Refused as refused:
            if refused.data.get("code") != "VALIDATION_ERROR":
                raise
            return {}, clip(f"Error: {refused.data.get('errors') or refused.data.get('message')}")
        return result, _observation_text(result)

    def _call_tool(self, call: ToolCall) -> tuple[dict[str, Any], str]:
        if call.error is not None:
            count_call(failed=True)
            return {}, f"Error: {call.error}"
        result = self._send("step", {"type": "call_tool", "tool_name": call.name, "arguments": call.arguments})
        observation = result.get("observation") or {}
        error, value = observation.get("error"), observation.get("result")
        count_call(failed=bool(error or isinstance(value, dict) and value.get("is_error")))
        if error:
            return result, clip(f"Error: {error.get('message')}")
        if isinstance(value, dict) and isinstance(value.get("content"), list):  # an MCP result
            value = "\n".join(part.get("text", "") for part in value["content"])
        return result, clip(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))

    def _open(self) -> dict[str, Any]:
        from websockets import WebSocketException
        from websockets.sync.client import connect

        url = check_url(f"{self.settings.url.rstrip('/')}/ws")
        address, deadline = str(url).replace("http", "ws", 1), time.monotonic() + _WAIT_FOR_ROOM
        options: dict[str, Any] = {"max_size": MAX_RESPONSE_BYTES, "proxy": None if is_loopback(url) else True}
        while True:
            try:
                self.socket = connect(address, open_timeout=self.settings.timeout, **options).__enter__()
                return self._send("reset", self.truth)
            except (OSError, WebSocketException) as error:
                raise ServerError(f"cannot reach the OpenEnv server at {url.host}:{url.port}: {error}") from None
            except _Refused as refused:
                self.close()
                if refused.data.get("code") != "CAPACITY_REACHED":
                    raise
                if time.monotonic() > deadline:
                    raise ServerError(f"{refused} Give it a max_concurrent_envs of a batch's episodes") from None
                time.sleep(0.1)

    def _send(self, kind: str, data: Mapping[str, Any]) -> dict[str, Any]:
        from websockets import ConnectionClosed

        with contextlib.suppress(ConnectionClosed):  # a server that hung up may have said why
            self.socket.send(json.dumps({"type": kind, "data": data}))
        try:
            reply = json.loads(self.socket.recv(timeout=self.settings.timeout))
        except TimeoutError:
            raise ServerError(f"the OpenEnv server did not answer a {kind} in {self.settings.timeout:g} s") from None
        except (ConnectionClosed, ValueError) as error:
            raise ServerError(f"the OpenEnv server broke off a {kind}: {error}") from None
        if reply.get("type") == "error":
            raise _Refused(reply["data"])
        return reply["data"]


def _schema(tool: Mapping[str, Any]) -> dict[str, Any]:
    function = {"name": tool["name"], "description": tool.get("description") or ""}
    return {"type": "function", "function": {**function, "parameters": tool.get("inputSchema") or {}}}


def _observation_text(result: Mapping[str, Any]) -> str:
    """Turns an observation into text for the model: a lone text field as it is, and several fields as JSON.

    Metadata is left out. It is not meant for the model, and may hold the answer.
    """
    fields = {key: value for key, value in (result.get("observation") or {}).items() if key != "metadata"}
    values = [value for value in fields.values() if value is not None]
    if all(isinstance(value, str) for value in values) and len(values) <= 1:
        return "".join(values)
    return json.dumps(fields, ensure_ascii=False)
