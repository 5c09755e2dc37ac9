"""Through OpenAI's own client."""

import asyncio

import openai
import pytest
from proxied import APART, TOOLS, contexts, user
from scripted import CHATML, call, tokenizer

from skyrl_agent import load_result
from skyrl_gym.chat import listen
from skyrl_gym.error import ConfigError


async def test_a_reply_that_comes_back_keeps_the_ids_that_were_sampled(start, finish):
    proxy = await start(APART, "Bye.")
    first = await proxy.ask(user("Go."))
    await proxy.ask(user("Go."), first, user("More."))
    result = await finish(proxy)
    opening, later = proxy.sampler.seen
    assert contexts(result) == proxy.sampler.seen and later[: len(opening) + 3] == opening + APART
    whole = tokenizer().apply_chat_template(
        [user("Go."), first, user("More.")], add_generation_prompt=True, tokenize=False
    )
    assert tokenizer().decode(later) == whole and result.trajectory.reward == 1


async def test_a_tool_call_is_parsed_and_comes_back_as_it_was_written(start, finish):
    written = 'Hm. <tool_call>{"arguments":{},   "name":"look"}</tool_call>'
    proxy = await start(written, "Bye.")
    said = await proxy.ask(user("Go."), tools=TOOLS)
    assert (said["content"], said["tool_calls"][0]["function"]) == ("Hm.", {"name": "look", "arguments": "{}"})
    await proxy.ask(user("Go."), said, {"role": "tool", "tool_call_id": "x", "content": "dark"}, tools=TOOLS)
    second = (await finish(proxy)).trajectory.turns[1]
    assert written in tokenizer().decode(proxy.sampler.seen[1])
    assert tokenizer().decode(second.context.new_ids) == "\n<|im_start|>tool\ndark<|im_end|>\n<|im_start|>assistant\n"


async def test_the_template_gets_the_task_files_variables_and_a_requests_own(start):
    proxy = await start(APART, template="{{ a }}{{ b }}" + CHATML, chat_template_kwargs={"a": 1, "b": 2})
    own = {"extra_body": {"chat_template_kwargs": {"b": 3}}}
    said = await proxy.ask(user("Go."), **own)
    await proxy.ask(user("Go."), said, user("More."), **own)
    await proxy.ask(user("Go."), said, user("More."))
    first, second, _ = proxy.sampler.seen
    assert [tokenizer().decode(ids[:2]) for ids in proxy.sampler.seen] == ["13", "13", "12"]
    assert second[: len(first) + 3] == first + APART
    with pytest.raises(openai.BadRequestError, match="cannot set 'chat_template'"):
        await proxy.ask(user("Go."), extra_body={"chat_template_kwargs": {"chat_template": "x"}})


async def test_thinking_that_a_program_does_not_send_back_stays_in_the_context(start):
    proxy = await start("<think>Hm.</think>Yes.")
    said = await proxy.ask(user("Go."))
    assert (said["reasoning_content"], said["content"]) == ("Hm.", "Yes.")
    await proxy.ask(user("Go."), {"role": "assistant", "content": "Yes."}, user("More."))
    assert "<think>Hm.</think>Yes." in tokenizer().decode(proxy.sampler.seen[1])


async def test_a_history_that_is_rewritten_compacted_or_retried_still_trains_on_true_contexts(start, finish):
    proxy = await start(APART)
    one = await proxy.ask(user("Go."))
    two = await proxy.ask(user("Go."), one, user("A long result."))
    await proxy.ask(user("Go."), one, user("[shortened]"), two, user("Next."))
    await proxy.ask(user("A summary of all that."))
    await asyncio.gather(proxy.ask(user("Go."), one, user("Left.")), proxy.ask(user("Go."), one, user("Right.")))
    await proxy.ask(user("Go."), {"role": "assistant", "content": "ab, edited"}, user("Again."))
    result, seen = await finish(proxy), proxy.sampler.seen
    assert sorted(contexts(result)) == sorted(seen) and len(seen) == 7
    assert all(ids[len(seen[0]) :][:3] == APART for ids in (seen[2], seen[4], seen[5]))
    assert "long result" not in tokenizer().decode(seen[2]) and "ab, edited" in tokenizer().decode(seen[6])


async def test_episodes_are_apart_and_the_proxy_chooses_the_sampling(start, finish):
    proxy = await start("Yes.", temperature=0.7)
    await proxy.ask(user("A"), episode="a", temperature=0, max_tokens=9)
    await proxy.ask(user("B"), episode="b")
    assert [(params.temperature, params.max_tokens) for params in proxy.sampler.params] == [(0.7, 9), (0.7, 1024)]
    assert contexts(await finish(proxy, "b", reward=0)) == proxy.sampler.seen[1:]
    assert (await finish(proxy, "a", error="it crashed")).trajectory.reward is None
    with pytest.raises(openai.APIStatusError, match="'a' has ended"):
        await proxy.ask(user("A"), episode="a")


async def test_a_stream_has_the_same_reply(start):
    proxy = await start(f"Hm. {call('look')}")
    [chunk, usage] = await proxy.ask(user("Go."), tools=TOOLS, stream=True, stream_options={"include_usage": True})
    choice = chunk.choices[0]
    assert (choice.delta.content, choice.delta.tool_calls[0].function.name) == ("Hm.", "look")
    assert (choice.finish_reason, usage.usage.prompt_tokens) == ("tool_calls", len(proxy.sampler.seen[0]))


async def test_a_limit_is_refused_and_masks_the_episode(start, finish):
    proxy = await start("Yes.", max_turns=1)
    await proxy.ask(user("Go."))
    with pytest.raises(openai.PermissionDeniedError, match="max_turns"):
        await proxy.ask(user("Go."))
    result = await finish(proxy, reward=0)
    assert (result.outcome, result.trajectory.masked) == ("cut", True)


@pytest.mark.parametrize("compacts", [True, False])
async def test_a_full_context_cuts_only_a_program_that_does_not_compact(start, finish, compacts):
    proxy = await start("Yes.", max_sequence_length=100)
    await proxy.ask(user("Go."))
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        await proxy.ask(user("x" * 100))
    if compacts:
        await proxy.ask(user("In short."))
    assert (await finish(proxy, reward=0)).outcome == ("wrong" if compacts else "cut")


async def test_an_episode_that_nobody_finishes_is_saved_as_a_failure(start, tmp_path):
    proxy = await start("Yes.")
    await proxy.ask(user("Go."))
    proxy.episodes.abandon_all()
    result = load_result(tmp_path / "one.json")
    assert result.outcome == "failed" and contexts(result) == proxy.sampler.seen


async def test_an_episode_expires(start, tmp_path):
    proxy = await start("Yes.", max_seconds=0.1, grade_timeout=0.1)
    await proxy.post("one/v1/chat/completions", content=b"{}")
    async with asyncio.timeout(120):
        while not (tmp_path / "one.json").exists():
            await asyncio.sleep(0.05)
    assert load_result(tmp_path / "one.json").trajectory.failure.kind == "timeout"


@pytest.mark.parametrize(
    "path, options, status",
    [
        ("one/v1/chat/completions", {"content": b"{"}, 400),
        ("one/v1/chat/completions", {"json": {"messages": []}}, 400),
        ("one/v1/chat/completions", {"json": {"messages": [user("A")], "n": 65}}, 400),
        ("one/v1/chat/completions", {"json": {"messages": [user("A")]}, "headers": {"Origin": "null"}}, 403),
        (".hidden/v1/chat/completions", {"json": {"messages": [user("A")]}}, 400),
        ("other/finish", {"json": {"reward": 1}}, 404),
        ("one/finish", {"content": b'{"reward": NaN}'}, 400),
        ("one/finish", {"json": {"rewrad": 1}}, 400),
    ],
)
async def test_a_bad_request_is_refused_and_loses_nothing(start, finish, path, options, status):
    proxy = await start("Yes.")
    await proxy.ask(user("Go."))
    answer = await proxy.post(path, **options)
    assert answer.status_code == status and answer.json()["error"]["message"]
    assert len((await finish(proxy)).trajectory.turns) == 1


async def test_only_loopback_goes_without_a_key(start):
    with pytest.raises(ConfigError, match="SKYRL_API_KEY"):
        listen("0.0.0.0", 0, None)
    proxy = await start("Yes.", key="right")
    with pytest.raises(openai.AuthenticationError):
        await proxy.ask(user("Go."), key="wrong")
    assert (await proxy.ask(user("Go."), key="right"))["content"] == "Yes."


async def test_a_message_that_changes_after_an_unchanged_start_is_read_again(start):
    proxy = await start("Yes.")
    said = await proxy.ask(user("Go."))
    for text in ("Left.", "Right."):
        await proxy.ask(user("Go."), said, user(text), said, user("End."))
    with pytest.raises(openai.BadRequestError, match="messages.2"):
        await proxy.ask(user("Go."), said, {"role": "nobody", "content": "Right."})
    await proxy.ask(user("Stop."), said, user("Right."))
    texts = [tokenizer().decode(ids) for ids in proxy.sampler.seen[1:]]
    assert [[word for word in ("Go", "Stop", "Left", "Right") if word in text] for text in texts] == [
        ["Go", "Left"],
        ["Go", "Right"],
        ["Stop", "Right"],
    ]
