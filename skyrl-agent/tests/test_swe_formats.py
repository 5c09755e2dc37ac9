"""A row in the published layout of each SWE data set, about one small repository, and `skyrl-agent check` on them."""

import asyncio
import json
import sys
import venv
from pathlib import Path

import pytest
from images import image_of_host
from repository import FIX, commit, git, make_instance
from scripted import call, observations, play
from typer.testing import CliRunner

from skyrl_agent.cli import app
from skyrl_agent.plan import Plan
from skyrl_agent.tasks.swe_bench.task import instance_of

IMAGES = {"task": "swe_bench", "sandbox": {"backend": "podman"}}
WITH_PYTEST = {"environments": [sys.prefix], "variables": {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}}
GOOD, BAD = "def add(a, b):\n    return a + b\n", "def add(a, b):\n    return a - b\n"
ADD, ZERO = "tests/test_sums.py::Sums::test_add", "tests/test_sums.py::Sums::test_zero"
SMITH = "oauthlib__oauthlib.1fd52536"


def bash(command):
    return call("bash", command=command)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clones") / "sums"
    return folder, make_instance(folder)


@pytest.fixture(scope="module")
def rows(clone):
    folder, plain = clone
    common = {**plain, "hints_text": "", "created_at": "2023-01-01T00:00:00Z", "version": "1.0"}
    diffs = [
        {"header": {"file": {"path": "sums.py"}, "misc_line": None}, "old_file_content": BAD, "new_file_content": GOOD}
    ]
    return {
        "verified": common
        | {"instance_id": "psf__requests-1142", "repo": "psf/requests", "difficulty": "<15 min fix"}
        | {"FAIL_TO_PASS": json.dumps([ADD]), "PASS_TO_PASS": json.dumps([ZERO])}
        | {"environment_setup_commit": plain["base_commit"]},
        "gym": common
        | {"instance_id": "Project-MONAI__MONAI-6975", "repo": "Project-MONAI/MONAI"}
        | {"FAIL_TO_PASS": [ADD], "PASS_TO_PASS": [ZERO]},
        "smith": {
            "instance_id": f"{SMITH}.func_basic__09vlzwgc",
            "patch": git(folder, "diff", "HEAD", plain["base_commit"], "--", "sums.py"),
            "FAIL_TO_PASS": [ADD],
            "PASS_TO_PASS": [ZERO],
            "image_name": "jyangballin/swesmith.x86_64.oauthlib_1776_oauthlib.1fd52536",
            "repo": f"swesmith/{SMITH}",
            "problem_statement": "add subtracts.",
        },
        "r2e": {
            "repo_name": "aiohttp",
            "docker_image": f"namanjain12/aiohttp_final:{'f0' * 20}",
            "commit_hash": "f0" * 20,
            "parsed_commit_content": json.dumps({"file_diffs": diffs, "new_commit_hash": "f0" * 20}),
            "execution_result_content": "{}",
            "modified_files": ["sums.py"],
            "prompt": f"Write an issue for this commit: {GOOD}",
            "problem_statement": "[ISSUE]\nadd subtracts.\n[/ISSUE]",
            "expected_output_json": json.dumps(
                {"Sums.test_add": "PASSED", "Sums.test_zero": "PASSED", "test_x": "FAILED"}
            ),
        },
    }


def written(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def loaded(tmp_path, *rows):
    return Plan({**IMAGES, "data": {"val_data": written(tmp_path / "rows.jsonl", *rows)}}).rows("val_data")


def test_each_loads_with_its_issue_and_its_image_and_a_docker_image_wins(rows, tmp_path, caplog):
    read = loaded(tmp_path, *rows.values(), rows["smith"] | {"problem_statement": ""})
    assert [row.prompt[0]["content"] for row in read] == ["add subtracts."] * 4
    assert [instance_of(row).official_image for row in read] == [
        "docker.io/swebench/sweb.eval.x86_64.psf_1776_requests-1142:latest",
        "docker.io/xingyaoww/sweb.eval.x86_64.project-monai_s_monai-6975:latest",
        rows["smith"]["image_name"],
        rows["r2e"]["docker_image"],
    ]
    assert "1 rows have no problem_statement" in caplog.text
    own = loaded(tmp_path, *(row | {"docker_image": "mine:1", "image": "theirs"} for row in rows.values()))
    assert {instance_of(row).official_image for row in own} == {"mine:1"}


def test_image_names_are_those_of_the_makers_packages(rows, tmp_path):
    from swebench.image_builder.image_spec import ImageSpec

    verified, smith = map(instance_of, loaded(tmp_path, rows["verified"], rows["smith"] | {"image_name": None}))
    theirs = ImageSpec(instance_id=verified.instance_id, dockerfile="FROM scratch", namespace="swebench").name
    assert verified.official_image == f"docker.io/{theirs}"
    assert smith.official_image == sys.modules["swesmith.profiles"].registry.get(SMITH).image_name


@pytest.fixture
def task(clone):
    return {"task": {"name": "swe_bench", "checkout": str(clone[0])}, "sandbox": WITH_PYTEST}


@pytest.mark.parametrize("name", ["verified", "gym", "smith"])
async def test_the_fix_scores_1_and_a_wrong_one_0(task, rows, name):
    assert (await play(task, FIX, "Done.", row=rows[name])).reward == 1
    wrong = await play(task, call("replace", path="sums.py", old="a - b", new="a"), "Done.", row=rows[name])
    assert (wrong.reward, wrong.trajectory.metrics["pass_to_pass"]) == (0, 1) and f"failing: {ADD}" in wrong.log


async def test_a_smith_agent_sees_the_bug_and_neither_its_history_nor_the_failing_tests(task, rows):
    look = "cat sums.py; ls tests; git cat-file --batch-all-objects --batch | grep -acE 'a [+] b|test_add'"
    skip = "printf 'import pytest\\ndef add(a, b):\\n    pytest.skip()' > sums.py"
    result = await play(task, bash(look), bash(skip), "Done.", row=rows["smith"])
    assert observations(result)[0].startswith(f"{BAD}__init__.py\n0")
    assert result.reward == 0  # swesmith's own report would pass it, since no test fails


def test_mypys_cases_are_chosen_by_name(rows, tmp_path):
    cases = "diff --git a/t.test b/t.test\n+++ b/t.test\n+[case testOne]\n [case testTwo]\n"
    [row] = loaded(tmp_path, rows["gym"] | {"repo": "python/mypy", "test_patch": cases})
    assert instance_of(row)._test_arguments() == ["-k", "testOne or testTwo"]


@pytest.mark.integrations
def test_an_r2e_row_hides_its_tests_and_wants_each_outcome_as_expected(clone, rows, tmp_path):
    git(tmp_path, "clone", "--quiet", str(clone[0]), "testbed")
    (tests := tmp_path / "r2e_tests").mkdir()
    (tests / "test_1.py").write_text(
        (tmp_path / "testbed/tests/test_sums.py").read_text() + "\ndef test_x():\n    assert add(9, 9) == 'x - y'\n"
    )
    git(testbed := tmp_path / "testbed", "checkout", "--quiet", "--detach", clone[1]["base_commit"])
    (testbed / "run_tests.sh").write_text("python -W ignore -m pytest -rA --color=yes r2e_tests")
    with image_of_host(tmp_path, {"testbed": testbed, "r2e_tests": tests}, python=True) as image:
        task, row = {**IMAGES, "sandbox": {"backend": "podman", **WITH_PYTEST}}, rows["r2e"] | {"docker_image": image}
        look = bash("ls -d /r2e_tests r2e_tests run_tests.sh 2>&1 | grep -c 'No such'")
        result = asyncio.run(play(task, look, FIX, "Done.", row=row))
        assert (result.reward, observations(result)[0]) == (1, "3"), result.log
        also_x = bash("""printf "def add(a, b):\\n    return 'x - y' if a == 9 else a + b" > sums.py""")
        assert asyncio.run(play(task, also_x, "Done.", row=row)).log.endswith("failing: test_x")
        assert "1 rows: 0 cannot" in check(tmp_path, task, row).output


def check(tmp_path, task, *rows):
    file = {**task, "data": {"train_data": written(tmp_path / "rows.jsonl", *rows)}}
    arguments = ["check", written(tmp_path / "task.yaml", file), f"--output-dir={tmp_path / 'out'}"]
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_check_lists_the_rows_that_cannot_be_trained_on_and_keeps_the_others(task, rows, tmp_path):
    gym = rows["gym"]
    bad = [
        gym | {"PASS_TO_PASS": [f"tests/test_sums.py::test_gone_{number}" for number in range(12)]},
        gym | {"FAIL_TO_PASS": [ZERO]},
        gym | {"patch": gym["patch"].replace("a - b", "a * b")},
        gym | {"base_commit": "f" * 40},
    ]
    done = check(tmp_path, task, rows["smith"], *bad)
    assert done.exit_code == 1 and "5 rows: 4 cannot be trained on" in done.output
    found = json.loads((tmp_path / "out/check.json").read_text())["untrainable"]
    words = ["missing: tests/test_sums.py::test_gone_0", "doing nothing scores 1", "does not apply", "base commit"]
    assert [one["origin"][-1] for one in found] == [*"2345"]
    assert all(some in one["problem"] for some, one in zip(words, found, strict=True)), found
    log = (tmp_path / "out/logs" / found[0]["log"]).read_text()
    assert "test session starts" in log and "missing: tests/test_sums.py::test_gone_11" in log
    assert [*map(json.loads, (tmp_path / "out/train_data.jsonl").read_text().splitlines())] == [rows["smith"]]


def test_check_tries_the_answers_of_other_tasks(tmp_path):
    done = check(tmp_path, {"task": "general"}, {"question": "6 times 7?", "answer": "42"}, {"question": "Why?"})
    assert "line 2: the row has no ground truth" in done.output and "2 rows: 1 cannot" in done.output


async def test_each_instance_has_its_own_environment(clone, rows, tmp_path):
    for name in ("requests", "MONAI"):
        venv.create(tmp_path / "envs" / name, symlinks=True)
    file = {"task": {"name": "swe_bench", "checkout": str(clone[0])}, "sandbox": {"environments": "envs/{name}"}}
    path = Path(written(tmp_path / "task.yaml", file))
    for row, name in (("verified", "requests"), ("gym", "MONAI")):
        result = await play(path, bash(f"command -v python; ls {tmp_path}/envs"), "Done.", row=rows[row])
        assert observations(result) == [f"{tmp_path}/envs/{name}/bin/python\n{name}"]


PYPROJECT = """[project]
name = "my.sums"
dynamic = ["version"]
entry-points.plugins.mine = "sums:add"
[tool.setuptools_scm]
write_to = "pkg/_version.py"
"""
SETUP = 'setup(\n    use_scm_version={"write_to": "pkg/_version.py"},\n)\n'
CONFIG = "[metadata]\nname = my.sums\n[options.entry_points]\nplugins =\n    mine = sums:add\n"


@pytest.mark.parametrize("files", [{"pyproject.toml": PYPROJECT}, {"setup.py": SETUP, "setup.cfg": CONFIG}])
async def test_a_checkout_gets_its_metadata_and_its_version_file(rows, tmp_path, files):
    make_instance(folder := tmp_path / "clone")
    base = commit(folder, files | {"pkg/__init__.py": "", ".gitignore": "_version.py\n*-info\n"})
    git(folder, "tag", "v1.0.7")
    code = "import importlib.metadata as m, pkg._version as v; "
    code += "print(m.version('my-sums'), v.version_tuple, *m.entry_points(group='plugins').names)"
    task = {"task": {"name": "swe_bench", "checkout": str(folder)}, "sandbox": WITH_PYTEST}
    result = await play(task, bash(f'python -c "{code}"'), "Done.", row=rows["verified"] | {"base_commit": base})
    assert (observations(result), result.submission) == (["1.0.7 (1, 0, 7) mine"], "")
