"""An environment for questions that the model answers from a bundled encyclopedia."""

import random
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from skyrl_gym.envs.base_text_env import BaseTextEnvStepOutput, ConversationType
from skyrl_gym.envs.generated import invent, is_held_out, task
from skyrl_gym.envs.search import SearchEnv
from skyrl_gym.envs.tool_env import ToolSettings
from skyrl_gym.envs.wiki_search import atlas
from skyrl_gym.tools.core import ToolFailure, ToolGroup, tool
from skyrl_gym.tools.search import SearchToolGroup


class WikiSearchSettings(ToolSettings):
    topk: PositiveInt = 3
    found_reward: Annotated[float, Field(ge=0, lt=1)] = 0.0  # the share of the reward for bringing up the answer


class _Wiki(SearchToolGroup):
    @tool
    def read(self, title: str) -> str:
        """Returns the page with this title.

        Args:
            title: The name of a town or a river.
        """
        return atlas.pages().get(title.strip().lower()) or ToolFailure("Error: there is no page with that title.")


class WikiSearchEnv(SearchEnv):
    """A question about made-up places, with `<search>` and `<read>`, answered in `<answer>`."""

    settings_class = WikiSearchSettings
    how_to_call = "To search, write <search>your query</search>. To open a page, write <read>its title</read>."
    found = False

    @classmethod
    def generate_rows(
        cls,
        split: str,
        count: int | None,
        hops: Literal[1, 2] = 1,
        examples: Annotated[int, Field(ge=0, le=8)] = 0,
    ) -> Iterator[dict[str, Any]]:
        shown = [town for town in atlas.towns() if not is_held_out(town.name)][:examples]
        asked = [town for town in atlas.towns() if town not in shown]
        worked = [message for number, town in enumerate(shown) for message in _worked_example(town, hops, number)]

        def make(rng: random.Random) -> tuple[str, dict[str, Any]]:
            town = rng.choice(asked)
            question, targets = rng.choice(atlas.questions(town, hops))
            return town.name, task([*worked, {"role": "user", "content": question}], {"target": targets})

        return invent(make, split, count)

    @classmethod
    def make_tools(cls, settings: Any, truth: Any) -> list[ToolGroup]:
        return [_Wiki(topk=settings.topk, corpus=atlas.index())]

    def step(self, action: str) -> BaseTextEnvStepOutput:
        output = super().step(action)
        if output["metadata"]["success"]:
            output["reward"] -= self.settings.found_reward * self.found
        elif not self.found and any(self._shows_answer(one["content"]) for one in output["observations"]):
            self.found, output["reward"] = True, self.settings.found_reward
        return output

    def _shows_answer(self, text: str) -> bool:
        # Only in a page: an error message repeats what the model wrote.
        pages = re.findall(r"(?:^|>|Doc \d+: )(\w{1,30} is a [^\n<]*)", text)
        return any(
            page in atlas.pages().values() and re.search(rf"\b{re.escape(self.truth[0])}\b", page) for page in pages
        )

    def get_metrics(self) -> dict[str, Any]:
        return {"turns": self.turns, "found": self.found}


def _worked_example(town: atlas.Town, hops: int, number: int) -> ConversationType:
    questions = atlas.questions(town, hops)
    question, targets = questions[number % len(questions)]
    messages = [{"role": "user", "content": question}]
    for name in (town.name, town.river.name)[:hops]:
        messages.append({"role": "assistant", "content": f"<search>{name}</search>"})
        messages.append({"role": "user", "content": f"<information>Doc 1: {atlas.pages()[name.lower()]}</information>"})
    return [*messages, {"role": "assistant", "content": f"<answer>{targets[0]}</answer>"}]
