import asyncio
import itertools
import math
import threading

import pytest
from scripted import ROW, WITH_TOOLS, Scripted, call, ids_of, observations, play, tokenizer

from skyrl_agent import AutoAgentRunner, Task
from skyrl_gym.tools.core import ToolGroup, tool


class Sums(ToolGroup):
    @tool
    def add(self, first: int, second: int) -> int:
        """Adds two numbers."""
        return first + second

    @tool
    def echo(self, text: str) -> str:
        """Says it back."""
        if text == "hang":
            threading.Event().wait(600)
        if text == "raise":
            raise OSError("the disk is gone")
        return text


class Fixed(Task):
    reward: str

    def grade(self, runtime, row, submission):
        return {"nan": math.nan, "text": "1", "half": 0.5}[self.reward]


def task(tool_format="native", **generator):
    return {"agent": {"tool_format": tool_format}, "tools": [f"{__file__}:Sums"], "generator": generator}


ADD, RIGHT = call("add", first=40, second=2), "<answer>42</answer>"


async def test_a_native_call_is_run_and_the_answer_is_graded():
    result = await play(task(), ADD, RIGHT, template=WITH_TOOLS)
    assert (result.outcome, result.submission, result.trajectory.reward) == ("solved", "42", 1.0)
    assert result.trajectory.messages[3] == {"role": "tool", "name": "add", "content": "42"}
    assert tokenizer().decode(result.trajectory.context_ids(0)).startswith('<|im_start|>tools\n[{"type": "function"')


async def test_a_tag_ends_the_reply_so_that_no_result_is_made_up():
    result = await play(
        task("tags"), "<echo>hi</echo><result>made up</result>", '<add>{"first": 1, "second": 2}</add>', RIGHT
    )
    assert observations(result) == ["<result>hi</result>", "<result>3</result>"]
    assert "<echo>text</echo>: Says it back." in result.trajectory.messages[0]["content"]
    assert "made up" not in tokenizer().decode(result.trajectory.context_ids(2))


@pytest.mark.parametrize(
    "reply, complaint",
    [
        ("<tool_call>{oops</tool_call>", "a tool call is JSON"),
        ('<tool_call>{"name": "add"', "was not closed"),
        ("<echo>never closed", "was not closed"),
        (call("subtract"), "there is no tool 'subtract'"),
        (call("add", first="x", second=1), "first: Input should be a valid integer"),
        (call("add", first=1), "second: Field required"),
    ],
)
async def test_a_malformed_call_is_an_observation(reply, complaint):
    result = await play(task(), reply, RIGHT)
    assert complaint in observations(result)[0]
    assert (result.outcome, result.trajectory.metrics["tool_errors"]) == ("solved", 1)


async def test_each_turn_holds_the_ids_that_the_sampler_saw_and_drew():
    apart = [*ids_of("a", "b"), *tokenizer().encode(ADD), tokenizer().eos_token_id]
    sampler = Scripted(apart, ADD, RIGHT)
    trajectory = (await play(task(), sampler=sampler)).trajectory
    assert [trajectory.context_ids(turn) for turn in range(3)] == sampler.seen
    assert sampler.seen[2][len(sampler.seen[0]) :][: len(apart)] == apart
    assert (
        sum(len(turn.context.new_ids) + len(turn.reply.ids) for turn in trajectory.turns) == len(sampler.seen[2]) + 20
    )
    assert len({params.seed for params in sampler.params}) == 3


async def test_what_a_tool_returns_is_never_the_answer():
    result = await play(task(), call("echo", text=RIGHT), "I am done.")
    assert (observations(result), result.outcome, result.trajectory.masked) == ([RIGHT], "wrong", False)


async def never(text):
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    "limit, replies, ended_by",
    [
        ({"max_turns": 2}, [ADD], "max_turns"),
        ({"max_sampled_tokens": 200}, [ADD], "max_tokens"),
        ({"max_sequence_length": 900}, [ADD], "max_sequence_length"),
        ({"max_generate_length": 100}, [ADD, "and so on " * 20], "max_tokens"),
        ({"max_seconds": 2}, [ADD, never], "max_seconds"),
    ],
)
async def test_an_episode_cut_by_a_limit_is_no_wrong_answer_and_is_masked(limit, replies, ended_by):
    result = await play(task(**limit), *replies)
    trajectory = result.trajectory
    assert (result.outcome, trajectory.ended_by, trajectory.masked, trajectory.reward) == ("cut", ended_by, True, 0)
    last = trajectory.turns[-1]
    assert len(trajectory.turns) <= limit.get("max_turns", 99)
    assert sum(len(turn.reply.ids) for turn in trajectory.turns) <= limit.get("max_sampled_tokens", math.inf)
    assert len(last.context) + len(last.reply.ids) <= limit.get("max_sequence_length", math.inf)


async def test_a_model_that_hangs_after_a_reply_is_a_failure():
    result = await play(task(sample_timeout=2), ADD, never)
    assert (result.outcome, result.reward) == ("failed", None) and "sample_timeout" in result.trajectory.failure.message


async def test_masking_can_be_turned_off():
    result = await play(task(max_turns=1, mask_cut=False), ADD)
    assert (result.outcome, result.trajectory.masked) == ("cut", False)


@pytest.mark.parametrize(
    "settings, reply, kind, words",
    [
        (task(), call("echo", text="raise"), "environment", "the disk is gone"),
        (task(tool_timeout=0.2), call("echo", text="hang"), "timeout", "the tool 'echo' took more than 0.2 s"),
        (task(), lambda text: 1 / 0, "sampler", "ZeroDivisionError"),
        (task(max_seconds=0.2), never, "timeout", "max_seconds"),
        (task(max_sequence_length=50), RIGHT, "prompt_too_long", "max_sequence_length"),
        ({"task": {"name": f"{__file__}:Fixed", "reward": "nan"}}, RIGHT, "reward", "nan, not a finite number"),
        ({"task": {"name": f"{__file__}:Fixed", "reward": "text"}}, RIGHT, "reward", "not a finite number"),
    ],
)
async def test_broken_infrastructure_is_a_failure_and_no_zero(settings, reply, kind, words):
    result = await play(settings, reply)
    assert (result.outcome, result.trajectory.reward, result.trajectory.failure.kind) == ("failed", None, kind)
    assert words in result.trajectory.failure.message


async def test_a_batch_keeps_its_order_whichever_episode_ends_first():
    async def slower_first(text):
        number = int(text.split("Say ")[1][0])
        await asyncio.sleep((5 - number) / 100)
        return f"<answer>{number}</answer>"

    rows = [{"question": f"Say {number}", "answer": 3} for number in range(5)]
    trajectories = await AutoAgentRunner.from_task({}, Scripted(slower_first), tokenizer()).run(rows)
    assert [trajectory.reward for trajectory in trajectories] == [0, 0, 0, 1, 0]


def test_a_runner_serves_one_event_loop_after_another():
    runner = AutoAgentRunner.from_task({"dispatcher": {"run": 1}}, Scripted(RIGHT), tokenizer())
    batches = [asyncio.run(runner.run([ROW] * 4)) for _ in range(2)]
    assert [trajectory.reward for trajectory in itertools.chain(*batches)] == [1] * 8
