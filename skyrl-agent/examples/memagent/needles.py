"""Long, dull documents with one fact in each."""

import random
from collections.abc import Iterator
from typing import Any

DULL = ["The grass is green.", "The sky is blue.", "The road goes on.", "A bird sings.", "Rain falls.", "Time passes."]


class Needles:
    @classmethod
    def generate_rows(cls, split: str, count: int | None, sentences: int = 1250) -> Iterator[dict[str, Any]]:
        for number in range(count or 100):
            draw = random.Random(f"{split} {number}")
            text, sheep = draw.choices(DULL, k=sentences), draw.randrange(1000, 10_000)
            text.insert(draw.randrange(sentences), f"The farmer has {sheep} sheep.")
            yield {"question": "How many sheep has the farmer?", "document": " ".join(text), "answer": str(sheep)}
