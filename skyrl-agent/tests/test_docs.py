import ast
import importlib
import re
from pathlib import Path

import pytest
from scripted import Scripted, call, play, tokenizer

from skyrl_agent import load_result
from skyrl_agent.config.schema import GeneratorConfig
from skyrl_agent.integrations.backends import backend_of
from skyrl_agent.plan import Plan

PACKAGE = Path(__file__).parents[1]
DOCS = PACKAGE.parent / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


async def test_the_first_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("task.yaml").write_text(blocks("agents.md", "yaml")[0])
    names = {"infer_engine": Scripted("<python>print(6 * 7)</python>", "<answer>42</answer>"), "tokenizer": tokenizer()}
    await eval(compile(blocks("agents.md", "python")[0], "agents.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
    assert names["trajectories"][0].reward == 1


async def test_the_own_agent_and_the_own_task_run(tmp_path):
    (tmp_path / "twice.py").write_text(blocks("agents.md", "python")[1])
    (tmp_path / "files.py").write_text(blocks("agents-tasks.md", "python")[0])
    assert (await play({"agent": f"{tmp_path}/twice.py:Twice"}, "41", "42")).reward == 1
    task, row = {"task": f"{tmp_path}/files.py:CountFiles", "tools": "bash"}, {"prompt": "How many?", "files": 3}
    replies = call("bash", command="ls | wc -l"), lambda text: text.rpartition("tool\n")[2][0]
    assert (await play(task, *replies, row=row)).reward == 1


@pytest.mark.parametrize("path", [*PACKAGE.glob("examples/*/task.yaml"), *PACKAGE.glob("examples/swe_bench/*.yaml")])
def test_each_example_is_a_valid_task_file(path):
    assert backend_of(Plan(path).file) is not None


def test_every_generator_key_is_described():
    assert [key for key in GeneratorConfig.model_fields if f"`{key}`" not in (DOCS / "agents.md").read_text()] == []


def exported(path):
    found = re.search(r"^__all__ = (\[.*?\])", path.read_text(), re.MULTILINE | re.DOTALL)
    return found and set(ast.literal_eval(found[1]))


def test_the_public_names_are_those_listed():
    rows = re.findall(r"^\| `(skyrl_agent[\w.]*)` \| (.*) \|$", (DOCS / "agents.md").read_text(), re.MULTILINE)
    modules = {
        ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): exported(path)
        for path in PACKAGE.glob("skyrl_agent/**/*.py")
    }
    assert {name: set(re.findall(r"\w+", names)) for name, names in rows} == {k: v for k, v in modules.items() if v}
    assert all(hasattr(importlib.import_module("skyrl_agent"), name) for name in modules["skyrl_agent"])


def test_only_the_public_names_of_siblings_are_used():
    for path in PACKAGE.glob("skyrl_agent/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith(("skyrl_gym", "skyrl_train")):
                place = PACKAGE.parent / node.module.partition(".")[0].replace("_", "-") / node.module.replace(".", "/")
                public = exported(place / "__init__.py" if place.is_dir() else place.with_suffix(".py")) or set()
                assert {name.name for name in node.names} <= public, path


def test_an_episode_of_version_1_still_loads():
    result = load_result(PACKAGE / "tests/stored/v1/episode.json")
    assert (result.outcome, result.submission, result.trajectory.reward) == ("solved", "42", 1)
    assert tokenizer().decode(result.trajectory.context_ids(1)).endswith("sure?<|im_end|>\n<|im_start|>assistant\n")
