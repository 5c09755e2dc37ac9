"""The Messages and Responses APIs, and streams, through the official clients."""

import asyncio
import base64
import io
import json

import anthropic
import httpx
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from PIL import Image
from proxied import APART, TOOLS, contexts, user
from scripted import CHATML, Streaming, call, tokenizer

from skyrl_gym.rollout import Sample

SCHEMA = {"type": "object", "properties": {"where": {"type": "string"}}}
CALLS = '<think>Hm.</think>Looking. <tool_call>{"arguments":{"where": "é"},   "name":"look"}</tool_call>'
both_ways = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])


async def message(client, streamed, **request):
    request = {"model": "any", "max_tokens": 500, **request}
    if not streamed:
        return await client.messages.create(**request)
    async with client.messages.stream(**request) as stream:
        return await stream.get_final_message()


async def response(client, streamed, **request):
    """The client itself takes whatever comes, so each body and event is validated against its types here."""
    if not streamed:
        return Response.model_validate((await client.responses.create(model="any", **request)).to_dict())
    events = [event async for event in await client.responses.create(model="any", stream=True, **request)]
    assert [event.sequence_number for event in events] == [*range(len(events))]
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python([event.to_dict() for event in events])
    final = events[-1].response
    assert "".join(one.delta for one in events if one.type == "response.output_text.delta") == final.output_text
    assert [one.item for one in events if one.type == "response.output_item.done"] == final.output
    return final


def goes_on_from(proxy, reply, then):
    first, second = proxy.sampler.seen[:2]
    assert second[: len(first)] == first
    assert tokenizer().decode(second[len(first) :]) == f"{reply}<|im_end|>\n{then}<|im_end|>\n<|im_start|>assistant\n"


@both_ways
async def test_anthropics_client_uses_a_tool_and_goes_on_from_the_exact_ids(start, finish, streamed):
    proxy = await start(sampler=Streaming(CALLS, "Dark."), key="secret")
    tools = [{"name": "look", "input_schema": SCHEMA}]

    def system(number):  # as Claude Code sends it
        return [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: {number}", "Be brief.")]

    async with proxy.anthropic(key="secret") as client:
        first = await message(client, streamed, messages=[user("Go.")], tools=tools, system=system(1))
        thinking, text, use = first.content
        assert (thinking.thinking, text.text, use.name, use.input) == ("Hm.", "Looking.", "look", {"where": "é"})
        result = {"type": "tool_result", "tool_use_id": use.id, "content": [{"type": "text", "text": "dark"}]}
        history = [user("Go."), {"role": "assistant", "content": first.content}, user([result])]
        counted = await client.messages.count_tokens(model="any", messages=history, tools=tools, system=system(2))
        second = await message(client, streamed, messages=history, tools=tools, system=system(3))
    assert (first.stop_reason, second.stop_reason, second.content[0].text) == ("tool_use", "end_turn", "Dark.")
    assert counted.input_tokens == second.usage.input_tokens == len(proxy.sampler.seen[1])
    assert second.usage.output_tokens == len("Dark.") + 1 and "Be brief." in tokenizer().decode(proxy.sampler.seen[0])
    goes_on_from(proxy, CALLS, "<|im_start|>tool\ndark")


@both_ways
@pytest.mark.parametrize("stored", [False, True], ids=["sent back", "stored"])
async def test_the_responses_api_uses_a_tool_and_goes_on_from_the_exact_ids(start, finish, streamed, stored):
    proxy = await start(sampler=Streaming(CALLS, "Dark."))
    same = {"tools": [{"type": "function", "name": "look", "parameters": SCHEMA}], "instructions": "Be brief."}
    async with proxy.openai() as client:
        first = await response(client, streamed, input="Go.", **same)
        thinking, _, use = first.output
        assert (thinking.content[0].text, first.output_text, use.arguments) == ("Hm.", "Looking.", '{"where": "é"}')
        result = {"type": "function_call_output", "call_id": use.call_id, "output": "dark"}
        sent_back = {"input": [user("Go."), *(item.to_dict() for item in first.output), result]}
        history = {"input": [result], "previous_response_id": first.id} if stored else sent_back
        second = await response(client, streamed, **history, **same)
    assert (second.status, second.output_text, second.usage.output_tokens) == ("completed", "Dark.", 6)
    goes_on_from(proxy, CALLS, "<|im_start|>tool\ndark")
    assert contexts(await finish(proxy)) == proxy.sampler.seen


async def test_a_thread_that_is_no_longer_stored_is_sent_again_by_the_client(start):
    proxy = await start(APART)
    async with proxy.anthropic() as client:
        thread, *others = (
            client.beta.messages.thread(model="any", max_tokens=9, system="Be brief.") for _ in range(17)
        )
        await thread.send(user("Go."))
        await thread.send(user("More."))
        for other in others:
            await other.send(user("Another."))
        await thread.send(user("Last."))
    goes_on_from(proxy, "ab", "<|im_start|>user\nMore.")
    assert tokenizer().decode(proxy.sampler.seen[-1]).startswith(tokenizer().decode(proxy.sampler.seen[1]))


@both_ways
async def test_a_custom_tool_takes_free_text(start, streamed):
    proxy = await start(sampler=Streaming(written := call("patch", input="a\nb"), "Done."))
    tools = [{"type": "custom", "name": "patch"}]
    async with proxy.openai() as client:
        [use] = (await response(client, streamed, input="Go.", tools=tools)).output
        result = {"type": "custom_tool_call_output", "call_id": use.call_id, "output": "ok"}
        await response(client, streamed, input=[user("Go."), use.to_dict(), result], tools=tools)
    assert (use.type, use.input) == ("custom_tool_call", "a\nb")
    goes_on_from(proxy, written, "<|im_start|>tool\nok")


@both_ways
async def test_each_api_says_why_a_reply_ended(start, streamed):
    proxy = await start(sampler=Streaming("One. Two."))
    async with proxy.anthropic() as client:
        stopped = await message(client, streamed, messages=[user("Go.")], stop_sequences=["x", " T"])
        short = await message(client, streamed, messages=[user("Go.")], max_tokens=2)
    assert (stopped.stop_reason, stopped.stop_sequence, stopped.content[0].text) == ("stop_sequence", " T", "One.")
    assert (short.stop_reason, short.content[0].text) == ("max_tokens", "On")
    async with proxy.openai() as client:
        cut = await response(client, streamed, input="Go.", max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


STREAMS = {
    "chat/completions": {"messages": [user("Go.")]},
    "messages": {"messages": [user("Go.")], "max_tokens": 99},
    "responses": {"input": "Go."},
}


@pytest.mark.parametrize("path", STREAMS)
async def test_text_arrives_while_the_model_is_writing_and_a_client_that_leaves_is_recorded(start, finish, path):
    proxy = await start(sampler=Streaming("§ and more", pause=2))
    url, body = f"{proxy.url}/one/v1/{path}", {**STREAMS[path], "stream": True}
    async with httpx.AsyncClient(trust_env=False, timeout=120) as client, client.stream("POST", url, json=body) as sent:
        async for line in sent.aiter_lines():
            if json.dumps("§") in line:
                break
    proxy.sampler.go_on.set()
    await proxy.ask(user("Another."))
    replies = [tokenizer().decode(turn.reply.ids) for turn in (await finish(proxy)).trajectory.turns]
    assert replies == ["§ and more<|im_end|>"] * 2


async def test_a_sampler_that_fails_in_a_stream_gives_an_error_and_a_failed_episode(start, finish):
    class Dying:
        async def sample_in_parts(self, prompt_ids, params, on_part):
            on_part(Sample(APART[:1], [-1.0], [0], "length"))
            await asyncio.sleep(0)
            raise OSError("the engine is gone")

    proxy = await start(sampler=Dying())
    async with proxy.anthropic("a") as client:
        with pytest.raises(anthropic.APIStatusError, match="the engine is gone"):
            await message(client, True, messages=[user("Go.")])
    with pytest.raises(openai.APIError, match="the engine is gone"):
        await proxy.ask(user("Go."), episode="b", stream=True)
    assert (await finish(proxy, "a")).outcome == (await finish(proxy, "b")).outcome == "failed"


@both_ways
async def test_a_refusal_is_in_the_clients_own_form(start, streamed):
    proxy = await start("Yes.", max_sequence_length=100, key="right")
    document = {"type": "document", "source": {}}
    for key, messages, error, words in [
        ("wrong", [user("Go.")], anthropic.AuthenticationError, "key is wrong"),
        ("right", [user("x" * 100)], anthropic.BadRequestError, "prompt is too long"),
        ("right", [user([document])], anthropic.BadRequestError, "messages.0.content.0.*'document'"),
        ("right", [user("Go."), {"role": "assistant", "content": "{"}], anthropic.BadRequestError, "not continue"),
    ]:
        async with proxy.anthropic(key=key) as client:
            with pytest.raises(error, match=words) as refused:
                await message(client, streamed, messages=messages)
        assert refused.value.body["type"] == "error"
    async with proxy.openai(key="right") as client:
        with pytest.raises(openai.NotFoundError, match="previous_response_id"):
            await response(client, streamed, input="Go.", previous_response_id="resp_0")
        with pytest.raises(openai.BadRequestError, match="conversation is not supported"):
            await response(client, streamed, input="Go.", conversation="one")


async def test_each_apis_setting_for_thinking_reaches_the_template(start):
    proxy = await start("Yes.", template="{{ enable_thinking }},{{ reasoning_effort }};" + CHATML)
    async with proxy.anthropic() as client:
        await message(client, False, messages=[user("Go.")], thinking={"type": "disabled"})
        await message(client, False, messages=[user("Go.")], thinking={"type": "adaptive"})
    async with proxy.openai() as client:
        await response(client, False, input="Go.", reasoning={"effort": "low"})
    await proxy.ask(user("Go."), reasoning_effort="none")
    settings = [tokenizer().decode(ids).partition(";")[0] for ids in proxy.sampler.seen]
    assert settings == ["False,", "True,", ",low", "False,"]


async def test_a_field_that_is_passed_over_is_logged_once(start, caplog):
    from skyrl_agent.proxy.request import _log_once

    _log_once.cache_clear()
    proxy = await start("Yes.")
    for _ in range(2):
        await proxy.ask(user("Go."), temperature=0.5, logit_bias={"1": 5}, tools=TOOLS, n=1, max_tokens=9)
        async with proxy.openai() as client:
            await response(client, False, input="Go.", tools=[{"type": "web_search"}], truncation="auto")
        async with proxy.anthropic() as client:
            await message(client, False, messages=[user("Go.")], thinking={"type": "enabled", "budget_tokens": 1024})
    logged = sorted(line.split("'")[1] for line in caplog.messages if "passes over" in line)
    assert logged == ["logit_bias", "temperature", "thinking.budget_tokens", "tools.web_search", "truncation"]


@pytest.mark.parametrize("reply", ["<think>Hm.</think>Yes.", "<thinking>Hm.</thinking>Yes.", "Hm.</think>Yes."])
@pytest.mark.parametrize("sent_back", ["Yes.", "<think>\nHm.\n</think>\n\nYes."])
async def test_a_client_may_move_the_thinking(start, reply, sent_back):
    proxy = await start(reply)
    await proxy.ask(user("Go."))
    await proxy.ask(user("Go."), {"role": "assistant", "content": sent_back}, user("More."))
    goes_on_from(proxy, reply, "<|im_start|>user\nMore.")


@pytest.mark.integrations
@pytest.mark.parametrize("reply", ["<think>Hm.</think>Yes.", "<thinking>Hm.</thinking>Yes."])
async def test_litellm_moves_the_thinking_and_goes_on_from_the_exact_ids(start, reply):
    import litellm

    proxy = await start(reply)
    to = {"model": "openai/any", "api_base": f"{proxy.url}/one/v1", "api_key": "any"}  # pragma: allowlist secret
    said = (await asyncio.to_thread(litellm.completion, messages=[user("Go.")], **to)).choices[0].message
    assert (said.reasoning_content, said.content) == ("Hm.", "Yes.")
    await asyncio.to_thread(litellm.completion, messages=[user("Go."), said.model_dump(), user("More.")], **to)
    goes_on_from(proxy, reply, "<|im_start|>user\nMore.")


@pytest.mark.slow
async def test_a_picture_is_the_same_tokens_in_each_api_and_its_episode_goes_on(start, finish):
    import skyrl_train

    Image.new("RGB", (40, 30), "red").save(file := io.BytesIO(), "PNG")
    data = base64.b64encode(file.getvalue()).decode()
    url, question = f"data:image/png;base64,{data}", {"type": "text", "text": "What colour is it?"}
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    keys = ["trainer.policy.model.path=HuggingFaceTB/SmolVLM-256M-Instruct", "generator.kv_cache_tokens=1024"]
    keys += ["trainer.vision.processor_kwargs={do_image_splitting: false}"]
    async with skyrl_train.open_engine(skyrl_train.load_config(keys)) as (engine, tokens, _):
        proxy = await start(sampler=engine, tokens=tokens, temperature=0, max_generate_length=4)
        said = await proxy.ask(asked := user([{"type": "image_url", "image_url": {"url": url}}, question]), episode="a")
        await proxy.ask(asked, said, user("Sure?"), episode="a")
        async with proxy.anthropic("b") as client:
            await message(client, True, messages=[user([picture, question])])
        async with proxy.openai("c") as client:
            parts = [{"type": "input_image", "image_url": url}, question | {"type": "input_text"}]
            await response(client, True, input=[user(parts)])
    chat, messages, responses = [(await finish(proxy, name)).trajectory for name in "abc"]
    assert "red" in said["content"].lower() and chat.turns[1].context.kept > len(chat.turns[0].context)
    assert chat.context_ids(0) == messages.context_ids(0) == responses.context_ids(0)
    assert chat.turns[0].reply.ids == messages.turns[0].reply.ids == responses.turns[0].reply.ids
