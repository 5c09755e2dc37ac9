"""Finds a run's episodes, a page at a time, and words each for the page."""

import functools
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel, ConfigDict, Field

from skyrl_gym.thinking import left_open, split_thinking
from skyrl_gym.tools import split_calls
from skyrl_train.tracking.episodes import SCHEMA, TOKEN_COLUMNS, Episode
from skyrl_train.tracking.runs import Run
from skyrl_train.tracking.text import shorten

MAX_TEXT, MAX_STEP = 1000, 2**31 - 1
PAGE, LARGEST_PAGE = 48, 256  # episodes; a page goes on to the end of its last group, as far as that
PREVIEW_CHARACTERS, AROUND_MATCH = 700, 60
PREVIEW_PICTURES = 4
_THUMBNAIL = re.compile(r"data:image/webp;base64,[A-Za-z0-9+/=]+")  # in which any short word can be found

_ALL_BUT_TOKENS = [name for name in SCHEMA.names if name not in TOKEN_COLUMNS]
_ORDERS = {
    "newest": ("step", "descending"),
    "oldest": ("step", "ascending"),
    "lowest": ("reward", "ascending"),
    "highest": ("reward", "descending"),
    "longest": ("sampled_tokens", "descending"),
    "gap": ("logprob_gap", "descending"),
}
_EXACT = ("step", "phase", "prompt_id", "env", "outcome", "stop_reason")

type Text = Annotated[str, Field(max_length=MAX_TEXT)] | None


class Search(BaseModel):
    """What to look for. An episode must meet all that is given."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    step: Annotated[int, Field(ge=0, le=MAX_STEP)] | None = None
    phase: Literal["train", "eval"] | None = None
    prompt_id: Text = None
    env: Text = None
    outcome: Text = None
    stop_reason: Text = None
    failed: bool | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    text: Text = None  # in a message, the ground truth or the failure, in either case; it is no pattern
    order: Literal["newest", "oldest", "lowest", "highest", "longest", "gap"] = "newest"
    offset: Annotated[int, Field(ge=0, le=MAX_STEP)] = 0


def find(run: Run, search: Search, most: int | None = None) -> dict[str, Any]:
    """A page of previews, how many there are in all, and where the next page starts.

    For one prompt it also gives the mean reward by step.
    """
    column, direction = _ORDERS[search.order]
    listed = [*dict.fromkeys(("step", "episode", "phase", "group", "reward", column))]
    reads = [*listed, *(name for name in _EXACT if getattr(search, name) is not None)]
    reads += ["failure"] * (search.failed is not None) + ["messages", "ground_truth", "failure"] * bool(search.text)
    steps = None if search.step is None else [search.step]
    found = run.select(steps, reads, functools.partial(_matches, search), listed)
    order = pc.sort_indices(found, [(column, direction), ("step", "descending"), ("episode", "ascending")])
    rows = found.take(order[search.offset :][: most or LARGEST_PAGE]).to_pylist()
    groups, size = [(row["step"], row["phase"], row["group"]) for row in rows], min(PAGE, len(rows))
    while size < len(rows) and groups[size] == groups[size - 1]:
        size += 1
    episodes = _fetch(run, [(row["step"], row["episode"]) for row in rows[:size]], _ALL_BUT_TOKENS)
    page = {
        "total": len(found),
        "next": search.offset + size if search.offset + size < len(found) else None,
        "episodes": [preview(episode, search.text) for episode in episodes],
    }
    if search.prompt_id is not None:
        means = found.group_by(["phase", "step"]).aggregate([("reward", "mean")]).sort_by("step")
        page["rewards"] = means.to_pylist()
    return page


def whole_episode(run: Run, step: int, number: int, *, tokens: bool) -> Episode | None:
    found = _fetch(run, [(step, number)], SCHEMA.names if tokens else _ALL_BUT_TOKENS)
    return found[0] if found else None


def with_parts(episode: Episode) -> Episode:
    """Adds to each assistant's message its thinking, its words and its tool calls, in any family's marks."""

    def parts(content: str) -> dict[str, Any]:
        thinking, rest = split_thinking(content, left_open(content))
        words, calls = split_calls(rest)
        listed = [{"name": call.name, "arguments": call.arguments} for call in calls]
        return {"thinking": thinking, "words": words, "calls": listed}

    messages = [
        message | (parts(message["content"]) if message["role"] == "assistant" else {})
        for message in episode["messages"]
    ]
    return episode | {"messages": messages}


def preview(episode: Episode, text: str | None = None) -> Episode:
    """An episode with its last reply and its prompt's last message in place of them all, and where `text` is."""
    messages, first = episode["messages"], episode["prompt_messages"]
    replies = [message for message in messages[first:] if message["role"] == "assistant"]
    shown = {key: value for key, value in episode.items() if key not in ("messages", "turns")}
    shown |= {key: shorten(shown[key], PREVIEW_CHARACTERS) for key in ("ground_truth", "failure") if shown.get(key)}
    shown["prompt"] = shorten(messages[first - 1]["content"], PREVIEW_CHARACTERS) if first else ""
    shown["reply"] = (
        shorten(replies[-1]["content"] or replies[-1]["extra"] or "", PREVIEW_CHARACTERS) if replies else ""
    )
    shown |= {"pictures": found} if (found := _THUMBNAIL.findall(_extras(messages[:first]))[:PREVIEW_PICTURES]) else {}
    shown["replies"] = len(replies)
    if text and text.lower() not in (shown["prompt"] + shown["reply"]).lower():
        for part in (_THUMBNAIL.sub("", message[key] or "") for message in messages for key in ("content", "extra")):
            if match := re.search(re.escape(text), part, re.IGNORECASE):
                return shown | {"found": part[max(match.start() - AROUND_MATCH, 0) : match.end() + AROUND_MATCH]}
    return shown


def _extras(messages: Sequence[Episode]) -> str:
    return " ".join(message["extra"] or "" for message in messages)


def _fetch(run: Run, keys: Sequence[tuple[int, int]], columns: Sequence[str]) -> list[Episode]:
    """Episodes by their step and number, but for any that the run has just taken back."""
    wanted = pa.array([step << 32 | number for step, number in keys], pa.int64())

    def mask(table: pa.Table) -> Any:
        return pc.is_in(pc.add(pc.shift_left(table["step"], 32), table["episode"]), wanted)

    table = run.select({step for step, _ in keys}, ["episode"], mask, columns)
    found = {(row["step"], row["episode"]): row for row in table.to_pylist()}
    return [found[key] for key in keys if key in found]


def _matches(search: Search, table: pa.Table) -> Any:
    tests = [pc.equal(table[name], value) for name in _EXACT if (value := getattr(search, name)) is not None]
    if search.failed is not None:
        tests.append(pc.equal(pc.is_valid(table["failure"]), search.failed))
    if search.min_reward is not None:
        tests.append(pc.greater_equal(table["reward"], search.min_reward))
    if search.max_reward is not None:
        tests.append(pc.less_equal(table["reward"], search.max_reward))
    if search.text:
        tests.append(_has_text(table, search.text))
    return functools.reduce(pc.and_, tests, pc.is_valid(table["step"])).fill_null(False)


def _has_text(table: pa.Table, text: str) -> Any:
    def holds(*columns: Any) -> Any:
        return functools.reduce(pc.or_kleene, (pc.match_substring(each, text, ignore_case=True) for each in columns))

    lists = table["messages"].combine_chunks()
    messages = lists.flatten()
    extras = pc.replace_substring_regex(messages.field("extra"), _THUMBNAIL.pattern, "")
    rows = pc.list_parent_indices(lists).filter(holds(messages.field("content"), extras))
    in_messages = pc.is_in(pa.arange(0, len(table)), rows)
    return pc.or_kleene(in_messages, holds(table["ground_truth"], table["failure"]))
