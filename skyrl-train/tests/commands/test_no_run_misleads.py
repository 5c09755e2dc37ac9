"""A run says what its numbers alone would hide."""

import logging
import sys

import pytest
from conftest import ENVS
from envs import Letter
from rich.console import Console

from skyrl_train import synthesize, train
from skyrl_train.entrypoints.terminal import print_training
from skyrl_train.tracking.monitor import dashboard
from skyrl_train.tracking.record import Record

ENVIRONMENT = """
from skyrl_gym.envs import reward_env

def score(reply):
    from letter_counts import share
    return share(reply)

letters = reward_env(score)
"""
HELPER = "def share(reply):\n    return reply.count('a') / 4\n"


@pytest.fixture
def own_code(tmp_path, monkeypatch):
    """The setting of an environment whose reward is in a second file, `letter_counts.py`."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "letters.py").write_text(ENVIRONMENT)
    (tmp_path / "letter_counts.py").write_text(HELPER)
    yield f"environment.env_class={tmp_path}/letters.py:letters"
    sys.modules.pop("letter_counts", None)


def shown(folder):
    """The text of the report and of the monitor."""
    console = Console(width=1000)
    with console.capture() as monitor:
        console.print(dashboard(Record.read(folder), running=False, samples=0))
    return (folder / "report.html").read_text(), monitor.get()


def test_a_change_to_the_rewards_code_is_said_and_marked(configure, own_code, tmp_path, caplog):
    first = train(configure(own_code))
    assert "nothing was trained" not in caplog.text
    (tmp_path / "letter_counts.py").write_text(f"# A comment is no change.\n{HELPER}")
    train(configure(own_code))
    assert "nothing was trained" in caplog.messages[-1] and "changed" not in caplog.text

    (tmp_path / "letter_counts.py").write_text(HELPER.replace("'a'", "'b'"))
    for _ in range(2):
        assert train(configure(own_code)).metrics == first.metrics
        for words in ("nothing was trained", "letter_counts.py has changed", "To start anew, give another"):
            assert words in caplog.messages[-1]

    for steps in (5, 6):
        result = train(configure(own_code, f"trainer.max_training_steps={steps}"))
    assert [(line["step"], key) for line in result.metrics for key in line if key.startswith("run/")] == [
        (4, "run/code_changed")
    ]
    report, monitor = shown(result.folder)
    assert "the code changed before step 4" in report and "the code changed before step 4" in monitor
    assert '"marks":[[4,"the code changed"]]' in report


def test_a_changed_setting_is_marked_too(configure):
    train(configure("trainer.max_training_steps=1"))
    result = train(configure("trainer.max_training_steps=2", "environment.skyrl_gym.Letter.weight=2"))
    assert result.metrics[-1]["run/settings_changed"] == 1


def test_synthesize_says_that_its_data_is_the_old_codes(configure, own_code, tmp_path, caplog):
    synthesize(configure(own_code))
    (tmp_path / "letter_counts.py").write_text(HELPER.replace("'a'", "'b'"))
    for _ in range(2):
        caplog.clear()
        synthesize(configure(own_code))
        assert "letter_counts.py has changed, and the data of the first 6 rows stays" in caplog.text


NOTEBOOK = """
from skyrl_gym.envs import reward_env
STEPS, WEIGHT, calls = 3, 1.0, []
def share(reply): return reply.count("a") / 4
def score(reply): return calls.append(reply) or WEIGHT * share(reply)
letters = reward_env(score)
"""


@pytest.mark.parametrize(
    ("old", "new", "changed"), [("3,", "5,", False), ("[]", "[1]", False), ("1.0", "2.0", True), ('"a"', '"b"', True)]
)
def test_in_a_script_or_a_notebook_only_the_code_that_the_reward_reaches_counts(old, new, changed):
    from skyrl_train.checkpoints.code_digests import changed_files, code_digests

    def digests(source):
        exec(source, space := {"__name__": "__main__"})
        return code_digests([space["letters"]])

    assert bool(changed_files(digests(NOTEBOOK), digests("\n" + NOTEBOOK.replace(old, new)))) == changed


def test_failures_stand_beside_the_score(configure, write_rows, capsys):
    rows = [{"prompt": "say", "row": row, "fault": "raise" if row % 2 else None} for row in range(8)]
    faulty = [f"environment.env_class={ENVS}:Faulty", "trainer.max_training_steps=2"]
    print_training(result := train(configure(*faulty, f"data.val_data={write_rows(rows)}")))
    summary, steps = capsys.readouterr()
    score = f"{result.metrics[-1]['eval/all/avg_score']:.3f} (4 of 8 episodes failed)"
    assert f"score after 2 steps: {score}" in summary and f"eval score {score}" in steps
    assert all("leaves out 8 episodes that failed, the last 4 at step 2" in view for view in shown(result.folder))

    print_training(train(configure(*faulty, f"data.val_data={write_rows(rows[1::2])}", "trainer.max_training_steps=3")))
    assert "score after 3 steps: none (4 of 4 episodes failed)" in capsys.readouterr().out


class Fixed(Letter):
    def step(self, action):
        return {"observations": [], "reward": self.env_config.reward, "done": True}


def fixed(reward):
    return [f"environment.env_class={__file__}:Fixed", f"environment.skyrl_gym.Fixed.reward={reward}"]


class Length(Letter):
    """Hardly any two replies earn the same, and one that ends its turn fails, so all that are scored are cut off."""

    def step(self, action):
        return {**super().step(action), "reward": ord(action[0]), "metadata": {"success": False}}


ONE_TOKEN = [f"environment.env_class={__file__}:Length", "generator.sampling_params.max_generate_length=1"]


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ([*ONE_TOKEN, "trainer.algorithm.preset=dapo"], ("max_generate_length", "apply_overlong_filtering")),
        (fixed(0), ("all get the same reward", "n_samples_per_prompt")),
        ([*fixed(0), "trainer.algorithm.preset=dapo"], ("all get the same reward",)),
        ([*fixed(0), "trainer.algorithm.preset=reinforce++", "trainer.max_staleness=1"], ("all get the same reward",)),
        (fixed(1), ("solved already",)),
        ([ONE_TOKEN[0], "generator.max_sequence_length=26"], ("raise generator.max_sequence_length",)),
    ],
)
def test_a_run_that_learns_nothing_says_why_early_and_at_the_end(configure, caplog, settings, advice):
    result = train(configure(*settings, "data.val_data=[]", "trainer.max_training_steps=5"))
    early, last = (message for message in caplog.messages if message.startswith("nothing was learnt"))
    assert "any of the 3 steps" in early and "any of the 5 steps" in last and last == caplog.messages[-1]
    assert all(words in text for words in advice for text in (early, last, *shown(result.folder)))


def test_a_run_that_learns_gets_no_such_word(configure, caplog):
    result = train(configure(f"environment.env_class={ENVS}:Variety"))
    assert "nothing was learnt" not in caplog.text + shown(result.folder)[0]


def test_each_long_pass_over_the_rows_shows_its_progress(configure, caplog, monkeypatch):
    monkeypatch.setattr("skyrl_gym.data.progress.SECONDS", 0)
    with caplog.at_level(logging.INFO):
        train(configure("trainer.max_training_steps=1"))
    assert all(words in caplog.text for words in ("six.jsonl: 3 rows", "checking: 3 of 6", "measuring: 3 of 6"))
