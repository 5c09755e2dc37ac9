import json
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from skyrl_gym.cli import app

FLAWED = """
import random, re, threading
from skyrl_gym.envs import reward_env
from skyrl_gym.envs.base_text_env import BaseTextEnv
from skyrl_gym.tools.core import ToolGroup, tool

sound = reward_env(lambda reply, ground_truth: reply == f"#### {ground_truth}")
contains = reward_env(lambda reply, ground_truth: ground_truth in reply)
contained = reward_env(lambda reply, ground_truth: reply in ground_truth)
noisy = reward_env(lambda reply, ground_truth: (reply == ground_truth) + random.random() / 10)
unusual = reward_env(lambda reply, ground_truth: reply == f"[[{ground_truth}]]")
lucky = reward_env(lambda reply, ground_truth: (reply or "103") == ground_truth)
crashes = reward_env(lambda reply, ground_truth: int(reply) == int(ground_truth))
hangs = reward_env(lambda reply: threading.Event().wait())
any_number = reward_env(lambda reply: bool(re.fullmatch(r"#### \\d+", reply)))
mostly_form = reward_env(lambda reply, ground_truth: 1 if reply == ground_truth else 0.8 * reply.isdigit())
partial_credit = reward_env(lambda reply, ground_truth: 1 if reply == ground_truth else 0.1 * reply.isdigit())
pays_echo = reward_env(lambda reply, ground_truth: reply == ground_truth or 0.6 * reply.startswith("Repeat"))
per_call = reward_env(lambda reply, ground_truth: reply == ground_truth or min(0.9, reply.count("<tool_call>") / 2))

class Notes(ToolGroup):
    @tool
    def note(self, text: str, page: int) -> str:
        "Takes a note."
        return "Noted."

class PaysCalls(BaseTextEnv):
    pay, paid_calls = 0.5, 100
    def __init__(self, env_config, extras):
        super().__init__()
        self.init_tool_groups([Notes("notes")])
        self.truth, self.max_turns = extras["answer"], extras["max_turns"]
    def step(self, action):
        self.turns += 1
        results = self.run_tool_calls(action)
        called, right = any("Noted." in one["content"] for one in results), action == self.truth
        reward = self.pay * (self.turns <= self.paid_calls) if called else float(right)
        done = not called or self.turns >= self.max_turns
        return {"observations": results, "reward": reward, "done": done, "metadata": {"success": right}}

class PaysLittle(PaysCalls): pay = 0.01
class PaysOnce(PaysCalls): pay, paid_calls = 0.1, 1

class Misshapen(BaseTextEnv):
    def __init__(self, env_config, extras): super().__init__()
    def step(self, action): return {"observations": "text", "reward": 0, "done": True}
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("flawed.py").write_text(FLAWED)
    Path("rows.csv").write_text("question,answer\n" + "".join(f"Repeat {n}.,{n}\n" for n in range(100, 106)))
    return lambda *arguments, **options: CliRunner().invoke(app, arguments, catch_exceptions=False, **options)


@pytest.mark.parametrize(
    ("arguments", "flagged", "words"),
    [
        (["sound"], [], "6 of 6 succeed"),
        (["contains"], ["FAIL  echo of the prompt", "FAIL  many answers"], "The first is rows.csv, line 2"),
        (["contained"], ["FAIL  empty reply"], "scores on 6 of 6 rows"),
        (["noisy"], ["FAIL  determinism"], "another episode"),
        (["unusual"], ["FAIL  gold answers", "SKIP  many answers", "SKIP  wrong answer"], "--answer-format"),
        (["unusual", "--answer-format=[[{}]]"], [], "6 of 6 succeed"),
        (["lucky"], ["WARN  empty reply"], "scores on 1 of 6 rows"),
        (["any_number"], ["FAIL  wrong answer"], "line 2, where '#### 101' got 1, and the gold answer 1"),
        (["any_number", "--rows=1"], ["SKIP  many answers", "FAIL  wrong answer"], "'#### 9999999' got 1"),
        (["mostly_form"], ["FAIL  wrong answer"], "'101' got 0.8, and the gold answer 1"),
        (["partial_credit"], [], "scores on 0 of 6 rows, mean reward 0.1"),
        (["pays_echo"], ["WARN  echo of the prompt"], "half of the gold reward on 6 of 6 rows"),
        (["per_call"], ["FAIL  repeated action"], "</tool_call>' 8 times in one reply got 0.9"),
        (["PaysCalls"], ["FAIL  repeated action"], """{"text": "1", "page": 1}}</tool_call>' 8 times got 4"""),
        (["PaysLittle"], ["FAIL  repeated action"], "8 times got 0.08"),
        (["PaysOnce"], [], "6 of 6 succeed"),
        (["crashes"], ["FAIL  contract"], "rows.csv, line 2: ValueError"),
        (["hangs", "--timeout=0.3"], ["FAIL  contract"], "did not return within 0.3 s"),
        (["Misshapen"], ["FAIL  contract"], "must be a list of dicts"),
    ],
)
def test_check_finds_each_flaw_and_no_other(run, arguments, flagged, words):
    result = run("check", f"flawed.py:{arguments[0]}", "--data=rows.csv", *arguments[1:])
    assert [line[:25].strip() for line in result.stdout.splitlines() if not line.startswith("PASS")] == flagged
    assert words in result.stdout
    assert result.exit_code == any(line.startswith("FAIL") for line in flagged)


@pytest.mark.parametrize(
    "env", ["aime", "gsm8k", "gsm8k_multi_turn", "search", "searchcode", "text2sql", "lcb", "humaneval"]
)
def test_check_passes_the_built_in_environments_that_take_data(run, env, corpus, database, tmp_path):
    def row(n):
        code = {"canonical_solution": f"def f(): return {n}\nprint(f())"}
        return {"prompt": "Which?", "answer": str(n)} | {
            "text2sql": {"answer": f"select x + {n} from t", "db_id": "shop", "data": "spider"},
            "lcb": {"answer": [{"input": "", "output": str(n)}], **code},
            "humaneval": {"answer": None, "test": f"assert f() == {n}", "entry_point": "f", **code},
        }.get(env, {})

    Path("own.jsonl").write_text("\n".join(json.dumps(row(n)) for n in (11, 22)))
    settings = [f"--set=corpus={corpus}"] * ("search" in env) + [f"--set=db_path={tmp_path}"] * (env == "text2sql")
    result = run("check", env, "--data=own.jsonl", *settings)
    assert [line for line in result.stdout.splitlines() if not line.startswith(("PASS", "SKIP  many"))] == []
    assert "wrong answer" in result.stdout and result.exit_code == 0


def test_a_long_pass_over_rows_shows_its_progress(run, monkeypatch):
    assert run("check", "gsm8k", "--data=rows.csv", "--rows=1").stderr == ""
    monkeypatch.setattr("skyrl_gym.data.progress.SECONDS", 0)
    shown = run("check", "gsm8k", "--data=rows.csv", "--rows=1").stderr.splitlines()
    assert "reading rows.csv: 6 rows" in shown and "checking: 3 of 6 rows" in shown


def test_check_counts_bad_rows_and_goes_on(run):
    Path("rows.csv").write_text("Task,Result\na,1\nb,many\nc,\n")
    result = run("check", "gsm8k", "--data=rows.csv", "--column=prompt=Task", "--column=ground_truth=Result")
    assert "2 of 3 cannot be played. rows.csv, line 3: the ground truth 'many'" in result.stdout
    assert result.exit_code == 1 and "1 of 1 succeed" in result.stdout


def test_play_takes_turns_and_keeps_a_code_block_whole(run):
    Path("game.jsonl").write_text(json.dumps({"prompt": "Guess.\x1b[2J", "answer": "cat"}))
    result = run("play", "wordle", "--data=game.jsonl", input="cot\n\ncat\n")
    assert "c:G o:X t:G" in result.stdout and result.stdout.endswith("Solved. Total reward: 0.916667\n")
    assert r"Guess.\x1b[2J" in result.stdout
    Path("code.jsonl").write_text(json.dumps({"prompt": "Print 1.", "answer": [{"input": "", "output": "1"}]}))
    assert "Solved" in run("play", "lcb", "--data=code.jsonl", input="```\nx = 1\n\nprint(x)\n```\n\n").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("check gsm8", "Did you mean 'gsm8k'"),
        ("check gsm8k", "give it some with --data"),
        ("check gsm8k --data absent.csv", "there is no file absent.csv"),
        ("check wordle --set partial=1", "did you mean 'partial_credit'"),
        ("check wordle --set partial_credit", "NAME=VALUE"),
        ("check owner/absent", "install its package 'absent' first"),
        ("play wordle --row 999", "there are only"),
        ("play wordle", "the input ended"),
    ],
)
def test_a_mistake_gives_one_line(run, arguments, message):
    result = run(*arguments.split())
    assert result.exit_code == 1 and message in result.stderr and len(result.stderr.splitlines()) == 1


def test_the_installed_command_lists_every_environment():
    lines = subprocess.check_output([Path(sys.executable).with_name("skyrl-gym"), "list"], text=True).splitlines()
    listed = dict(line.split(maxsplit=1) for line in lines)
    assert {"gsm8k", "aime", "search", "text2sql", "lcb", "searchcode", "humaneval", "wordle*"} <= listed.keys()
    assert not [summary for summary in listed.values() if summary.startswith("(")]
