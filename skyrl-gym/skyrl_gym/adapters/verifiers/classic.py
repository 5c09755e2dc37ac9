"""Adapts a verifiers 0.3 environment, which defines `load_environment`.

The environment's own rollout code runs, with this adapter as its model client.
"""

import itertools
import json
import sys
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

import verifiers as vf
from verifiers.clients import Client
from verifiers.types import Response, ResponseMessage, ToolCall

from skyrl_gym.adapters.verifiers.driven import DrivenEnv, plain_message, share
from skyrl_gym.envs.base_text_env import ConversationType
from skyrl_gym.error import Error
from skyrl_gym.tools.calls import parse_tool_calls
from skyrl_gym.tools.counts import count_call


class ClassicEnv(DrivenEnv):
    @classmethod
    def generate_rows(cls, split: str, count: int | None, **arguments: Any) -> Iterator[dict[str, Any]]:
        env = cls._environment(arguments)
        training, evaluation = env.build_dataset(), env.build_eval_dataset()
        if training is None or evaluation is None:
            return itertools.islice(share(evaluation if training is None else training, split), count)
        return itertools.islice(training if split == "train" else evaluation, count)

    @classmethod
    def read_truth(cls, settings: Any, extras: Mapping[str, Any]) -> Any:
        return cls._environment(settings.model_extra)

    @classmethod
    def _environment(cls, arguments: Mapping[str, Any]) -> Any:
        def load() -> Any:
            # Its constructor takes over Ctrl-C and SIGTERM, which are the trainer's, and fails off the main thread.
            with mock.patch.object(sys.modules[vf.Environment.__module__], "signal"):
                return cls.module.load_environment(**arguments)

        return cls.loaded(arguments, load)

    async def play(self, prompt: ConversationType) -> float:
        row = {name: self.extras[name] for name in ("example_id", "answer", "info", "task") if name in self.extras}
        output = await self.truth.run_rollout({"example_id": 0, **row, "prompt": prompt}, _Policy(self), "policy", {})
        if error := output.get("error"):
            raise Error(f"the verifiers environment failed: {error.get('error_chain_repr') or error}")
        self.metrics = dict(output.get("metrics") or {})
        return output["reward"]


class _Policy(Client):
    def __init__(self, env: DrivenEnv) -> None:
        super().__init__(None)
        self._env = env
        self._shown: list[dict[str, Any]] = []

    async def get_response(self, prompt: list[Any], tools: list[Any] | None = None, **_: Any) -> Response:
        messages, shown = [plain_message(message) for message in prompt], len(self._shown)
        if messages[:shown] != self._shown:
            raise Error("the verifiers environment rewrites earlier messages, which this adapter cannot follow")
        self._shown = messages
        schemas = [tool.model_dump(exclude_none=True) for tool in tools or ()]
        reply = await self._env.ask(messages[shown + 1 if shown else 0 :], schemas)
        if reply is None:
            raise vf.OverlongPromptError()  # which ends the rollout and scores it
        calls = [
            # Arguments that are no JSON get the environment's own complaint.
            ToolCall(
                id=f"call_{self._env.turns}_{n}", name=call.name, arguments=call.error or json.dumps(call.arguments)
            )
            for n, call in enumerate(parse_tool_calls(reply) if tools else ())
        ]
        for call in calls:
            count_call(
                failed=call.name not in [schema["name"] for schema in schemas] or not call.arguments.startswith("{")
            )
        reason = "tool_calls" if calls else "stop"
        message = ResponseMessage(content=reply, tool_calls=calls or None, finish_reason=reason, is_truncated=False)
        return Response(id=f"turn_{self._env.turns}", created=0, model="policy", message=message)


# The rest of `Client` turns requests into some provider's format, and only its own `get_response` calls that.
_Policy.__abstractmethods__ = frozenset()
