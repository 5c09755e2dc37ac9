"""`skyrl-agent run`, on a server that speaks OpenAI's chat protocol."""

import datetime
import json
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import yaml
from repository import make_instance
from scripted import CHATML, ROW, tokenizer
from typer.testing import CliRunner

from skyrl_agent import AutoAgentRunner, load_result
from skyrl_agent.cli import app
from skyrl_agent.integrations.openai import ChatApi
from skyrl_gym.error import DataError


def completion(content=None, **calls):
    listed = [
        {"id": f"id-{name}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for name, arguments in calls.items()
    ]
    message = {"role": "assistant", "content": content, **({"tool_calls": listed} if listed else {})}
    return 200, {"choices": [{"index": 0, "finish_reason": "stop", "message": message}]}, {}


@pytest.fixture
def write(tmp_path, serve, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows.csv").write_text("question,answer\n" + "".join(f"Say {number},{number}\n" for number in range(4)))

    def task_file(respond, **keys):
        host = serve(lambda path, headers, body: respond(body) if body else (404, "", {}))
        backend = {"name": "openai", "url": f"http://{host}/v1"}
        task = {"data": {"val_data": "rows.csv"}, "generator": {"model": "m"}, "backend": backend, **keys}
        Path("task.yaml").write_text(yaml.safe_dump(task))

    return task_file


def run(*arguments):
    done = CliRunner().invoke(app, ["run", "task.yaml", "--output-dir", "out", *arguments], catch_exceptions=False)
    return done.exit_code, done.output


def asked(body):
    return int(body["messages"][1]["content"][-1])


def test_each_outcome_is_counted_and_only_failures_are_played_again(write, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", key := "x" * 12)
    requests, refusals = [], {2: (403, f"no access for {key}", {}), 3: (400, "context_length_exceeded", {})}

    def respond(body):
        requests.append(number := asked(body))
        if number == 3 and len(body["messages"]) == 2:
            return completion(bash={"command": "true"})
        return refusals.get(number) or completion("<answer>0</answer>")

    write(respond, tools="bash")
    code, output = run()
    assert code == 1 and "1 solved, 1 wrong, 1 cut, 1 failed. Average reward: 0.333" in output and "4/4" in output
    assert "no access for [key]" in output and key not in Path("out/episodes/000002-0.json").read_text()
    del refusals[2], requests[:]
    assert run("dispatcher=batch")[0] == 0 and requests == [2]
    summary = json.loads(Path("out/summary.json").read_text())
    assert (summary["version"], summary["wrong"], summary["avg_reward"]) == (1, 2, 0.25)


def test_the_apis_own_tool_calls_are_answered_by_their_ids(write):
    def respond(body):
        assert body["tools"][0]["function"]["name"] == "bash"
        if (last := body["messages"][-1])["role"] == "user":
            return completion(bash={"command": f"echo {asked(body)}"})
        assert last["tool_call_id"] == body["messages"][-2]["tool_calls"][0]["id"]
        return completion(f"<answer>{last['content']}</answer>")

    write(respond, tools="bash")
    assert "4 solved" in run()[1]
    assert load_result("out/episodes/000001-0.json").trajectory.messages[3]["content"] == "1"


def test_template_variables_go_to_the_api(write):
    write(lambda body: completion(f"<answer>{asked(body) * body['chat_template_kwargs']['times']}</answer>"))
    assert "4 solved" in run("generator.chat_template_kwargs.times=1")[1]


def test_a_resumed_run_tells_the_template_its_first_day(write, tiny_model):
    shutil.copytree(tiny_model, "model")
    Path("model/chat_template.jinja").write_text("{{ strftime_now('%Y-%m-%d') }} {{ mood }}" + CHATML)
    generator = {"model": "model", "max_generate_length": 1, "chat_template_kwargs": {"mood": "calm"}}
    write(None, generator=generator, backend={"name": "skyrl-train", "engine": {"kv_cache_tokens": 2048}})
    run()
    Path("out/run.json").write_text(json.dumps(json.loads(Path("out/run.json").read_text()) | {"date": "2001-02-03"}))
    Path("out/episodes/000001-0.json").unlink()
    run()
    results = [load_result(f"out/episodes/00000{row}-0.json") for row in (0, 1)]
    starts = [tokenizer().decode(result.trajectory.context_ids(0))[:15] for result in results]
    assert starts == [f"{datetime.date.today()} calm", "2001-02-03 calm"]


def test_swe_bench_predictions_are_in_the_official_format(write):
    from swebench.harness.utils import get_predictions_from_file

    row = make_instance(Path("sums").absolute())
    edit = completion(replace={"path": "sums.py", "old": "a - b", "new": "a + b"})
    task = {"name": "swe_bench", "checkout": "sums"}  # by default the tests run under pytest
    row.update(FAIL_TO_PASS=["tests/test_sums.py::Sums::test_add"], PASS_TO_PASS=[])
    Path("rows.jsonl").write_text(json.dumps(row))
    write(
        lambda body: edit if len(body["messages"]) == 2 else completion("Done."),
        task=task,
        sandbox={"environments": sys.prefix},
    )
    assert "1 solved" in run("data.val_data=rows.jsonl")[1]
    [prediction] = get_predictions_from_file("out/predictions.jsonl", "", "")
    assert prediction == {"instance_id": "us__sums-1", "model_name_or_path": "m", "model_patch": row["patch"]}


def test_another_runs_files_are_never_overwritten(write):
    write(lambda body: completion("1"))
    run()
    before = Path("out/episodes/000001-0.json").read_text()
    assert "a run with other generator" in run("generator.seed=1")[1]
    Path("out/episodes/000000-0.json").write_text('{"version": 1, "trajectory": {"turns": 3}}')
    assert "damaged at trajectory.turns" in run()[1]
    Path("rows.csv").write_text("question,answer\nSay 1,2\n")
    assert "a run with other rows" in run()[1] and Path("out/episodes/000001-0.json").read_text() == before
    assert "holds other files" in run("--output-dir", ".")[1]


OWN_TASK = """
from skyrl_agent import Task

class Own(Task):
    def grade(self, runtime, row, submission):
        return 1
"""


@pytest.mark.parametrize("edited", ["own.py", "corpus.csv"])
def test_an_edit_to_the_users_code_or_corpus_makes_it_another_run(write, edited):
    Path("own.py").write_text(OWN_TASK)
    Path("corpus.csv").write_text("text\nSome words\n")
    tools = [{"name": "search", "corpus": "corpus.csv"}]
    write(lambda body: completion("1"), task="own.py:Own", tools=tools)
    assert run()[0] == 0 and run()[0] == 0
    Path(edited).write_text(Path(edited).read_text() + "# more\n")
    assert "a run with other files" in run()[1]


def test_only_what_differs_from_the_defaults_tells_runs_apart(write):
    write(lambda body: completion("1"), tools="bash", sandbox={"variables": {"TOKEN": "hidden"}})
    assert run("agent.tool_format=tags")[0] == 0
    stored = json.loads(Path("out/run.json").read_text())
    assert (stored["generator"], stored["sandbox"]) == ({"model": "m"}, {"variables": ["TOKEN"]})
    assert run("agent.tool_format=tags", "generator.seed=0")[0] == 0
    assert "a run with other agent;" in run()[1]


def test_a_folder_of_failures_alone_serves_the_mended_run(write):
    write(lambda body: completion("1") if body["model"] == "mended" else (403, "no such model", {}))
    assert "4 failed" in run()[1]
    assert "1 solved, 3 wrong, 0 cut, 0 failed" in run("generator.model=mended")[1]


def test_a_run_that_is_terminated_cleans_up_and_goes_on_later(write, tmp_path):
    requests, stuck = [], threading.Event()

    def respond(body):
        requests.append(number := asked(body))
        if number == 2 and not stuck.is_set():
            stuck.set()
            return completion(bash={"command": "sleep 1000"})
        return completion(str(number))

    write(respond, tools="bash", dispatcher={"name": "batch", "workers": 1})
    (scratch := tmp_path / "t").mkdir()
    command = [
        "env",
        f"TMPDIR={scratch}",
        Path(sys.executable).with_name("skyrl-agent"),
        "run",
        "task.yaml",
        "--output-dir=out",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert stuck.wait(300) and "another process is using" in run()[1]
            time.sleep(0.2)
            process.send_signal(signal.SIGTERM)
            said = process.communicate(timeout=300)[1]
        finally:
            process.kill()
    assert (process.returncode, "Traceback" in said, list(scratch.iterdir())) == (130, False, [])
    assert "4 solved" in run()[1] and requests == [0, 1, 2, 2, 3]


async def test_the_runner_takes_a_dict_and_a_chat_apis_reward_is_on_the_trajectory(serve):
    api = ChatApi(f"http://{serve(lambda *request: completion('<answer>42</answer>'))}/v1", "m")
    runner = AutoAgentRunner.from_task({}, api)
    right, wrong = await runner.run([ROW, {**ROW, "answer": "7"}])
    assert [(each.reward, each.success) for each in (right, wrong)] == [(1, True), (0, False)]
    result = await runner.play(ROW)
    assert (result.reward, result.trajectory.reward, result.submission) == (1, 1, "42")
    with pytest.raises(DataError, match="must be a Row or a dict of columns, not str"):
        await runner.play("What is 6 times 7?")
    await api.aclose()
