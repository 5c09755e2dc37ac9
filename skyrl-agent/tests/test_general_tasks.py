import json

import pytest
from scripted import CHATML, call, observations, play

from skyrl_gym.error import ConfigError, DataError


@pytest.mark.parametrize(
    "gold, reply, right",
    [
        ("1250", "<answer>$1,250.00</answer>", True),
        ("0.5", r"So it is \boxed{\frac{1}{2}}.", True),
        ("-3", "Answer: -3", True),
        ("Six sevens make 42.\n#### 42", "<answer>42 apples</answer>", True),
        (18, "Three sixes.\n#### 18", True),
        ("x^2+2x+1", "<answer>(x+1)^2</answer>", True),
        ("42", "It's a total of 42, I think.", True),
        ("2,5", "<answer>2, 5</answer>", True),
        ("2,5", "<answer>2.5</answer>", False),
        ("10!", "<answer>10</answer>", False),
        ("[0,100]", "<answer>100</answer>", False),
        *(("2", f"<answer>{wrong}</answer>", False) for wrong in ("ln 2", "2 + i", "x - 2")),
        ("2", "<answer>2x</answer>", False),
        ("18", "<answer>1.8</answer>", False),
        ("4", "<answer>4</answer> No: <answer>-4</answer>", False),
        ("4", "<answer>3 or 4</answer>", False),
        ("4", "<think><answer>4</answer></think>I give up.", False),
    ],
)
async def test_mathematics_goes_by_the_value_of_the_last_answer(gold, reply, right):
    assert (await play({}, reply, row={"question": "?", "answer": gold})).reward == right


async def test_the_python_tool_runs_in_the_sandbox():
    result = await play(
        {"tools": [{"name": "python", "timeout": 60}]}, call("python", code="print(6 * 7)"), "Answer: 42"
    )
    assert (observations(result), result.reward) == (["42"], 1)


async def test_a_question_is_answered_by_search(tmp_path):
    (corpus := tmp_path / "corpus.csv").write_text("title,text\nRome,Rome is the capital of Italy.\nBrie,A cheese.\n")
    task = {"task": {"grader": "qa"}, "tools": [{"name": "search", "corpus": str(corpus)}]}
    row = {"question": "Italy's capital?", "golden_answers": ["Roma", "Rome"]}
    result = await play(task, "<search>capital</search>", "<answer>rome.</answer>", row=row)
    assert "capital of Italy" in observations(result)[0] and result.reward == 1


FUNCTION = {"prompt": "Write double(x).", "entry_point": "double", "test": "assert double(4) == 8"}
PROGRAM = {"prompt": "Double a number.", "answer": json.dumps([{"input": "4", "output": "8", "testtype": "stdin"}])}


@pytest.mark.parametrize(
    "row, code, reward",
    [
        (FUNCTION, "def double(x): return 2 * x", 1),
        (FUNCTION, "def double(x): return x", 0),
        (PROGRAM, "print(2 * int(input()))", 1),
        (PROGRAM, "", 0),
    ],
)
async def test_code_is_judged_by_its_tests(row, code, reward):
    assert (
        await play({"task": {"grader": "code", "timeout": 60}}, f"```python\n{code}\n```", row=row)
    ).reward == reward


@pytest.mark.parametrize("grader, words", [("math", "no ground truth"), ("code", "no ground truth")])
async def test_a_row_that_cannot_be_graded_is_refused_before_it_is_played(grader, words):
    with pytest.raises(DataError, match=f"the test: .*{words}"):
        await play({"task": {"grader": grader}}, row={"question": "?"})


@pytest.mark.parametrize(
    "settings, words",
    [
        ({"task": {"answer_file": "a"}, "tools": ["python"]}, "no tool works there"),
        ({"sandbox": {"memory_mb": 99}}, "sandbox would have no effect"),
        ({"tools": ["bash"], "generator": {"tool_timeout": 60}}, "120 s must be under generator.tool_timeout"),
    ],
)
async def test_parts_that_cannot_work_together_are_refused(settings, words):
    with pytest.raises(ConfigError, match=words):
        await play(settings)


@pytest.mark.parametrize(("reply", "score"), [("Is it <answer>42</answer>? No", 0), ("</think><answer>42</answer>", 1)])
async def test_an_answer_in_thinking_that_the_prompt_opened_earns_nothing(reply, score):
    template = CHATML.replace("assistant\n{% endif", "assistant\n<think>\n{% endif")
    assert (await play({}, reply, template=template)).reward == score
