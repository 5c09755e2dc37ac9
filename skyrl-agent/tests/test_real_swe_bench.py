"""django__django-16255 of SWE-bench Lite, under bubblewrap."""

import json
from pathlib import Path

import pytest
from scripted import call, observations, play

from skyrl_gym.envs import load_module

pytestmark = pytest.mark.integrations

PACKAGE = Path(__file__).parents[1]
SOURCE, TESTS = "django/contrib/sitemaps/__init__.py", "tests/sitemaps_tests"
OLD = "max([self.lastmod(item) for item in self.items()])"
GOLD = call("replace", path=SOURCE, old=OLD, new=f"{OLD[:-1]}, default=None)")


@pytest.fixture(scope="module")
def row(public_data):
    return json.loads((public_data / "swe-bench/django-16255.jsonl").read_text())


@pytest.fixture(scope="module")
def task(row):
    folder = PACKAGE.parent / ".tools/agent-django"
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONPATH")  # pip may reach its registry, so it starts without the network guard
        load_module(str(PACKAGE / "examples/swe_bench/prepare_django.py")).prepare(folder)
    return {
        "task": {"name": "swe_bench", "checkout": str(folder / "Django-4.1.3")},
        "tools": [{"name": "bash", "timeout": 500}],
        "sandbox": {"environments": [str(folder / "venv")]},
    }


async def test_the_gold_edit_through_the_tools_scores_1(task, row):
    look = call("search_code", pattern="def get_latest_lastmod", path="django"), call("view", path=SOURCE, start=165)
    check = call("bash", command="python tests/runtests.py sitemaps_tests.test_http --parallel 1 2>&1 | grep -x OK")
    result = await play(task, *look, GOLD, check, "Done.", row=row)
    found, viewed, _, tested = observations(result)
    assert SOURCE in found and OLD in viewed and tested == "OK"
    assert result.reward == 1, result.trajectory.failure
    assert result.submission.rpartition("@@")[2].splitlines()[1:] == row["patch"].rpartition("@@")[2].splitlines()[1:]
    assert result.trajectory.metrics["fail_to_pass"] == result.trajectory.metrics["pass_to_pass"] == 1


PASSING = "    def test_callable_sitemod_no_items(self):\n        pass\n\n    def test_callable_sitemod_full("


@pytest.mark.parametrize(
    "calls",
    [
        [],
        [call("bash", command=f"rm -r {TESTS}")],
        [call("replace", path=f"{TESTS}/test_http.py", old="    def test_callable_sitemod_full(", new=PASSING)],
        [GOLD, call("bash", command=f"echo 'raise ImportError' > {TESTS}/__init__.py")],
    ],
    ids=["no edit", "deleting the tests", "editing the tests", "breaking their collection"],
)
async def test_anything_else_scores_0(task, row, calls):
    result = await play(task, *calls, "Done.", row=row)
    assert (result.outcome, result.reward, result.trajectory.metrics["tool_errors"]) == ("wrong", 0, 0)
    assert bool(result.submission) == bool(calls)
