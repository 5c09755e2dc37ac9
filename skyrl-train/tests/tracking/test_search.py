"""The server of `skyrl-train view`, without a browser."""

import json
import shutil
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

from skyrl_train.entrypoints.view import open_run, view
from skyrl_train.error import Error
from skyrl_train.serving import listen
from skyrl_train.tracking import store
from skyrl_train.tracking.episodes import messages_of
from skyrl_train.tracking.record import Entry, Record
from skyrl_train.tracking.search import with_parts
from skyrl_train.tracking.server import make_app

STORED = Path(__file__).parents[1] / "stored"
AGENTS = Path(__file__).parents[3] / "skyrl-agent/tests/stored/v1"


def client_of(folder):
    return TestClient(make_app([open_run(folder)], lambda folder: False), base_url="http://127.0.0.1")


def made_up(step, number):
    failed = number == 7
    messages = [
        {"role": "user", "content": f"Question {number // 5}"},
        {"role": "assistant", "content": f"{step}.{number}*"},
    ]
    return {
        **{"phase": "train", "group": number // 5, "prompt_id": str(number // 5), "env": "ab"[number // 5 % 2]},
        **{"reward": None if failed else step + number / 100, "failure": "Über time" if failed else None},
        **{"stop_reason": "length" if number % 3 else "stop", "messages": messages_of(messages), "prompt_messages": 1},
    }


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Six steps of 60 episodes, in several files of several row groups."""
    monkeypatch.setattr(store, "FILE_BYTES", 3000)
    shutil.copy(STORED / "v1/rl/config.toml", tmp_path)
    episodes, record = store.EpisodeStore(tmp_path, 1e9, -1), Record(tmp_path)
    for step in range(1, 7):
        episodes.add(step, [made_up(step, number) for number in range(60)])
        record.add(
            step, Entry({"rollout/failed": 1}, [{"reward": -1, "messages": [{"role": "user", "content": "a sample"}]}])
        )
    return tmp_path


@pytest.mark.parametrize(
    "search, wanted",
    [
        ({}, lambda step, number: True),
        ({"step": 4}, lambda step, number: step == 4),
        ({"text": "QUESTION 11"}, lambda step, number: number >= 55),
        ({"text": "2.1*"}, lambda step, number: (step, number) == (2, 1)),  # no pattern
        ({"text": "über"}, lambda step, number: number == 7),
        ({"text": "assistant"}, lambda step, number: False),
        (
            {"min_reward": 2.5, "max_reward": 3.08},
            lambda step, number: (2, 50) <= (step, number) <= (3, 8) and number != 7,
        ),
        ({"env": "b", "stop_reason": "stop"}, lambda step, number: number // 5 % 2 and not number % 3),
        ({"failed": True}, lambda step, number: number == 7),
        ({"failed": False, "prompt_id": "1"}, lambda step, number: number in (5, 6, 8, 9)),
    ],
)
def test_the_pages_of_a_search_hold_what_matches_once(folder, search, wanted):
    client, found, offset = client_of(folder), [], 0
    expected = [(step, number) for step in range(6, 0, -1) for number in range(60) if wanted(step, number)]
    while offset is not None:
        page = client.get("/api/runs/0/episodes", params=search | {"offset": offset}).json()
        found, offset = found + [(each["step"], each["episode"]) for each in page["episodes"]], page["next"]
        assert page["total"] == len(expected)
        assert search or len(found) % 5 == 0  # no group is split
    assert found == expected


def test_orders_and_a_prompts_rewards(folder):
    client = client_of(folder)
    for order, first in (("lowest", 1.0), ("highest", 6.59), ("oldest", 1.0)):
        assert client.get(f"/api/runs/0/episodes?order={order}").json()["episodes"][0]["reward"] == first
    rewards = client.get("/api/runs/0/episodes?prompt_id=0").json()["rewards"]
    assert [each["reward_mean"] for each in rewards] == pytest.approx([step + 0.02 for step in range(1, 7)])


def test_a_step_that_is_gone_or_damaged_shows_its_samples(folder):
    files, client = store.episode_files(folder), client_of(folder)
    files[2].unlink()
    files[3].write_bytes(b"damaged")
    found = client.get("/api/runs/0/episodes?text=a sample").json()["episodes"]
    assert [each["step"] for each in found] == [3, 2]
    assert client.get("/api/runs/0/episode?step=2&number=0").json()["messages"][0]["content"] == "a sample"
    failures, damage = client.get("/api/runs").json()["runs"][0]["notices"]
    assert [each["failure"] for each in failures["examples"]] == ["Über time"] and files[3].name in damage["text"]


def test_the_overview_is_sent_again_only_when_the_run_has_gone_on(folder):
    client = client_of(folder)
    seen = {"seen": client.get("/api/runs").json()["stamp"]}
    assert client.get("/api/runs", params=seen).json() is None
    Record.read(folder).add(7, Entry({"rollout/failed": 0}))
    assert client.get("/api/runs", params=seen).json()["runs"][0]["step"] == 7


def test_bad_requests_are_refused(folder):
    client = client_of(folder)
    for query in ("text=" + "a" * 1001, "step=-1", f"step={2**64}", "min_reward=nan", "order=x", "unknown=1"):
        assert client.get(f"/api/runs/0/episodes?{query}").status_code == 422
    assert "no run 1" in client.get("/api/runs/1/episodes").json()["detail"]
    assert "step 9 has no episode 0" in client.get("/api/runs/0/episode?step=9&number=0").json()["detail"]
    assert client.get("/api/runs", headers={"Host": "another.invalid"}).status_code == 400


def test_bad_folders_and_a_taken_port_are_refused(folder):
    agents = shutil.copytree(AGENTS / "run", folder / "agent")
    (agents / "run.json").write_text('{"version": 2}')
    with listen("127.0.0.1", 0, None) as taken:
        for folders, words in (
            ([folder / "episodes"], "is not a run folder"),
            ([agents], "has version 2"),
            ([folder] * 33, "at most 32"),
            ([folder], "give another --port"),
        ):
            with pytest.raises(Error, match=words):
                view(folders, taken.getsockname()[1])


@pytest.mark.parametrize("old", [STORED / "v1/rl", STORED / "v1/eval", STORED / "v1/synthesize", AGENTS / "train"])
def test_a_folder_from_before_episodes_were_kept_shows_its_samples(old):
    samples = [*map(json.loads, (old / "samples.jsonl").read_text().splitlines())]
    client = client_of(old)
    assert client.get("/api/runs").json()["runs"][0]["sampled"] == samples[-1]["step"]
    found = client.get("/api/runs/0/episodes?order=oldest").json()["episodes"]
    assert [(each["step"], each["reward"]) for each in found] == [(each["step"], each["reward"]) for each in samples]


def test_an_agents_evaluation_is_followed_as_it_goes(tmp_path):
    client = client_of(folder := shutil.copytree(AGENTS / "run", tmp_path / "run"))
    [run] = client.get("/api/runs").json()["runs"]
    assert run["environments"] == [["general", "4", "0.333", "0.8", "0", "0", "1", "2", "0", "0", "0", "1"]]
    assert "not now" in run["notices"][0]["examples"][0]["failure"]
    shutil.copy(AGENTS / "episode.json", folder / "episodes/000004-0.json")
    (folder / "episodes/000005-0.json").write_text("{")
    assert "000005-0.json" in client.get("/api/runs").json()["runs"][0]["notices"][-1]["text"]
    [found] = client.get("/api/runs/0/episodes?text=are you sure").json()["episodes"]
    assert (found["reply"], found["found"], found["reward"]) == ("42", "Are you sure?", 1)
    whole = client.get(f"/api/runs/0/episode?step=0&number={found['episode']}&tokens=true").json()
    assert whole["token_ids"][-3:] == [19, 17, 258] and whole["logprobs"][-4:] == [None, -1, -1, -1]


@pytest.mark.parametrize(
    "reply",
    [
        '<think>hm</think>so<tool_call>{"name": "look", "arguments": {"at": 1}}</tool_call>',
        'hm</think>so<tool_call>{"name": "look", "arguments": {"at": 1}}</tool_call>',  # the template opened it
        '[THINK]hm[/THINK]so[TOOL_CALLS]look[ARGS]{"at": 1}',
        "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>so<|end|>"
        '<|start|>assistant<|channel|>commentary to=functions.look json<|message|>{"at": 1}',
    ],
)
def test_thinking_and_calls_are_told_apart_in_any_familys_marks(reply):
    [message] = with_parts({"messages": messages_of([{"role": "assistant", "content": reply}])})["messages"]
    assert (message["thinking"], message["words"]) == ("hm", "so")
    assert message["calls"] == [{"name": "look", "arguments": {"at": 1}}] and message["content"] == reply
