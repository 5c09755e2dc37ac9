"""An episode as a row of a table. docs/formats.md describes the columns."""

import contextlib
import itertools
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from skyrl_gym.error import Error
from skyrl_gym.pictures import has_pictures, model_ids, read_picture, split_pictures
from skyrl_gym.rollout import Trajectory
from skyrl_train.sequences import Packed, as_array, joined

type Episode = dict[str, Any]  # by column; one that is left out is null

_MESSAGE = pa.struct({"role": pa.string(), "content": pa.string(), "extra": pa.string()})
_TURN = pa.struct(
    {
        **dict.fromkeys(("start", "reply_start", "end", "parent", "kept"), pa.int32()),
        "reward": pa.float64(),
        "stop_reason": pa.string(),
    }
)
_PER_TOKEN = {
    "token_ids": pa.int32(),
    "tokens": pa.string(),
    "loss_mask": pa.bool_(),
    "logprobs": pa.float32(),
    "learner_logprobs": pa.float32(),
    "versions": pa.int32(),
    "advantages": pa.float32(),
}
SCHEMA = pa.schema(
    {
        "step": pa.int64(),
        "episode": pa.int32(),
        "phase": pa.string(),
        "group": pa.int32(),
        **dict.fromkeys(("prompt_id", "origin", "env", "ground_truth"), pa.string()),
        "reward": pa.float64(),
        "reward_parts": pa.map_(pa.string(), pa.float64()),
        "advantage": pa.float64(),
        "trained": pa.bool_(),
        **dict.fromkeys(("outcome", "stop_reason", "failure_kind", "failure"), pa.string()),
        "sampled_tokens": pa.int32(),
        "logprob_gap": pa.float64(),
        "messages": pa.list_(_MESSAGE),
        "prompt_messages": pa.int32(),
        "turns": pa.list_(_TURN),
        **{name: pa.list_(kind) for name, kind in _PER_TOKEN.items()},
    }
)
TOKEN_COLUMNS = tuple(_PER_TOKEN)


def episode_of(
    trajectory: Trajectory,
    token_texts: Callable[[NDArray[np.int32]], pa.Array] | None = None,
    *,
    trained: bool = False,
    advantages: Any = (),
    learner_logprobs: Any = (),
) -> Episode:
    """The columns that a trajectory fills. The last two arguments have an entry for each sampled token, or none."""
    replies, failure, end = [turn.reply for turn in trajectory.turns], trajectory.failure, 0
    turns: list[dict[str, Any]] = []
    for turn in trajectory.turns:
        start, reply_start = end, end + len(turn.context.new_ids)
        turns.append(
            {"start": start, "reply_start": reply_start, "end": (end := reply_start + len(turn.reply.ids))}
            | {"parent": turn.context.parent, "kept": turn.context.kept}
            | {"reward": finite(turn.reward), "stop_reason": turn.reply.stop_reason}
        )
    ids = joined((each for turn in trajectory.turns for each in (_own_ids(turn.context.new_ids), turn.reply.ids)), "i")
    sampled = np.zeros(len(ids), bool)
    for place in turns:
        sampled[place["reply_start"] : place["end"]] = True

    def spread(values: NDArray[Any]) -> pa.Array | None:
        """From an entry for each sampled token to one for each token. One that is not finite is null too."""
        if not len(values):
            return None
        (column := np.zeros(len(ids), values.dtype))[sampled] = values
        known = np.packbits(sampled & np.isfinite(column), bitorder="little")
        return pa.Array.from_buffers(pa.from_numpy_dtype(column.dtype), len(ids), [*map(pa.py_buffer, (known, column))])

    logprobs, learners = joined((reply.logprobs for reply in replies), "f"), as_array(learner_logprobs, "f")
    with np.errstate(invalid="ignore"):
        gaps = np.abs(logprobs[: len(learners)] - learners)
    gaps, advantages = gaps[np.isfinite(gaps)], as_array(advantages, "f")
    return {
        "reward": trajectory.reward,
        "reward_parts": [(text_of(name), finite(value)) for name, value in trajectory.reward_parts.items()],
        "advantage": finite(advantages.mean(dtype=np.float64)) if len(advantages) else None,
        "trained": trained,
        "stop_reason": _stop_reason(trajectory),
        "failure_kind": failure and failure.kind,
        "failure": failure and text_of(failure.message),
        "sampled_tokens": len(logprobs),
        "logprob_gap": float(gaps.mean(dtype=np.float64)) if len(gaps) else None,
        "messages": messages_of(trajectory.messages),
        "turns": turns,
        "token_ids": pa.array(ids),
        "tokens": token_texts and token_texts(ids),
        "loss_mask": pa.array(sampled & trained),
        "logprobs": spread(logprobs),
        "learner_logprobs": spread(learners) if len(gaps) else None,
        "versions": spread(joined((reply.versions for reply in replies), "i")),
        "advantages": spread(advantages) if (advantages != advantages[:1]).any() else None,
    }


def _own_ids(ids: Sequence[int]) -> Sequence[int]:
    return ids if isinstance(ids, Packed) else model_ids(ids)


def table_of(episodes: Sequence[Episode]) -> pa.Table:
    """A column with an entry for each token may be a list or an Arrow array."""
    table = pa.Table.from_pylist([episode | dict.fromkeys(TOKEN_COLUMNS) for episode in episodes], SCHEMA)
    for name, kind in _PER_TOKEN.items():
        given = [episode.get(name) for episode in episodes]
        parts = [each if isinstance(each, pa.Array) else pa.array(each or [], kind) for each in given]
        offsets = pa.array([0, *itertools.accumulate(map(len, parts))], pa.int32())
        values = pa.concat_arrays([pa.array([], kind), *parts])
        absent = pa.array([each is None for each in given], pa.bool_())
        column = pa.ListArray.from_arrays(offsets, values, SCHEMA.field(name).type, mask=absent)
        table = table.set_column(SCHEMA.get_field_index(name), name, column)
    return table


def messages_of(messages: Iterable[Mapping[str, Any]]) -> list[dict[str, str | None]]:
    """Chat messages as the table holds them. Any keys but the role and the content are JSON, in `extra`.

    So are thumbnails of a message's pictures, under `pictures`.
    """
    return [
        {
            "role": text_of(message.get("role")),
            "content": text_of(text_alone(message.get("content")) or ""),
            "extra": text_of(extra) if extra else None,
        }
        for message in messages
        for extra in [{key: value for key, value in message.items() if key not in ("role", "content")}]
        for extra in [extra | {"pictures": _thumbnails(message)} if has_pictures([message]) else extra]
    ]


def text_alone(content: Any, picture: str = "[picture]") -> Any:
    """A content that has pictures as text, with a word in the place of each. Any other stays as it is."""
    if not has_pictures([{"content": content}]):
        return content
    parts = split_pictures([{"content": content}])[0][0]["content"]
    return "".join(picture if part == {"type": "image"} else str(part.get("text", part)) for part in parts)


def _thumbnails(message: Mapping[str, Any]) -> list[str]:
    found = []
    for source in split_pictures([dict(message)])[1]:
        with contextlib.suppress(Error):  # the episode's failure says why
            found.append(read_picture(source).thumbnail_url)
    return found


def text_of(value: Any) -> str:
    """A string as it is, and anything else as JSON. Half of a surrogate pair, which UTF-8 cannot hold, is spelt out."""
    if not isinstance(value, str):
        try:
            value = json.dumps(value, default=str, ensure_ascii=False)
        except (TypeError, ValueError):  # keys that are not strings, or a cycle
            value = str(value)
    return value if value.isascii() else value.encode(errors="backslashreplace").decode()


def finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def _stop_reason(trajectory: Trajectory) -> str:
    """The limit or failure that ended an episode; or else "length" if a reply was cut off, and "stop" if none was."""
    if trajectory.ended_by != "done":
        return trajectory.ended_by
    return "length" if any(turn.reply.stop_reason == "length" for turn in trajectory.turns) else "stop"
