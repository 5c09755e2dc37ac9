"""An environment in which the model writes text backwards."""

import random
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from skyrl_gym.envs.base_text_env import BaseTextEnvStepOutput, ground_truth
from skyrl_gym.envs.generated import invent, task
from skyrl_gym.envs.task_env import PartialCredit, TaskEnv, finish, share_in_place, stated_answer, unusable_truth
from skyrl_gym.envs.words import ALL_WORDS


class ReverseTextEnv(TaskEnv):
    """Text to write backwards, letter by letter or word by word."""

    never_blocks = True
    settings_class = PartialCredit

    @classmethod
    def generate_rows(
        cls,
        split: str,
        count: int | None,
        words: Annotated[int, Field(ge=1, le=100)] = 3,
        by: Literal["letter", "word"] = "letter",
    ) -> Iterator[dict[str, Any]]:
        def make(rng: random.Random) -> tuple[str, dict[str, Any]]:
            chosen = rng.sample(ALL_WORDS, words)
            text = " ".join(chosen)
            if by == "word":
                return text, task(f"Write these words in reverse order: {text}", " ".join(reversed(chosen)))
            return text, task(f"Write this text backwards, letter by letter: {text}", text[::-1])

        return invent(make, split, count)

    @classmethod
    def read_truth(cls, settings: Any, extras: Mapping[str, Any]) -> str:
        truth = ground_truth(extras)
        if not isinstance(truth, str) or not truth.strip():
            raise unusable_truth(truth, "text")
        return truth.strip()

    def step(self, action: str) -> BaseTextEnvStepOutput:
        answer = stated_answer(action)
        share = share_in_place(answer, self.truth)
        return finish(share == 1, share if self.settings.partial_credit else None)

    def reference_actions(self) -> list[str]:
        return [self.truth]
