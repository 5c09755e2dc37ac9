"""Turns played groups into the episodes that the run folder keeps."""

import functools
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from skyrl_gym.data import Row
from skyrl_gym.envs.base_text_env import ground_truth
from skyrl_gym.error import DataError
from skyrl_gym.rollout import ChatFormat
from skyrl_train.dataset.prompts import short_name
from skyrl_train.rollout.groups import Group, first_reply
from skyrl_train.rollout.metrics import outcome_of
from skyrl_train.tracking.episodes import Episode, episode_of, text_of

MAX_ID = 2**24  # far above any vocabulary


def episodes_of(
    groups: Sequence[Group], phase: str, chat: ChatFormat, learnt: Mapping[int, Mapping[str, Any]] | None = None
) -> Iterator[Episode]:
    """`learnt` has what the update made of a trajectory, by its `id`, as keywords of `episode_of`."""
    for number, group in enumerate(groups):
        shared = {"phase": phase, "group": number, "env": short_name(group.env_class), **_prompt_columns(group.row)}
        for trajectory in group.trajectories:
            episode = episode_of(trajectory, _token_texts(chat), **(learnt or {}).get(id(trajectory), {}))
            yield shared | episode | {"outcome": outcome_of(trajectory), "prompt_messages": first_reply(trajectory)}


def _prompt_columns(row: Row) -> Episode:
    try:
        truth = text_of(ground_truth(row.extras))
    except DataError:
        truth = None
    digest = hashlib.blake2b(text_of([row.origin, row.prompt, truth]).encode(), digest_size=8)
    return {"prompt_id": digest.hexdigest(), "origin": text_of(row.origin), "ground_truth": truth}


class TokenTexts:
    """Gives tokens' texts. Each is decoded after another token, as some tokenizers drop the space that opens a text."""

    def __init__(self, chat: ChatFormat) -> None:
        self._chat, self._before = chat, chat.encode("a")[-1:]
        self._skipped = len(chat.decode(self._before))
        self._texts = pa.array([""], pa.string())
        self._places = np.zeros(MAX_ID + 1, np.int32)  # in `_texts`, by id; 0 until it is decoded

    def __call__(self, ids: NDArray[np.int32]) -> pa.Array:
        if len(ids) and not 0 <= ids.min() <= ids.max() <= MAX_ID:
            raise ValueError(f"a token id is outside 0 to {MAX_ID}")
        if len(new := np.unique(ids[self._places[ids] == 0])):
            texts = [text_of(self._chat.decode([*self._before, token])[self._skipped :]) for token in new.tolist()]
            places = len(self._texts) + np.arange(len(new))
            self._texts, self._places[new] = pa.concat_arrays([self._texts, pa.array(texts, pa.string())]), places
        return self._texts.take(self._places[ids])


_token_texts = functools.lru_cache(maxsize=1)(TokenTexts)
