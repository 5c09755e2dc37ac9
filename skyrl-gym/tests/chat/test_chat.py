import inspect
import json
import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import CHATML, PROMPT, tokenizer

from skyrl_gym.chat import ApiError, Bodies, ChatRequest, CompletionRequest, listen
from skyrl_gym.chat.reply import ReplyText, assistant_message
from skyrl_gym.rollout import ChatFormat, Sample

CHAT = ChatFormat(tokenizer())
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}, "note": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": SCHEMA}}]
CALL = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'
HISTORY = [
    {"role": "developer", "content": [{"type": "text", "text": "Be "}, {"type": "text", "text": "exact."}]},
    {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "add", "arguments": '{"a": 1}'}}]},
    {"role": "tool", "tool_call_id": "c", "content": "2"},
]


def sample(text, reason="stop"):
    ids = CHAT.encode(text)
    return Sample(ids, [-0.5] * len(ids), [3] * len(ids), reason)


def test_a_template_without_tools_still_shows_the_tools_and_the_earlier_calls():
    prompt = CHAT.decode(ChatRequest.parse({"messages": HISTORY, "tools": TOOLS}).transcript(CHAT).ids)
    assert prompt.startswith("<|im_start|>system\nBe exact.\n\nYou can call these tools:")
    assert f"<|im_start|>assistant\n{CALL}<|im_end|>\n<|im_start|>tool\n2" in prompt


def test_a_template_with_tools_gets_the_arguments_as_an_object():
    shown = "{% for call in m.tool_calls or [] %}a={{ call.function.arguments.a }}{% endfor %}"
    chat = ChatFormat(tokenizer(CHATML.replace("{{ m.content }}", "{{ m.content }}" + shown)))
    assert "assistant\na=1<|im_end|>" in chat.decode(ChatRequest.parse({"messages": HISTORY}).transcript(chat).ids)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user"}]}, "needs content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages.0.content.0.image_url"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "messages.0.content.0.*input_audio"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "not JSON text"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"max_tokens": True}, "max_tokens"),
        ({"stop": [""]}, "stop"),
        ({"n": 10**6}, "n"),
        ({"tools": [{"type": "web_search"}]}, "tools.0"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"frequency_penalty": 0.5}, "frequency_penalty is not supported"),
        ({"temprature": 0}, "temprature is not supported"),
        ({"user": "x" * 2**24}, "16 MiB"),
    ],
)
def test_a_bad_request_is_refused_by_name(change, named):
    with pytest.raises(ApiError, match=named) as caught:
        ChatRequest.parse(json.dumps({"messages": PROMPT, **change}).encode())
    assert caught.value.body()["error"]["type"] == "invalid_request_error"


def test_sampling_parameters():
    asked = {"messages": PROMPT, "stop": "x", "seed": 1, "top_k": 0, "temperature": 0, "frequency_penalty": 0}
    request = ChatRequest.parse(asked | {"user": "u", "tools": None})
    first, second = (request.sampling_params(10, 50, [2], choice) for choice in (0, 1))
    assert (first.max_tokens, first.stop, first.stop_token_ids, first.top_k) == (40, ("x",), (2,), None)
    assert first.seed == 1 != second.seed
    with pytest.raises(ApiError, match="maximum context length is 50"):
        ChatRequest.parse(asked | {"max_completion_tokens": 41}).sampling_params(10, 50, [2])
    assert ChatRequest.parse(asked | {"reasoning_effort": "low"}, lenient=True).seed == 1


@pytest.mark.parametrize("prompt", ["ab", ["ab"], CHAT.encode("ab"), [CHAT.encode("ab")]])
def test_every_form_of_a_prompt(prompt):
    assert CompletionRequest.parse({"prompt": prompt}).prompt_ids(CHAT) == [CHAT.encode("ab")]


def test_calls_leave_the_text_and_an_unreadable_one_stays():
    message = assistant_message(f"Adding.\n{CALL}", TOOLS)
    assert message["content"] == "Adding."
    assert message["tool_calls"][0]["function"] == {"name": "add", "arguments": '{"a": 1}'}
    xml = "<tool_call><function=add><parameter=a>1</parameter><parameter=note>2</parameter></function></tool_call>"
    assert assistant_message(xml, TOOLS)["tool_calls"][0]["function"]["arguments"] == '{"a": 1, "note": "2"}'
    for text, tools in [("<tool_call>{</tool_call>", TOOLS), (CALL, [])]:
        assert assistant_message(text, tools) == {"role": "assistant", "content": text}


PIECES = [CALL, "<tool", "</think>", '{"name": "add", "arguments": {}}', "é€😀", " ", "\n", "ST", "OP", "ab", "{"]
PIECES += ["<think>", "[THINK]", "[/THINK]", "<|channel>thought", "<channel|>", '[TOOL_CALLS]add[ARGS]{"a": 1}']
PIECES += ["<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"]
PIECES += [" to=functions.add<|channel|>commentary json<|message|>{}"]


@settings(max_examples=400)
@given(
    st.lists(st.sampled_from(PIECES), max_size=8),
    st.sampled_from([[], ["STOP"]]),
    st.sampled_from([[], TOOLS]),
    st.sampled_from([None, "assistant\n", "assistant\n<think>\n"]),
)
def test_streamed_text_adds_up_to_the_whole(pieces, stop, tools, prompt):
    text, reply = "".join(pieces), ReplyText(CHAT, stop, tools, prompt and CHAT.encode(prompt))
    deltas = [reply.add([token]) for token in CHAT.encode(text)]
    rest, message = reply.finish(CHAT.end_ids)
    for key in ("content", "reasoning_content"):
        assert "".join(delta.get(key, "") for delta in [*deltas, rest]) == (message.get(key) or "")
    if prompt is None:
        assert message["content"] == (text.partition("STOP")[0] if stop else text)
        assert stop or not rest["content"]


@pytest.mark.parametrize(
    ("header", "text"),
    [
        ("", "\n<think>\nHm.\n</think>\n\nYes, it is."),
        ("<think>\n", "Hm.\n</think>\n\nYes, it is."),
        ("", "[THINK]Hm.[/THINK]Yes, it is."),
        ("", "<|channel>thought\nHm.\n<channel|>Yes, it is."),
        ("", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes, it is."),
    ],
)
def test_thinking_is_streamed_apart_from_the_content(header, text):
    bodies = Bodies(ChatRequest.parse({"messages": PROMPT}), CHAT, "m", [CHAT.encode(f"assistant\n{header}")])
    deltas = [bodies.chunk(0, sample(character), False)["choices"][0]["delta"] for character in text]
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == "Hm."
    assert "".join(delta["content"] for delta in deltas) == "Yes, it is."


def test_a_requests_template_kwargs_win_over_the_servers_and_cannot_bring_a_template():
    chat = ChatFormat(tokenizer("{{ a }}{{ b }}" + CHATML)).with_template_kwargs({"a": 1, "b": 2})

    def prompt(**kwargs):
        return chat.decode(ChatRequest.parse({"messages": PROMPT, "chat_template_kwargs": kwargs}).transcript(chat).ids)

    assert (prompt(b=3)[:2], prompt()[:2]) == ("13", "12")
    arguments = inspect.signature(chat.tokenizer.apply_chat_template).parameters.keys() - {"documents", "kwargs"}
    for name in (*arguments, "messages"):
        with pytest.raises(ApiError, match=f"cannot set '{name}'"):
            prompt(**{name: "x"})


def test_a_whole_body_and_its_chunks_say_the_same():
    options = {"logprobs": True, "return_token_ids": True, "stream_options": {"include_usage": True}}
    request, drawn = ChatRequest.parse({"messages": PROMPT, "tools": TOOLS, **options}), sample(f"Hi{CALL}<|im_end|>")
    whole = Bodies(request, CHAT, "m", [[1, 2]]).whole([drawn])
    (choice,) = whole["choices"]
    assert (choice["finish_reason"], choice["token_ids"]) == ("tool_calls", drawn.ids)
    assert choice["logprobs"]["content"][0] == {"token": "H", "logprob": -0.5, "bytes": [72], "top_logprobs": []}
    assert whole["usage"]["total_tokens"] == 2 + len(drawn.ids)

    bodies = Bodies(request, CHAT, "m", [[1, 2]])
    (first,) = bodies.chunk(0, sample("Hi<tool"), False)["choices"]
    (last,) = bodies.chunk(0, sample(CALL.removeprefix("<tool") + "<|im_end|>"), True)["choices"]
    assert (first["delta"], first["finish_reason"]) == ({"role": "assistant", "content": "Hi"}, None)
    assert last["delta"]["tool_calls"][0]["function"] == choice["message"]["tool_calls"][0]["function"]
    usage, done, _ = bodies.end().split(b"\n\n")
    assert (json.loads(usage.removeprefix(b"data: "))["usage"], done) == (whole["usage"], b"data: [DONE]")


def test_a_listeners_connections_send_without_delay():
    with (
        listen("127.0.0.1", 0, None) as listener,
        socket.create_connection(listener.getsockname()),
        listener.accept()[0] as accepted,
    ):
        assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_a_sample_is_cut_after_the_token_that_completes_the_first_stop():
    def sample(text, stop_reason):
        ids = CHAT.encode(text)
        return Sample(ids, [-1.0] * len(ids), [3] * len(ids), stop_reason)

    whole = sample("é</x>é!", "length")
    assert CHAT.cut_at_stop(whole, ["!", "</x>"]) == sample("é</x>", "stop")
    assert CHAT.cut_at_stop(whole, ["!"]) == sample("é</x>é!", "stop")
    assert CHAT.cut_at_stop(whole, ["?"]) == whole
