"""tool_choice, parallel_tool_calls, response_format and n take effect, and forced tokens carry no loss."""

import copy
import importlib.util
import json
import random
import re
from pathlib import Path

import jsonschema
import openai
import pytest
from proxied import TOOLS, contexts, user
from scripted import CHATML, Scripted, Streaming, call, tokenizer

from skyrl_gym.rollout import ChatFormat, Sample

COUNT = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"], "additionalProperties": False}
TWO_TOOLS = [*TOOLS, {"type": "function", "function": {"name": "count", "parameters": COUNT}}]
NAMED = {"type": "function", "function": {"name": "count"}}
END, OPENS = "<|im_end|>", CHATML.replace("assistant\n", "assistant\n<think>\n")


class Intending(Scripted):
    """Goes on with the first of its texts that the reply so far begins, and with nonsense if there is none."""

    async def sample(self, prompt_ids, params):
        self.seen.append(list(prompt_ids))
        so_far = tokenizer().decode(list(prompt_ids)).rpartition("assistant\n")[2].removeprefix("<think>\n")
        text = next((text for text in self.replies if text.startswith(so_far)), so_far + "~~")
        ids = tokenizer().encode(text[len(so_far) :] + END)[: params.max_tokens]
        return Sample(ids, [-1.0] * len(ids), [0] * len(ids), "stop" if ids[-1] in params.stop_token_ids else "length")


def trained(result):
    """The text of each turn that has a loss."""
    return [tokenizer().decode(turn.reply.ids) for turn in result.trajectory.turns]


def calls_of(said):
    return [(one["function"]["name"], json.loads(one["function"]["arguments"])) for one in said.get("tool_calls", ())]


@pytest.mark.parametrize("choice", ["required", NAMED])
async def test_a_model_that_does_as_it_must_is_forced_to_nothing(start, finish, choice):
    proxy = await start(sampler=Intending(text := f"<think>A long thought.</think>\n{call('count', n=12)}"))
    said = await proxy.ask(user("Go."), tools=TWO_TOOLS, tool_choice=choice)
    assert (said["reasoning_content"], calls_of(said)) == ("A long thought.", [("count", {"n": 12})])
    assert "".join(trained(await finish(proxy))) == text + END


async def test_a_named_tool_is_forced_as_context_and_the_model_writes_the_arguments(start, finish):
    proxy = await start(sampler=Intending(call("look"), written := call("count", n=12)))
    said = await proxy.ask(user("Go."), tools=TWO_TOOLS, tool_choice=NAMED)
    await proxy.ask(user("Go."), said, {"role": "tool", "content": "ok"}, tools=TWO_TOOLS)
    result = await finish(proxy)
    assert calls_of(said) == [("count", {"n": 12})] and contexts(result) == proxy.sampler.seen
    assert "".join(trained(result)[:-1]) == '<tool_call>{"name": "l' + '"n": 12}}</tool_call>' + END
    assert f"assistant\n{written}{END}\n<|im_start|>tool" in tokenizer().decode(proxy.sampler.seen[-1])
    assert {turn.reply.stop_reason for turn in result.trajectory.turns} == {"stop"}


@pytest.mark.parametrize("template", [CHATML, OPENS], ids=["plain", "opens the thinking"])
@pytest.mark.parametrize("text", ["", "No.", "Hm.</think>No.", '{"n": 1} and more', call("look", x="y") + " and more"])
async def test_a_model_that_will_not_call_is_made_to(start, template, text):
    proxy = await start(sampler=Intending(text), template=template)
    assert calls_of(await proxy.ask(user("Go."), tools=TWO_TOOLS, tool_choice="required"))
    assert calls_of(await proxy.ask(user("Go."), tools=TWO_TOOLS, tool_choice=NAMED)) == [("count", {"n": 0})]


async def test_the_other_apis_force_a_call_too(start):
    proxy = await start(sampler=Intending("No."))
    async with proxy.anthropic() as client:
        tools = [{"name": name, "input_schema": COUNT} for name in ("first", "second")]
        asked = {"model": "any", "max_tokens": 200, "messages": [user("Go.")], "tools": tools}
        for choice, names in [({"type": "any"}, {"first", "second"}), ({"type": "tool", "name": "first"}, {"first"})]:
            assert (await client.messages.create(**asked, tool_choice=choice)).content[0].name in names
        form = {"format": {"type": "json_schema", "schema": COUNT}}
        answer = await client.messages.create(**asked | {"tools": []}, output_config=form)
        assert json.loads(answer.content[0].text) == {"n": 0}
    async with proxy.openai() as client:
        tools, choice = [{"type": "function", "name": "count", "parameters": COUNT}], {
            "type": "function",
            "name": "count",
        }
        assert (await client.responses.create(input="Go.", tools=tools, tool_choice=choice)).output[0].name == "count"
        answer = await client.responses.create(input="Go.", text={"format": {"name": "n", **form["format"]}})
        assert json.loads(answer.output_text) == {"n": 0}


@pytest.mark.parametrize(
    "name, thought",
    [
        ("qwen2_5", ""),
        ("qwen3", "<think>\nHm.\n</think>\n\n"),
        ("qwen3_5_think", "Hm.\n</think>\n\n"),
        ("llama3_1", ""),
        ("gptoss", ""),
        ("glm4moe", "\n<think>Hm.</think>\n"),
        ("deepseekv3", "Hm.\n</think>\n\n"),
        ("gemma4", ""),
    ],
)
async def test_a_call_is_forced_in_the_format_of_a_real_template(start, name, thought):
    """The model would call one tool as its template writes that, and is made to call the other."""
    source = (Path(importlib.util.find_spec("trl").origin).parent / f"chat_templates/{name}.jinja").read_text()
    tokens = copy.deepcopy(tokenizer(source))
    tokens.add_special_tokens({"bos_token": "<bos>"})
    tokens.add_tokens(sorted({*re.findall(r"<\|[\w\"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|</?(?:think|tool_call)>", source)}))
    described = {**COUNT, "properties": {"n": {"type": "integer", "description": "N."}}}
    tools = [
        {"type": "function", "function": {"name": one, "description": "Counts.", "parameters": described}}
        for one in ("ask", "count")
    ]
    chat, prompts = ChatFormat(tokens), []

    def written(tool):
        called = {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"function": {"name": tool, "arguments": {"n": 7}}}],
        }
        return chat.encode(
            thought + chat.decode(chat.reply_ids([user("Go."), called], tools)).rpartition("</think>")[2].lstrip()
        )

    class Writing:
        async def sample(self, prompt_ids, params):
            prompts.append(len(prompt_ids))
            so_far = list(prompt_ids[prompts[0] :])
            whole = next(ids for ids in (written("ask"), written("count")) if ids[: len(so_far)] == so_far)
            ids = whole[len(so_far) :][: params.max_tokens]
            return Sample(ids, [-1.0] * len(ids), [0] * len(ids), "stop" if so_far + ids == whole else "length")

    said = await (await start(sampler=Writing(), tokens=tokens)).ask(user("Go."), tools=tools, tool_choice=NAMED)
    assert (calls_of(said), said.get("reasoning_content")) == ([("count", {"n": 7})], "Hm." if thought else None)


class Babbling(Scripted):
    async def sample(self, prompt_ids, params):
        self.seen.append(list(prompt_ids))
        draws = random.Random(params.seed)
        ids = [tokenizer().encode(draws.choice('{}[]":,ab 1-\\\n'))[0] for _ in range(params.max_tokens)]
        return Sample(ids, [-1.0] * len(ids), [0] * len(ids), "length")


PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "kind": {"enum": ["cat", "dog"]}, "kin": {"$ref": "#/$defs/kin"}},
    "required": ["name", "kind", "kin"],
    "$defs": {"kin": {"type": "array", "items": COUNT, "minItems": 1}},
}


@pytest.mark.parametrize("schema", [PERSON, None], ids=["schema", "any object"])
async def test_whatever_the_model_draws_the_answer_follows_the_schema(start, finish, schema):
    proxy = await start(sampler=Babbling())
    form = (
        {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}} if schema else {"type": "json_object"}
    )
    for _ in range(8):
        jsonschema.validate(json.loads((await proxy.ask(user("Go."), response_format=form))["content"]), schema or {})
    chunks = await proxy.ask(user("Go."), response_format=form, stream=True)
    jsonschema.validate(json.loads("".join(chunk.choices[0].delta.content for chunk in chunks)), schema or {})
    assert contexts(await finish(proxy)) == proxy.sampler.seen


async def test_with_tools_and_a_format_the_model_may_call_and_then_must_follow_it(start):
    proxy = await start(sampler=Intending(call("look") + call("look")))
    asked = {"tools": TOOLS, "response_format": {"type": "json_object"}}
    said = await proxy.ask(user("Go."), **asked)
    proxy.sampler.replies = ["It is 4."]
    answer = await proxy.ask(user("Go."), said, {"role": "tool", "content": "4"}, **asked)
    assert (calls_of(said)[0], type(json.loads(answer["content"]))) == (("look", {}), dict)
    assert tokenizer().decode(proxy.sampler.seen[-1]).count("Answer in JSON") == 1


async def test_a_format_that_comes_in_a_later_request_keeps_the_ids_before_it(start):
    proxy = await start(sampler=Intending("{}"))
    said = await proxy.ask(user("Go."))
    await proxy.ask(user("Go."), said, user("Now as JSON."), response_format={"type": "json_object"})
    assert proxy.continued() and "Now as JSON.\n\nAnswer in JSON" in tokenizer().decode(proxy.sampler.seen[1])


@pytest.mark.parametrize("streamed", [False, True])
async def test_without_parallel_calls_the_reply_ends_after_its_first(start, finish, streamed):
    first = f"<think>Not <tool_call> yet.</think>Both. {call('count', n=1)}"
    proxy = await start(sampler=Streaming(f"{first}\n{call('count', n=2)}", "Done."))
    async with proxy.openai() as client:
        asked = {"model": "any", "messages": [user("Go.")], "tools": TWO_TOOLS, "parallel_tool_calls": False}
        answer = await client.chat.completions.create(**asked, stream=streamed)
        parts = [one.choices[0].delta async for one in answer] if streamed else [answer.choices[0].message]
    said = {"role": "assistant", "content": "".join(part.content for part in parts)}
    said["tool_calls"] = [one.to_dict() for one in parts[-1].tool_calls]
    await proxy.ask(user("Go."), said, {"role": "tool", "content": "ok"}, tools=TWO_TOOLS)
    assert (said["content"], calls_of(said)) == ("Both.", [("count", {"n": 1})])
    assert f"{first}{END}\n<|im_start|>tool" in tokenizer().decode(proxy.sampler.seen[1])
    assert trained(await finish(proxy))[0] == f"{first}\n"


async def test_each_of_n_choices_is_a_turn_and_any_can_be_continued(start, finish):
    replies = [f"<think>{thought}</think>Yes." for thought in ("First", "Second", "Third")]
    proxy = await start(*replies)
    async with proxy.openai() as client:
        choices = (await client.chat.completions.create(model="any", messages=[user("Go.")], n=3)).choices
    await proxy.ask(user("Go."), choices[1].message.to_dict(), user("More."))
    result = await finish(proxy)
    assert trained(result)[:3] == [reply + END for reply in replies] and contexts(result) == proxy.sampler.seen
    assert "Second" in tokenizer().decode(proxy.sampler.seen[3])
    assert len({params.seed for params in proxy.sampler.params}) == 4
    assert [one["content"] for one in result.trajectory.messages if one["role"] == "user"] == ["Go.", "More."]


async def test_a_forced_reply_keeps_to_its_length(start, finish):
    proxy = await start(sampler=Intending("No."))
    async with proxy.openai() as client:
        asked = {"model": "any", "messages": [user("Go.")], "tools": TWO_TOOLS, "tool_choice": NAMED}
        answer = await client.chat.completions.create(**asked, max_tokens=5)
    assert (answer.choices[0].finish_reason, answer.usage.completion_tokens) == ("length", 5)
    assert (await finish(proxy)).trajectory.turns[-1].reply.stop_reason == "length"


@pytest.mark.parametrize(
    "options, words",
    [
        ({"tool_choice": "required"}, "not among the tools"),
        ({"tool_choice": NAMED, "tools": TOOLS}, "not among the tools"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "cat"}}}}, "schema.*cat"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
    ],
)
async def test_a_demand_that_cannot_be_met_is_refused(start, options, words):
    with pytest.raises(openai.BadRequestError, match=words):
        await (await start("Yes.")).ask(user("Go."), **options)
