"""An episode as a row of a table. docs/formats.md describes the columns."""

import contextlib
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from skyrl_gym.error import Error
from skyrl_gym.pictures import has_pictures, model_ids, read_picture, split_pictures
from skyrl_gym.rollout import Trajectory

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
    token_text: Callable[[int], str] | None = None,
    *,
    trained: bool = False,
    advantages: Sequence[float] = (),
    learner_logprobs: Sequence[float] = (),
) -> Episode:
    """The columns that a trajectory fills. The last two arguments have an entry for each sampled token, or none."""
    replies, failure = [turn.reply for turn in trajectory.turns], trajectory.failure
    ids: list[int] = []
    turns: list[dict[str, Any]] = []
    for turn in trajectory.turns:
        start, context = len(ids), turn.context
        ids += map(int, (*model_ids(context.new_ids), *turn.reply.ids))
        turns.append(
            {"start": start, "reply_start": start + len(context.new_ids), "end": len(ids)}
            | {"parent": context.parent, "kept": context.kept}
            | {"reward": finite(turn.reward), "stop_reason": turn.reply.stop_reason}
        )

    def spread(values: Sequence[Any], elsewhere: Any = None) -> list[Any] | None:
        """From an entry for each sampled token to one for each token."""
        column, taken = [elsewhere] * len(ids), 0
        for turn in turns:
            start, end = turn["reply_start"], turn["end"]
            column[start:end] = values[taken : (taken := taken + end - start)]
        return column if values else None

    logprobs = [finite(logprob) for reply in replies for logprob in reply.logprobs]
    learners = [*map(finite, learner_logprobs)]
    gaps = [abs(a - b) for a, b in zip(logprobs, learners, strict=False) if a is not None and b is not None]
    return {
        "reward": trajectory.reward,
        "reward_parts": [(text_of(name), finite(value)) for name, value in trajectory.reward_parts.items()],
        "advantage": finite(sum(advantages) / len(advantages)) if advantages else None,
        "trained": trained,
        "stop_reason": _stop_reason(trajectory),
        "failure_kind": failure and failure.kind,
        "failure": failure and text_of(failure.message),
        "sampled_tokens": len(logprobs),
        "logprob_gap": sum(gaps) / len(gaps) if gaps else None,
        "messages": messages_of(trajectory.messages),
        "turns": turns,
        "token_ids": ids,
        "tokens": token_text and [*map(token_text, ids)],
        "loss_mask": spread([trained] * len(logprobs), False) or [False] * len(ids),
        "logprobs": spread(logprobs),
        "learner_logprobs": spread(learners) if gaps else None,
        "versions": spread([int(version) for reply in replies for version in reply.versions]),
        "advantages": spread([*map(finite, advantages)]) if len(set(advantages)) > 1 else None,
    }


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
