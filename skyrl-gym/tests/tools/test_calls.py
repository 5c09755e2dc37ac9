import json
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scripted import WITH_TOOLS, ScriptedSampler, play, tokenizer
from transformers.utils import get_json_schema

from skyrl_gym.envs.base_text_env import BaseTextEnv
from skyrl_gym.tools import ToolCall, parse_tool_calls
from skyrl_gym.tools.core import ToolFailure, ToolGroup, tool


class Kit(ToolGroup):
    @tool
    def add(self, numbers: list[int], start: int) -> int:
        """Adds numbers.

        Args:
            numbers: The terms.
            start: The first term.
        """
        return sum(numbers, start)

    @tool
    def shout(self, text: str, end: Literal["!", "?"] = "!") -> str:
        return ToolFailure("Too quiet.") if text == "shh" else text.upper() + end

    @tool
    def crash(self):
        raise OSError("the tool's own fault")

    def hidden(self):
        return "no tool"


KIT = Kit("kit")  # shared by all episodes, as a user's may be
SCHEMAS = KIT.get_tool_schemas()


def test_a_group_offers_its_marked_methods():
    assert KIT.get_tool_to_group_mapping() == {"add": "kit", "crash": "kit", "shout": "kit"}
    assert (KIT.get_name(), KIT.get_tool("hidden"), KIT.execute_tool("add", [1], start=2)) == ("kit", None, 3)


def test_the_schema_is_the_one_that_transformers_derives():
    expected = get_json_schema(KIT.add)
    del expected["function"]["return"]
    assert SCHEMAS[0] == expected


ADD = {"numbers": [1, 2], "start": 3}


@pytest.mark.parametrize(
    "reply",
    [
        f'I will add.\n<tool_call>\n{json.dumps({"name": "add", "arguments": ADD})}\n</tool_call>',
        f'<tool_call>{json.dumps({"name": "add", "arguments": json.dumps(ADD)})}</tool_call>',
        f'<|python_tag|>{json.dumps({"name": "add", "parameters": ADD})}',
        f'[TOOL_CALLS] {json.dumps([{"name": "add", "arguments": ADD}])}',
        "<tool_call>\n<function=add>\n<parameter=numbers>\n[1, 2]\n</parameter>\n<parameter=start>\n3\n</parameter>\n"
        "</function>\n</tool_call>",
        f"<function=add>{json.dumps(ADD)}</function>",
        f"[THINK]<shout>no</shout>[/THINK]I will add.[TOOL_CALLS]add[CALL_ID]a1b2c3d4e[ARGS]{json.dumps(ADD)}",
        "<|channel|>analysis<|message|>Not <shout>this</shout>.<|end|><|start|>assistant"
        f"<|channel|>commentary to=functions.add <|constrain|>json<|message|>{json.dumps(ADD)}",
        "<|channel>thought\n<shout>no</shout><channel|><|tool_call>call:add{numbers: [1, 2], start: 3}<tool_call|>",
        f"<think>Not <shout>this</shout>.</think>I will use <add> and not <shout>. <add>{json.dumps(ADD)}</add>",
    ],
)
def test_each_format_calls_the_same_tool(reply):
    [call] = parse_tool_calls(reply, SCHEMAS)
    assert KIT.call_as_model(call.name, call.arguments) == "6"


@pytest.mark.parametrize(
    "reply",
    [
        "[TOOL_CALLS]add[ARGS]{",
        "<|channel|>commentary to=functions.add<|message|>{",
        "<tool_call>add<arg_key>start</arg_key>3</tool_call>",
        '<|tool_call>call:add{start:<|"|>3}<tool_call|>',
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>add<｜tool▁sep｜>{",
        '<｜DSML｜function_calls><｜DSML｜invoke name="add"><｜DSML｜parameter name="start" string="false">3',
    ],
)
def test_a_broken_call_is_an_error_under_its_name(reply):
    [call] = parse_tool_calls(reply, SCHEMAS)
    assert call.name == "add" and call.error


def test_another_formats_mark_inside_a_call_is_text():
    assert parse_tool_calls("<shout>[TOOL_CALLS]</shout>", SCHEMAS)[0].arguments == {"text": "[TOOL_CALLS]"}
    [call] = parse_tool_calls('[TOOL_CALLS]shout[ARGS]{"text": "<add>1</add>"}', SCHEMAS)
    assert call == ToolCall("shout", {"text": "<add>1</add>"})


def test_calls_keep_their_order_and_tags_inside_one_are_text():
    calls = parse_tool_calls("<tool><shout> a <add>b</add> </shout></tool><crash></crash>", SCHEMAS)
    assert calls == [ToolCall("shout", {"text": "a <add>b</add>"}, native=False), ToolCall("crash", native=False)]


def test_calls_past_the_limit_are_one_error():
    calls = parse_tool_calls("<shout>a</shout>" * 100, SCHEMAS)
    assert [call.error is None for call in calls] == [True] * 16 + [False]


JSON = st.recursive(
    st.none() | st.integers() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=5,
)


@given(st.lists(st.tuples(st.text("abc", min_size=1), st.dictionaries(st.text(), JSON, max_size=2)), max_size=3))
def test_written_calls_are_read_back(calls):
    reply = " ".join(
        f"<tool_call>{json.dumps({'name': name, 'arguments': given})}</tool_call>" for name, given in calls
    )
    assert parse_tool_calls(reply) == [ToolCall(*call) for call in calls]


PIECES = ["<tool_call>", "</tool_call>", "<add>", "</add>", "<shout>", "</shout>", '{"name":', '"add"', ',"arguments":']
PIECES += ["<|tool_call>", '<|"|>', "<arg_key>", "[ARGS]", "<|channel|>commentary to=", "<|message|>", "<|python_tag|>"]
PIECES += [
    "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>",
    '<｜DSML｜invoke name="',
    '<｜DSML｜parameter name="',
    "a.call(",
]


@given(st.lists(st.sampled_from([*PIECES, "{", "}", "[", "1", '"\\ud800"', "[TOOL_CALLS]", "<function=add>"])))
def test_no_reply_raises_and_every_result_is_text(pieces):
    env = BaseTextEnv()
    env.init_tool_groups([KIT])
    assert all(message["content"].encode() for message in env.run_tool_calls("".join(pieces)))


class Workshop(BaseTextEnv):
    def __init__(self, env_config, extras):
        super().__init__()
        self.init_tool_groups([KIT])

    def init(self, prompt):
        return prompt, {"tools": self.get_tool_schemas()}

    def step(self, action):
        results = self.run_tool_calls(action)
        return {"observations": results, "reward": 0, "done": not results}


async def test_the_models_mistakes_are_results_and_are_counted():
    replies = [
        "<shout>hi</shout><shout>shh</shout><add>1</add>",
        '<tool_call>{"name": "hidden"}</tool_call><tool_call>oops</tool_call>',
        '<tool_call>{"name": "add", "arguments": {"numbers": ["x"], "more": 1}}</tool_call>',
        "Done.",
    ]
    trajectory = await play(Workshop, *replies)
    results = [message["content"] for message in trajectory.messages[2:] if message["role"] != "assistant"]
    assert results[:2] == ["<result>HI!</result>", "<result>Too quiet.</result>"]
    for result, words in zip(
        results[2:], ["JSON object", "no tool 'hidden'", "of the form", "start: Field"], strict=True
    ):
        assert words in result
    assert trajectory.metrics == {"tool_calls": 6, "tool_errors": 5}
    assert (await play(Workshop, "Done.")).metrics == {"tool_calls": 0, "tool_errors": 0}


async def test_a_tool_that_raises_fails_the_episode():
    trajectory = await play(Workshop, "<crash></crash>")
    assert "the tool's own fault" in trajectory.failure.message
    assert trajectory.metrics == {"tool_calls": 1, "tool_errors": 1}


async def test_calls_are_counted_however_an_environment_makes_them():
    class Slow(ToolGroup):
        @tool
        async def wait(self):
            return ToolFailure("late")

    class Own(Workshop):
        async def step(self, action):
            self._execute_tool("kit", "add", [[1], 2])
            KIT.execute_tool("shout", "a")
            await Slow("slow").execute_tool("wait")
            with pytest.raises(ValueError, match="no tool group"):
                self._execute_tool("absent", "add", [])
            return {"reward": 1, "done": True}

        def get_metrics(self):
            return {"own": 1}

    assert (await play(Own, "x")).metrics == {"tool_calls": 4, "tool_errors": 2, "own": 1}


async def test_a_template_that_knows_tools_renders_them_in_every_turn():
    sampler = ScriptedSampler('<tool_call>{"name": "shout", "arguments": {"text": "a"}}</tool_call>', "Done.")
    trajectory = await play(Workshop, sampler=sampler, template=WITH_TOOLS)
    assert trajectory.messages[2] == {"role": "tool", "name": "shout", "content": "A!"}
    assert tokenizer().decode(sampler.seen[1]) == tokenizer(WITH_TOOLS).apply_chat_template(
        trajectory.messages[:-1], tools=SCHEMAS, add_generation_prompt=True, tokenize=False
    )


async def test_other_information_under_the_key_tools_is_left_alone():
    class Public(Workshop):
        def init(self, prompt):
            return prompt, {"tools": ["add"]}

    assert [message["role"] for message in (await play(Public, "Done.")).messages] == ["user", "assistant"]


async def test_a_template_that_ignores_tools_gets_them_in_the_system_prompt():
    trajectory = await play(Workshop, "Done.")
    assert "Adds numbers." in trajectory.messages[0]["content"]
    assert "Adds numbers." in tokenizer().decode(trajectory.context_ids(0))
