import pytest

from skyrl_agent.config.reading import load_task
from skyrl_agent.integrations.backends import backend_of
from skyrl_agent.plan import Plan
from skyrl_gym.error import Error


@pytest.mark.parametrize(
    "text, words",
    [
        ("generator: {max_turn: 3}", "no key 'generator.max_turn'; did you mean 'max_turns'"),
        ("agnet: react", "did you mean 'agent'"),
        ("agent: {tool_fromat: tags}", "no key 'agent.tool_fromat'; did you mean 'tool_format'"),
        ("agent: reakt", "no agent 'reakt'; did you mean 'react'"),
        ("agent: skyrl_agent:Task", "not a subclass of skyrl_agent.Agent"),
        ("task: skyrl_agent:Task", "abstract method 'grade'"),
        ("task: missing.py:Mine", "there is no file"),
        ("agent: program", "'agent.command' is required"),
        ("tools: [{name: bash, timeuot: 3}]", "did you mean 'timeout'"),
        ("tools: [{name: search, corpus: none.csv}]", "there is no file none.csv"),
        ("task: memagent\ntools: python", "tools would have no effect"),
        ("dispatcher: {run: 8, set_up: 8, runtimes: 16}", "leave one for grading"),
        ("dispatcher: {name: batch, run: 8}", "no key 'dispatcher.run'"),
        ("generator: {max_turns: 0}", "'generator.max_turns' cannot be 0"),
        ("generator: {max_turns: yes}", "'generator.max_turns' cannot be True"),
        ("generator: {max_seconds: .inf}", "finite"),
        ("agent: coding\nsandbox: {image: python}", "sandbox: image would have no effect"),
        ("task: {timeout: 60}", "task: timeout would have no effect"),
        ("backend: openai", "'backend.url' is required"),
        ("agent: react\nagent: coding", "line 2: the key 'agent' is given twice"),
        ("agent:\n\tname: react", "line 2 is indented with a tab"),
        ("agent:\n  name:\xa0react\n  tool_format: tags", "line 2 has a no-break space"),
        ("agent: {tool_format: Tags}", "cannot be 'Tags': Input should be 'native' or 'tags'"),
        ("agent: !!python/object:os.system {}", "line 1"),
        ("- react", "must hold YAML keys"),
        ("1: 2", "1"),
        ("", "must hold YAML keys"),
        ("version: 2", "has version 2"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, words):
    (path := tmp_path / "task.yaml").write_text(text)
    with pytest.raises(Error, match=words):
        backend_of(Plan(path).file)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_as_windows_saves_it(tmp_path, encoding):
    (path := tmp_path / "task.yaml").write_bytes("agent:\r\n  system_prompt: é\r\ntools:\r\n".encode(encoding))
    assert Plan(path).recipe.agent.system_prompt == "é"


def test_paths_start_at_the_task_file_and_overrides_win(tmp_path):
    (tmp_path / "rows.csv").write_text("question,answer\nOne?,1\n")
    (path := tmp_path / "task.yaml").write_text("agent: coding\ndata: {train_data: rows.csv}\ngenerator: {model: a/b}")
    plan = Plan(load_task(path), ["agent.tool_format=tags", "generator.max_seconds=1e2"])
    assert (plan.file.model, plan.file.generator.max_seconds, len(plan.rows("train_data"))) == ("a/b", 100, 1)
    assert (type(plan.recipe.agent).__name__, plan.recipe.agent.tool_format) == ("Coding", "tags")
