"""Turns played groups into the episodes that the run folder keeps."""

import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from skyrl_gym.data import Row
from skyrl_gym.envs.base_text_env import ground_truth
from skyrl_gym.error import DataError
from skyrl_gym.rollout import ChatFormat
from skyrl_train.dataset.prompts import short_name
from skyrl_train.rollout.groups import Group, first_reply
from skyrl_train.rollout.metrics import outcome_of
from skyrl_train.tracking.episodes import Episode, episode_of, text_of


def episodes_of(
    groups: Sequence[Group], phase: str, chat: ChatFormat, learnt: Mapping[int, Mapping[str, Any]] | None = None
) -> list[Episode]:
    """`learnt` has what the update made of a trajectory, by its `id`, as keywords of `episode_of`."""
    episodes, token_text = [], _token_text(chat)
    for number, group in enumerate(groups):
        shared = {"phase": phase, "group": number, "env": short_name(group.env_class), **_prompt_columns(group.row)}
        for trajectory in group.trajectories:
            episode = episode_of(trajectory, token_text, **(learnt or {}).get(id(trajectory), {}))
            episodes.append(
                shared | episode | {"outcome": outcome_of(trajectory), "prompt_messages": first_reply(trajectory)}
            )
    return episodes


def _prompt_columns(row: Row) -> Episode:
    try:
        truth = text_of(ground_truth(row.extras))
    except DataError:
        truth = None
    digest = hashlib.blake2b(text_of([row.origin, row.prompt, truth]).encode(), digest_size=8)
    return {"prompt_id": digest.hexdigest(), "origin": text_of(row.origin), "ground_truth": truth}


@functools.lru_cache(maxsize=1)
def _token_text(chat: ChatFormat) -> Callable[[int], str]:
    """Gives a token's text. It is decoded after another token, as some tokenizers drop the space that opens a text."""
    before = chat.encode("a")[-1:]
    skipped = len(chat.decode(before))
    return functools.cache(lambda token: text_of(chat.decode([*before, token])[skipped:]))
