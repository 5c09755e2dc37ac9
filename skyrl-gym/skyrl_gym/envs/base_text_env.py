"""The base class of environments that talk in chat messages."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from math import fsum
from numbers import Real
from typing import Any, ClassVar, NotRequired, TypedDict

from skyrl_gym.core import Env
from skyrl_gym.error import DataError
from skyrl_gym.tools.calls import parse_tool_calls
from skyrl_gym.tools.core import ToolGroup
from skyrl_gym.tools.counts import count_call
from skyrl_gym.tools.ownership import note_use
from skyrl_gym.tools.running import result_message, run_tool_call

__all__ = ["BaseTextEnv", "BaseTextEnvStepOutput", "ConversationType", "MessageType", "ground_truth"]

MessageType = dict[str, Any]
ConversationType = list[MessageType]


class BaseTextEnvStepOutput(TypedDict):
    observations: ConversationType
    reward: float
    done: bool
    metadata: dict[str, Any]  # "success" says whether the task was solved
    postprocessed_action: NotRequired[str | None]  # stands for the action in later turns
    reward_parts: NotRequired[dict[str, float]]  # named terms of the reward, to be logged; they are not added to it


def ground_truth(extras: Mapping[str, Any]) -> Any:
    """The row's `reward_spec.ground_truth`, or `reward_model.ground_truth` as verl's files name it."""
    for column in ("reward_spec", "reward_model"):
        if isinstance(spec := extras.get(column), Mapping) and spec.get("ground_truth") is not None:
            return spec["ground_truth"]
    raise DataError(
        "the row has no ground truth: give it reward_spec.ground_truth or an 'answer' column, or map 'ground_truth' "
        f"to one of its columns ({', '.join(name for name in extras if name != 'max_turns') or 'it has no others'})"
    )


def default_aggregate_metrics(metrics: list[dict[str, Any]]) -> dict[str, float]:
    """The mean of each numeric metric, over the episodes that report it."""
    values = defaultdict(list)
    for episode in metrics:
        for key, value in episode.items():
            if isinstance(value, Real):
                values[key].append(float(value))
    return {key: fsum(numbers) / len(numbers) for key, numbers in values.items()}


class BaseTextEnv(Env[ConversationType, str]):
    """The base class of environments that talk in chat messages.

    An instance serves one trajectory. Subclasses take the keywords `env_config` and `extras`, and define `step`.
    """

    default_max_turns: ClassVar[int] = 1
    """What `extras["max_turns"]` holds when neither the generator nor the row gives one."""
    never_blocks: ClassVar[bool] = False
    """Promises that every method returns at once, so an episode needs no thread. Subclasses do not inherit it."""

    def __init__(self) -> None:
        self.turns = 0
        self.max_turns = 1
        self.init_tool_groups([])

    @classmethod
    def check_row(cls, env_config: Mapping[str, Any], extras: Mapping[str, Any]) -> None:
        """Raises `skyrl_gym.error.Error` if no episode could be played on this row with these settings.

        A trainer calls it on every row before it loads the model, so it must be cheap.
        """

    def get_metrics(self) -> dict[str, Any]:
        """Returns metrics about the finished episode."""
        return {}

    @staticmethod
    def aggregate_metrics(metrics: list[dict[str, Any]]) -> dict[str, Any]:
        """Joins the `get_metrics` of a batch's episodes. Trainers log the result as `environment/<key>`."""
        return default_aggregate_metrics(metrics)

    def init_tool_groups(self, tool_groups: Iterable[ToolGroup] = ()) -> None:
        self.tool_groups = list(tool_groups)
        vars(self).pop("tool_to_toolgroup", None)
        for group in self.tool_groups:
            note_use(group)

    @functools.cached_property
    def tool_to_toolgroup(self) -> dict[str, str]:
        """The name of each tool's group. It is found at first use, since a group may start a server to list them."""
        return {tool: name for group in self.tool_groups for tool, name in group.get_tool_to_group_mapping().items()}

    def get_tool_schemas(self) -> list[dict[str, Any]]:
        """The tools as chat templates take them. Return them from `init` as `info["tools"]` for native tool calling."""
        return [schema for group in self.tool_groups for schema in group.get_tool_schemas()]

    def run_tool_calls(self, action: str) -> ConversationType:
        """Runs the calls in a reply, tag-style or native, and gives a message for each result.

        The model's mistakes, such as an unknown tool or a missing argument, are results too.
        """
        calls = parse_tool_calls(action, self.get_tool_schemas())
        return [result_message(call, run_tool_call(self.tool_groups, call)) for call in calls]

    def _execute_tool(self, group_name: str, tool_name: str, tool_input: Iterable[Any]) -> Any:
        for group in self.tool_groups:
            if group.get_name() == group_name:
                return group.execute_tool(tool_name, *tool_input)
        count_call(failed=True)
        raise ValueError(f"no tool group '{group_name}'; there are {[group.get_name() for group in self.tool_groups]}")
