"""Replies that make a careless parser quadratic or recursive, and every environment that parses replies."""

import contextlib
import json
import sqlite3
from pathlib import Path

PATTERNS = [
    ("{", "}"),
    ("[", "]"),
    ("\\boxed{", "}"),
    ("\\boxed{", ""),
    ("Answer: ", ""),
    ("#### ", ""),
    ("####1", ""),
    ("9", ""),
    (" ", ""),
    ("\n", ""),
    ("`", ""),
    ("```\n", ""),
    ('{"name":', "}"),
    ("<think>", "</think>"),
    ("<answer>", "</answer>"),
    ("<answer>", ""),
    ("</answer>", ""),
    ("<solution>(", ")</solution>"),
    ("<search>", ""),
    ("<search><read>", "</read>"),
    ("<search>a</search>", ""),
    ("<tool_call>{", "}</tool_call>"),
    ("<tool_call><function=a><parameter=", "</tool_call>"),
    ("<guess>", "</guess>"),
    ("<tool_call>a<arg_key>", "</tool_call>"),
    ("<|channel|>analysis<|message|>", "<|end|>"),
    ("<|channel|>commentary to=", ""),
    ("[TOOL_CALLS]a[ARGS]", ""),
    ("<|tool_call>call:a{a,", ""),
    ("<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>", ""),
    ('<｜DSML｜invoke name="', ""),
    ('<|python_tag|>a.call(a="", ', ")"),
]


def replies(size: int) -> list[str]:
    counts = [size // len(opening + closing) for opening, closing in PATTERNS]
    return [opening * count + closing * count for (opening, closing), count in zip(PATTERNS, counts, strict=True)]


def environments(folder: Path) -> dict[str, dict]:
    """The arguments of `make`, by id."""
    (folder / "db").mkdir()
    with contextlib.closing(sqlite3.connect(folder / "db/db.sqlite")) as connection:
        connection.execute("create table t (x)")
    (corpus := folder / "corpus.jsonl").write_text(json.dumps({"text": "some words"}))
    searching = {"corpus": str(corpus)}
    tasks = {
        "gsm8k": ("7", {}),
        "gsm8k_multi_turn": ("7", {}),
        "smallest_number": ("7", {}),
        "aime": ("7", {}),
        "search": ("seven", searching),
        "searchcode": ("7", searching),
        "wiki_search": ("seven", {}),
        "text2sql": ("select 7", {"db_path": str(folder)}),
        "lcb": ([{"input": "", "output": "7"}], {}),
        "humaneval": (None, {}),
        "reverse_text": ("seven", {}),
        "wordle": ("seven", {}),
        "alphabet_sort": ([["one", "two"]], {}),
    }
    columns = {"db_id": "db", "test": "assert f() == 7", "entry_point": "f"}
    return {
        env_id: {"env_config": settings, "extras": {"reward_spec": {"ground_truth": truth}, **columns}}
        for env_id, (truth, settings) in tasks.items()
    }
