"""An environment in which the model keeps a growing list in alphabetical order."""

import random
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from pydantic import Field

from skyrl_gym.envs.base_text_env import BaseTextEnvStepOutput, ground_truth
from skyrl_gym.envs.generated import invent, task
from skyrl_gym.envs.task_env import (
    PartialCredit,
    TaskEnv,
    finish,
    respond,
    share_in_place,
    stated_answer,
    unusable_truth,
)
from skyrl_gym.envs.words import ALL_WORDS
from skyrl_gym.error import DataError

_WORD = re.compile(r"[^\W\d_]+")


class AlphabetSortEnv(TaskEnv):
    """Words to sort. Each turn adds more, and asks for the whole list again."""

    never_blocks = True
    settings_class = PartialCredit
    default_max_turns = 20
    all_right = True

    @classmethod
    def generate_rows(
        cls,
        split: str,
        count: int | None,
        turns: Annotated[int, Field(ge=1, le=20)] = 3,
        words: Annotated[int, Field(ge=2, le=50)] = 3,
        added: Annotated[int, Field(ge=1, le=20)] = 2,
    ) -> Iterator[dict[str, Any]]:
        def make(rng: random.Random) -> tuple[str, dict[str, Any]]:
            chosen = rng.sample(ALL_WORDS, words + added * (turns - 1))
            batches = [chosen[:words], *(chosen[start : start + added] for start in range(words, len(chosen), added))]
            prompt = f"Sort these words alphabetically, and reply with the list alone: {', '.join(batches[0])}"
            return " ".join(sorted(batches[0])), task(prompt, batches)

        return invent(make, split, count)

    @classmethod
    def read_truth(cls, settings: Any, extras: Mapping[str, Any]) -> list[list[str]]:
        batches = ground_truth(extras)

        def is_batch(batch: Any) -> bool:
            return (
                isinstance(batch, list)
                and bool(batch)
                and all(isinstance(w, str) and _WORD.fullmatch(w) for w in batch)
            )

        if not isinstance(batches, list) or not batches or not all(map(is_batch, batches)):
            raise unusable_truth(batches, "a list of words for each turn")
        if len(batches) > (limit := cls._read_max_turns(extras)):
            raise DataError(f"the task takes {len(batches)} turns, and max_turns is {limit}")
        return batches

    def _sorted(self, turns: int) -> list[str]:
        return sorted(word.casefold() for batch in self.truth[:turns] for word in batch)

    def step(self, action: str) -> BaseTextEnvStepOutput:
        self.turns += 1
        answer, truth = _WORD.findall(stated_answer(action).casefold()), self._sorted(self.turns)
        # Without the second factor, one word said over and over would earn as much as the list in any order.
        share = share_in_place(answer, truth) * len(set(answer) & set(truth)) / len(set(truth))
        self.all_right &= share == 1
        reward = (share if self.settings.partial_credit else float(share == 1)) / len(self.truth)
        if self.turns == len(self.truth):
            return finish(self.all_right, reward)
        return respond(f"Add these words, and give the whole sorted list: {', '.join(self.truth[self.turns])}", reward)

    def reference_actions(self) -> list[str]:
        return [", ".join(self._sorted(turn)) for turn in range(1, len(self.truth) + 1)]
