"""An environment in which the model guesses a word from hints about its letters."""

import random
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from skyrl_gym.envs.base_text_env import BaseTextEnvStepOutput, ground_truth
from skyrl_gym.envs.generated import invent, task
from skyrl_gym.envs.task_env import PartialCredit, TaskEnv, finish, respond, stated_answer, unusable_truth
from skyrl_gym.envs.words import WORDS

_CONSOLATION = 0.2  # the most that a lost game can earn


def hints(guess: str, secret: str) -> str:
    """Marks each letter of a guess as G, Y or X.

    G is the right letter in its place. Y is a letter that is elsewhere in the word, and is given only as often as that
    letter is left over. X is any other letter.
    """
    left = Counter(letter for letter, guessed in zip(secret, guess, strict=True) if letter != guessed)
    marks = []
    for guessed, letter in zip(guess, secret, strict=True):
        marks.append("G" if guessed == letter else "Y" if left[guessed] > 0 else "X")
        left[guessed] -= marks[-1] == "Y"
    return "".join(marks)


class WordleEnv(TaskEnv):
    """A secret word, with a hint for each letter of each guess."""

    never_blocks = True
    settings_class = PartialCredit
    default_max_turns = 6
    instruction = (
        "Reply with one word as <guess>word</guess>. I will mark each letter: G is right, Y is in the word but "
        "elsewhere, X is not in the word."
    )
    instruction_marks = ("<guess>", "Reply with")
    most_in_place = invalid_guesses = 0

    @classmethod
    def generate_rows(
        cls,
        split: str,
        count: int | None,
        length: Literal[3, 4, 5] = 5,
        candidates: Annotated[int, Field(ge=2, le=100)] | None = None,
    ) -> Iterator[dict[str, Any]]:
        def make(rng: random.Random) -> tuple[str, dict[str, Any]]:
            words = rng.sample(WORDS[length], candidates or 1)
            secret = rng.choice(words)
            if not candidates:
                return secret, task(f"Guess my word. It has {length} letters.", secret)
            # Split by the list: were it by the secret, a model could learn which words are never the answer.
            prompt = f"My word is one of these: {', '.join(words)}. Guess it. Reply with one word."
            return " ".join(sorted(words)), task(prompt, secret)

        return invent(make, split, count)

    @classmethod
    def read_truth(cls, settings: Any, extras: Mapping[str, Any]) -> str:
        truth = ground_truth(extras)
        if not isinstance(truth, str) or not truth.strip().isalpha():
            raise unusable_truth(truth, "one word")
        return truth.strip().lower()

    def step(self, action: str) -> BaseTextEnvStepOutput:
        self.turns += 1
        guess = stated_answer(action, "guess").strip("*\"'.![] ").lower()
        if guess == self.truth:
            return finish(True, 1 - 0.5 * (self.turns - 1) / self.max_turns)
        if len(guess) == len(self.truth) and guess.isalpha():
            marks = hints(guess, self.truth)
            self.most_in_place = max(self.most_in_place, marks.count("G"))
            feedback = f"No. {' '.join(f'{letter}:{mark}' for letter, mark in zip(guess, marks, strict=True))}"
        else:
            self.invalid_guesses += 1
            feedback = f"That is not one word of {len(self.truth)} letters."
        if self.turns >= self.max_turns:
            return finish(False, _CONSOLATION * self.most_in_place / len(self.truth) * self.settings.partial_credit)
        return respond(f"{feedback}\nGuesses left: {self.max_turns - self.turns}")

    def get_metrics(self) -> dict[str, Any]:
        return {"turns": self.turns, "invalid_guesses": self.invalid_guesses}

    def reference_actions(self) -> list[str]:
        return [f"<guess>{self.truth}</guess>"]
