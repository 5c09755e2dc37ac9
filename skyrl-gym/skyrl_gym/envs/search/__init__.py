"""An environment for questions that the model answers by searching."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import PositiveFloat, PositiveInt

from skyrl_gym.envs.base_text_env import BaseTextEnvStepOutput, ground_truth
from skyrl_gym.envs.task_env import finish, unusable_truth
from skyrl_gym.envs.tool_env import ToolEnv, ToolSettings
from skyrl_gym.graders.qa import qa_match
from skyrl_gym.records.csv_file import structured
from skyrl_gym.tools.core import ToolGroup
from skyrl_gym.tools.search import SearchToolGroup


class SearchSettings(ToolSettings):
    corpus: str | None = None
    search_url: str | None = None
    topk: PositiveInt = 3
    timeout: PositiveFloat = 30.0  # seconds, for each request to the server
    log_requests: bool = True

    def search_tools(self) -> SearchToolGroup:
        return SearchToolGroup(self.search_url, self.topk, self.timeout, self.log_requests, corpus=self.corpus)


class SearchEnv(ToolEnv):
    """A question, with `<search>` over a corpus or a retrieval server, answered in `<answer>`."""

    settings_class: ClassVar[type[ToolSettings]] = SearchSettings
    how_to_call = "To search, write <search>your query</search> and wait for the results."
    how_to_answer = "Give your final answer, in as few words as you can, as <answer>your answer</answer>."

    @classmethod
    def read_truth(cls, settings: Any, extras: Mapping[str, Any]) -> list[str]:
        truth = written = ground_truth(extras)
        if isinstance(spelled := structured(truth), dict | list) and spelled:  # as a table's cell holds a list
            truth = spelled
        targets = truth.get("target") if isinstance(truth, Mapping) else truth
        targets = targets if isinstance(targets, list | tuple) else [targets]
        usable = [str(one) for one in targets if isinstance(one, str | int | float) and one == one and str(one).strip()]
        if not usable:
            raise unusable_truth(written, "an answer, a list of answers, or an object with those as 'target'")
        return usable

    @classmethod
    def make_tools(cls, settings: Any, truth: Any) -> list[ToolGroup]:
        return [settings.search_tools()]

    def grade(self, answer: str) -> BaseTextEnvStepOutput:
        return finish(qa_match(answer, self.truth))

    def reference_actions(self) -> list[str]:
        return [f"<answer>{self.truth[0]}</answer>"]
