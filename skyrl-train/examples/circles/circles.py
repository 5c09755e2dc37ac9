"""Count the circles in a generated picture, and answer with the number alone."""

import io
import random
from collections.abc import Iterator, Mapping
from typing import Any

from PIL import Image, ImageDraw

from skyrl_gym.envs.base_text_env import BaseTextEnv, BaseTextEnvStepOutput, ground_truth

MOST, CELL = 6, 64  # circles, and the pixels of each cell in a grid of 4 by 4
COLOURS = ("red", "blue", "green", "orange", "purple", "black")


class Circles(BaseTextEnv):
    def __init__(self, env_config: Mapping[str, Any], extras: Mapping[str, Any]) -> None:
        super().__init__()
        self.answer = str(ground_truth(extras))

    @classmethod
    def generate_rows(cls, split: str, count: int | None, shuffled: bool = False) -> Iterator[dict[str, Any]]:
        """With `shuffled`, the same pictures go to other rows, so that only luck can score."""
        chance = random.Random(split)
        answers = [1 + at % MOST for at in range(count or 48)]
        pictures = [draw(answer, chance) for answer in answers]
        if shuffled:
            chance.shuffle(pictures)
        for answer, picture in zip(answers, pictures, strict=True):
            source = "shuffled" if shuffled else "circles"
            yield {"prompt": "How many circles are there?", "image": picture, "answer": answer, "data_source": source}

    def step(self, action: str) -> BaseTextEnvStepOutput:
        reward = float(action.strip(" .") == self.answer)
        return {"observations": [], "reward": reward, "done": True, "metadata": {}}


def draw(circles: int, chance: random.Random) -> bytes:
    picture = Image.new("RGB", (4 * CELL, 4 * CELL), "white")
    for cell in chance.sample(range(16), circles):
        centre = [CELL * place + CELL // 2 + chance.randint(-6, 6) for place in divmod(cell, 4)]
        ImageDraw.Draw(picture).circle(centre, chance.randint(14, 24), chance.choice(COLOURS))
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()
