"""What the built-in environments with tools share: call tools for some turns, then answer in a tag."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from skyrl_gym.envs.base_text_env import BaseTextEnvStepOutput, ConversationType
from skyrl_gym.envs.task_env import TaskEnv, finish, respond
from skyrl_gym.settings import Settings
from skyrl_gym.tags import after_thinking, last_tagged
from skyrl_gym.tools.calls import parse_tool_calls
from skyrl_gym.tools.core import ToolGroup
from skyrl_gym.tools.running import run_tool_call


class ToolSettings(Settings):
    tool_format: Literal["tags", "native"] = "tags"  # how the model is told to call tools


class ToolEnv(TaskEnv):
    """The base class of environments in which the model calls tools, then gives its answer in a tag.

    Only the model's own reply is searched for the answer, never what a tool returned.
    """

    default_max_turns = 5
    answer_tag: ClassVar[str] = "answer"
    result_tag: ClassVar[str] = "information"
    how_to_call: ClassVar[str] = ""
    how_to_answer: ClassVar[str] = ""
    unanswered_reward: ClassVar[float] = 0.0

    def __init__(self, env_config: Mapping[str, Any] | None = None, extras: Mapping[str, Any] | None = None) -> None:
        super().__init__(env_config, extras)
        self.init_tool_groups(self.make_tools(self.settings, self.truth))
        self.native = self.settings.tool_format == "native"
        self.instruction = f"{'Use the tools as you need.' if self.native else self.how_to_call} {self.how_to_answer}"
        self.instruction_marks = (f"<{self.answer_tag}>",)

    @classmethod
    def check_row(cls, env_config: Mapping[str, Any], extras: Mapping[str, Any]) -> None:
        cls(env_config, extras)

    @classmethod
    def make_tools(cls, settings: Any, truth: Any) -> list[ToolGroup]:
        return []

    def init(self, prompt: ConversationType) -> tuple[ConversationType, dict[str, Any]]:
        return super().init(prompt)[0], {"tools": self.get_tool_schemas()} if self.native else {}

    def step(self, action: str) -> BaseTextEnvStepOutput:
        self.turns += 1
        answer = last_tagged(after_thinking(action), self.answer_tag)
        if answer is not None:
            return self.grade(answer.strip())
        if self.turns >= self.max_turns:
            return finish(False, self.unanswered_reward)
        calls = parse_tool_calls(action, self.get_tool_schemas())
        if not calls:
            return respond(f"I found no tool call and no answer. {self.instruction}{self.reminder()}")
        results = [run_tool_call(self.tool_groups, call) + self.reminder() for call in calls]
        output = respond("\n".join(f"<{self.result_tag}>{result}</{self.result_tag}>" for result in results))
        if self.native and any(call.native for call in calls):
            pairs = zip(calls, results, strict=True)
            output["observations"] = [{"role": "tool", "name": call.name, "content": result} for call, result in pairs]
        return output

    def grade(self, answer: str) -> BaseTextEnvStepOutput:
        return finish(answer == self.truth)

    def reminder(self) -> str:
        return ""

    def get_metrics(self) -> dict[str, Any]:
        return {"turns": self.turns}
