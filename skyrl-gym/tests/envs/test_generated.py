import os
import re
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scripted import play, reward, truth

import skyrl_gym
from skyrl_gym.audit import Audit
from skyrl_gym.data import read_rows
from skyrl_gym.envs.wordle import hints
from skyrl_gym.envs.words import WORDS
from skyrl_gym.error import DataError

SOURCES = [
    "smallest_number:{}",
    "reverse_text:{}",
    "reverse_text:{}:words=2:by=word",
    "alphabet_sort:{}",
    "alphabet_sort:{}:turns=2:words=2:added=1",
    "wordle:{}",
    "wordle:{}:length=3:candidates=20",
    "wiki_search:{}",
    "wiki_search:{}:hops=2:examples=2",
]


@pytest.mark.parametrize("source", SOURCES)
def test_the_splits_share_no_row_and_the_audit_passes(source):
    train, validation = (read_rows(f"generated:{source.format(split)}") for split in ("train", "validation"))
    tasks = [{repr((row.prompt, row.extras)) for row in rows} for rows in (train, validation)]
    assert [len(one) for one in tasks] == [len(train), len(validation)]
    assert len(validation) >= 20 and not tasks[0] & tasks[1]
    findings = Audit(skyrl_gym.spec(train[0].env_class), {}).run(validation, 20)
    assert [finding for finding in findings if finding.verdict in ("fail", "skip")] == []


def test_rows_are_the_same_in_another_process_and_a_smaller_count_is_a_prefix():
    sources = [f"generated:{source.format('train:5')}" for source in SOURCES]
    code = f"from skyrl_gym.data import read_rows; print([read_rows(one)[4].extras for one in {sources}])"
    other = subprocess.check_output([sys.executable, "-c", code], env={**os.environ, "PYTHONHASHSEED": "1"}, text=True)
    assert other == f"{[read_rows(source.replace(':5', ':9'))[4].extras for source in sources]}\n"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("wordle:test", "write generated:"),
        ("gsm8k:train", "generates no data"),
        ("wordle:validation:500", "there are only"),
        ("wordle:train:size=3", "no option 'size'; there are length, candidates"),
        ("wordle:train:length=9", "'length' cannot be '9'"),
        ("reverse_text:train:words=0", "'words' cannot be '0'"),
    ],
)
def test_a_bad_source_says_why(source, message):
    with pytest.raises(DataError, match=message):
        read_rows(f"generated:{source}")


def test_reverse_text():
    row = read_rows("generated:reverse_text:train:1")[0]
    assert row.prompt[0]["content"].endswith("".join(reversed(row.extras["reward_spec"]["ground_truth"])))
    scores = [
        reward("reverse_text", "pots", reply) for reply in ("pots", "So: <answer>pots</answer>", "post", "potspots")
    ]
    assert scores == [1, 1, 0.5, 0.5]
    assert reward("reverse_text", "pots", "post", partial_credit=False) == 0


async def test_alphabet_sort_pays_for_each_turn():
    extras = truth([["pear", "fig"], ["kiwi", "apple"]])
    right = await play("alphabet_sort", "1. Fig\n2. Pear", "apple, fig, kiwi, pear", extras=extras)
    assert (right.reward, right.success) == (1, True) and "kiwi, apple" in right.messages[2]["content"]
    partly = await play("alphabet_sort", "pear fig", "apple fig pear kiwi", extras=extras)
    assert ([turn.reward for turn in partly.turns], partly.success) == ([0, 0.25], False)
    repeated = await play("alphabet_sort", "fig fig", "kiwi kiwi kiwi kiwi", extras=extras)
    assert [turn.reward for turn in repeated.turns] == [1 / 8, 1 / 32]
    with pytest.raises(DataError, match="takes 2 turns, and max_turns is 1"):
        skyrl_gym.spec("alphabet_sort").check_row({}, {**extras, "max_turns": 1})


@pytest.mark.parametrize(
    ("guess", "secret", "marks"),
    [("speed", "abide", "XXYXY"), ("speed", "erase", "YXYYX"), ("lolly", "level", "GXYXX")],
)
def test_wordle_marks_a_repeated_letter_as_often_as_it_occurs(guess, secret, marks):
    assert hints(guess, secret) == marks


@given(*[st.text("abc", min_size=5, max_size=5)] * 2)
def test_wordle_marks_count_the_shared_letters(guess, secret):
    marks = hints(guess, secret)
    assert [mark == "G" for mark in marks] == [a == b for a, b in zip(guess, secret, strict=True)]
    assert 5 - marks.count("X") == sum(min(guess.count(letter), secret.count(letter)) for letter in "abc")


async def test_wordle_rewards():
    assert all(len(word) == length for length, words in WORDS.items() for word in words)
    won = await play("wordle", "<guess>cot</guess>", "cat or cut", "Cat.", extras=truth("cat", max_turns=4))
    assert won.messages[2]["content"] == "No. c:G o:X t:G\nGuesses left: 3"
    assert (won.reward, won.success, won.metrics) == (0.75, True, {"turns": 3, "invalid_guesses": 1})
    lost = await play("wordle", "cow", extras=truth("cat", max_turns=1))
    assert (lost.reward, lost.success) == (pytest.approx(0.2 / 3), False)


def test_wiki_search_can_be_solved_from_what_its_tools_show():
    patterns = {"year": r"founded in (\d+)", "known": r"for its (\w+)", "which river": r"river (\w+)"}
    patterns |= {"km": r"(\d+) km", "lake": r"(Lake \w+)"}
    for row in [*read_rows("generated:wiki_search:validation:40"), *read_rows("generated:wiki_search:train:40:hops=2")]:
        question, env = row.prompt[0]["content"], skyrl_gym.make(
            "wiki_search", env_config={"topk": 1}, extras=row.extras
        )
        page = env.step(f"<search>{re.findall(r' ([A-Z]\w+)', question)[0]}</search>")["observations"][0]["content"]
        if "river at" in question:
            page = env.step(f"<read>{re.search(r'river (\w+)', page)[1]}</read>")["observations"][0]["content"]
        answer = re.search(next(pattern for word, pattern in patterns.items() if word in question), page)[1]
        assert env.step(f"<answer>{answer}</answer>")["reward"] == 1


async def test_wiki_search_can_pay_once_for_finding_the_page():
    row = read_rows("generated:wiki_search:train:1")[0]
    answer = row.extras["reward_spec"]["ground_truth"]["target"][0]
    echoed = f'<tool_call>{{"name": ">Fake is a {answer} "}}</tool_call>'
    search = f"<search>{row.prompt[0]['content']}</search>"
    arguments = {"extras": row.extras, "env_config": {"found_reward": 0.25}}
    trajectory = await play("wiki_search", echoed, search, search, f"<answer>{answer}</answer>", **arguments)
    assert [turn.reward for turn in trajectory.turns] == [0, 0.25, 0, 0.75]
