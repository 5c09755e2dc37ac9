"""The report and the monitor."""

import gc
import html.parser
import json
import os
import tracemalloc

import pytest
from conftest import ENVS
from envs import HOSTILE

from skyrl_train import RunResult, SkyRLConfig, train
from skyrl_train.entrypoints.terminal import print_evaluation
from skyrl_train.rollout.metrics import OUTCOMES
from skyrl_train.tracking import report
from skyrl_train.tracking.monitor import dashboard
from skyrl_train.tracking.notices import notices
from skyrl_train.tracking.record import Entry, Record
from skyrl_train.tracking.report import write_report
from skyrl_train.tracking.summary import ENVIRONMENT_COLUMNS, environment_table, lowest_samples
from skyrl_train.tracking.tracker import track

SPELT_OUT = r"</pre><script>document.title='ran'</script>\x1b[2J\x1b]0;title\x07\x9b1m[bold red]x[/nothing]"


class Page(html.parser.HTMLParser):
    """A report's tags, and the data that it holds."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.data = [], None
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        if self.data is None and self.tags[-1:] == ["script"]:
            self.data = json.loads(data)


@pytest.fixture
def hostile_run(configure, monkeypatch):
    monkeypatch.setattr(
        "skyrl_gym.rollout.ChatFormat.reply_text", lambda self, ids: HOSTILE
    )  # as the model's reply too
    return train(configure(f"environment.env_class={ENVS}:Hostile")).folder


def test_hostile_text_stays_data_in_the_report(hostile_run):
    page = Page(hostile_run / "report.html")
    assert page.tags.count("script") == 2 and "img" not in page.tags
    assert page.data["runs"][0]["lowest"][0]["reply"] == HOSTILE
    assert "environment/<img src=x onerror=alert(1)>" in page.data["curves"]


def test_hostile_text_stays_text_in_the_monitor(hostile_run, command):
    done = command("monitor", hostile_run, env={**os.environ, "COLUMNS": "200"})
    assert done.returncode == 0 and f"assistant: {SPELT_OUT}" in done.stdout and "\x1b" not in done.stdout
    for expected in ("step 3, not running", "reward/avg_raw_reward", "tool errors", "Lowest rewards", "▁"):
        assert expected in done.stdout
    coloured = command("monitor", hostile_run, env={**os.environ, "FORCE_COLOR": "1", "TERM": "xterm"}).stdout
    assert "\x1b[" in coloured and not any(code in coloured for code in ("\x1b[2J", "\x1b]0", "\x07", "\x9b"))


def test_the_monitor_reads_a_live_run(arguments, start, command, tmp_path):
    process = start("rl", *arguments, "trainer.max_training_steps=100000", "trainer.ckpt_interval=0")
    assert any(line.startswith("step 2/") for line in process.stderr)
    shown = command("monitor", tmp_path / "run", "--once", env={**os.environ, "COLUMNS": "200"}).stdout
    assert ", running" in shown and "policy/logprob_gap" in shown and process.poll() is None


def test_runs_are_compared_in_one_report(configure, command, tmp_path):
    runs = [train(configure(f"trainer.seed={seed}", f"trainer.output_dir={tmp_path / str(seed)}")) for seed in (1, 2)]
    assert command("monitor", *(run.folder for run in runs), "--html", tmp_path / "both.html").returncode == 0
    both = Page(tmp_path / "both.html").data
    assert both["differences"] == [["trainer.seed", "1", "2"]]
    for run, (steps, values) in zip(runs, both["curves"]["reward/avg_raw_reward"], strict=True):
        assert steps == [1, 2, 3]
        assert values == pytest.approx([line["reward/avg_raw_reward"] for line in run.metrics[1:]], rel=1e-5)
    done = command("monitor", tmp_path)
    assert done.returncode == 1 and "not a run folder" in done.stderr


def test_the_table_adds_up_the_steps_and_a_cut_line_is_passed_over(tmp_path):
    steps = [
        {"count": 4, "scored": 1, "avg_reward": 1, "timeouts": 3},
        {
            "count": 4,
            "scored": 3,
            "avg_reward": 0,
            "turns": 12,
            "tool_calls": 5,
            "tool_errors": 2,
            "wrong_answers": 2,
            "cut": 1,
            "errors": 1,
        },
    ]
    lines = [
        json.dumps({"step": at} | {f"episodes/e/{key}": step[key] for key in step}) for at, step in enumerate(steps)
    ]
    (tmp_path / "metrics.jsonl").write_text("\n".join([*lines, '{"step": 3, "epis']))
    [row] = environment_table(Record.read(tmp_path))
    assert row == ["e", "8", "0.250", "1.5", "5", "2", "0", "2", "0", "1", "3", "1"]
    assert [column.replace(" ", "_") for column in ENVIRONMENT_COLUMNS[6:]] == [*OUTCOMES]


def test_the_name_of_a_source_with_no_score_stays_text(capsys, tmp_path):
    scores = {"eval/all/failed": 1, "eval/a/failed": 0, "eval/a/avg_score": 1, "eval/\x1b[2J/failed": 1}
    print_evaluation(RunResult(tmp_path, [{"step": 0, **scores}]))
    assert capsys.readouterr().out.splitlines()[1:3] == ["a: score 1.000  failed 0", r"\x1b[2J  failed 1"]


def test_the_lowest_samples(tmp_path):
    record = Record(tmp_path)
    for step, reward in enumerate([1, -1, None, 0, None, 0]):
        record.add(step, Entry({}, [{"reward": reward}]))
    assert [sample["step"] for sample in lowest_samples(record, 3)] == [4, 1, 5]


@pytest.mark.parametrize(
    "key, values, words, step",
    [
        (
            "reward/avg_raw_reward",
            [0.1] * 5 + [0.9] * 10 + [0.2] * 5,
            "the reward fell from 0.9 around step 8 to 0.2",
            20,
        ),
        ("reward/avg_raw_reward", [0.1] * 5 + [0.9] * 10 + [0.7] * 5, None, None),
        ("reward/avg_raw_reward", [0.9, 0.3, 0.8, 0.4, 0.9, 0.1, 0.6, 0.2, 0.7, 0.1], None, None),  # noise
        ("policy/logprob_gap", [0.01, 0.2, 0.01], "differ by 0.2 on average at step 2", 2),
        ("policy/logprob_gap", [0.01, 0.02], None, None),
        ("rollout/cut_off", [0] * 5 + [0.5, 0.5, 0.5, 0.5, 0], "40% of the replies in the last 5 steps are cut off", 9),
        ("rollout/cut_off", [1] * 5 + [0.1] * 5, None, None),
        ("policy/skipped_updates", [2, 1], "3 updates were skipped", 2),
    ],
)
def test_what_is_wrong_is_said_with_the_step_that_shows_it(tmp_path, key, values, words, step):
    record = Record(tmp_path)
    for at, value in enumerate(values, 1):
        record.take({"step": at, key: value})
    assert [(words in each.text, each.search["step"]) for each in notices(record)] == [(True, step)] * bool(words)


def test_a_report_is_written_without_the_chart_library(tmp_path, monkeypatch):
    write_report([], tmp_path / "with.html")
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    monkeypatch.setattr(report, "_code", report._code.__wrapped__)
    write_report([], tmp_path / "without.html")
    assert ["var uPlot" in (tmp_path / f"{name}.html").read_text() for name in ("with", "without")] == [True, False]


def long_episode(step):
    messages = [{"role": "user", "content": f"{step} {at} " + "word " * 40} for at in range(100)]
    sample = {"phase": "train", "env": "e", "reward": step % 7, "failure": None, "messages": messages}
    return Entry({f"rollout/figure{at}": step / 7 for at in range(50)}, [sample])


def test_the_tracker_holds_no_episode(tmp_path):
    with track(SkyRLConfig(), tmp_path, None) as tracker:
        tracker.log(0, 201, long_episode(0))
        tracemalloc.start()
        for step in range(1, 201):
            tracker.log(step, 201, long_episode(step))
        gc.collect()
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert held < (tmp_path / "samples.jsonl").stat().st_size / 10


def test_the_monitor_parses_each_line_once_and_follows_a_resumed_run(tmp_path, monkeypatch):
    writer, reader, parsed = Record(tmp_path), Record(tmp_path), []
    for step in range(1, 51):
        writer.add(step, long_episode(step))
    reader.refresh()
    writer.add(51, long_episode(51))
    with monkeypatch.context() as patch:
        patch.setattr(json, "loads", lambda text, loads=json.loads: parsed.append(text) or loads(text))
        dashboard(reader.refresh(), running=True, samples=3)
    assert len(parsed) == 2 + 3  # the new step's two lines, and the samples that it shows

    with (tmp_path / "samples.jsonl").open("a") as file:
        file.write('{"step": 52, "cut sh')
    writer.rewind(2)
    for step in range(3, 60):  # by the next refresh the files are longer than they were
        writer.add(step, long_episode(step + 100))
    writer.add(59, Entry({"eval/all/avg_score": 1}))
    assert reader.refresh().series("rollout/figure0") == [(n, (n + 100 * (n > 2)) / 7) for n in range(1, 60)]
    assert [sample["step"] for sample in reader.read_samples(reader.samples)] == [*range(1, 60)]
    assert reader.last == writer.read_metrics()[-1] and reader.latest("eval/all/avg_score") == 1
