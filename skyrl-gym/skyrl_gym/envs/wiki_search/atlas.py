"""An encyclopedia of places that do not exist, so that no model knows an answer without looking it up."""

import functools
import itertools
import random
from dataclasses import dataclass

from skyrl_gym.tools.index import Index

_STARTS = "Al Bar Bel Cal Cor Dar Del El Fal Fen Gal Hal Kel Lan Lor Mar Mel Nor Or Pel Ral Sal Tal Tor Val Ven Wil Zan"
_MIDDLES = "a e i o an en in ar or"
_ENDS = "by dale don ford ham lin mont more ton wick"
_GOODS = "apples bells boats bread candles carpets cheese clocks glass honey lace paper salt silk tea wool"


@dataclass(frozen=True)
class River:
    name: str
    length: int  # kilometres
    lake: str


@dataclass(frozen=True)
class Town:
    name: str
    founded: int
    goods: str
    river: River


@functools.cache
def towns() -> list[Town]:
    rng = random.Random(0)
    every = sorted({"".join(parts) for parts in itertools.product(_STARTS.split(), _MIDDLES.split(), _ENDS.split())})
    names = iter(rng.sample(every, 1400))
    rivers = [River(next(names), rng.randrange(20, 900), next(names)) for _ in range(200)]
    return [Town(name, rng.randrange(1100, 1900), rng.choice(_GOODS.split()), rng.choice(rivers)) for name in names]


@functools.cache
def pages() -> dict[str, str]:
    """Returns the text of every page, keyed by its title in lower case."""
    written = {}
    for town in towns():
        river = town.river
        written[town.name.lower()] = (
            f"{town.name} is a town on the river {river.name}. It was founded in {town.founded}. "
            f"It is known for its {town.goods}."
        )
        written[river.name.lower()] = (
            f"{river.name} is a river. {river.name} is {river.length} km long and flows into Lake {river.lake}."
        )
    return written


@functools.cache
def index() -> Index:
    return Index(pages().values())


def questions(town: Town, hops: int) -> list[tuple[str, list[str]]]:
    """Questions that take this many pages to answer, each with the answers that count."""
    name, river = town.name, town.river
    if hops == 1:
        return [
            (f"In which year was {name} founded?", [str(town.founded)]),
            (f"What is {name} known for?", [town.goods, f"its {town.goods}"]),
            (f"On which river is {name}?", [river.name, f"river {river.name}", f"{river.name} river"]),
        ]
    return [
        (f"How many km long is the river at {name}?", [str(river.length), f"{river.length} km"]),
        (f"Into which lake does the river at {name} flow?", [river.lake, f"Lake {river.lake}"]),
    ]
