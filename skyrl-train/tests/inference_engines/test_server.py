"""`inference`, as the official client and plain HTTP see it."""

import contextlib
import json
import time
from unittest.mock import ANY

import httpx
import openai
import pytest
import tiny
import torch
from servers import PATIENCE, native_server
from tokenizers import AddedToken

from skyrl_train import load_config
from skyrl_train.entrypoints.servers import run_inference
from skyrl_train.error import ConfigError

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # what the client says of /v1/completions

KEY = "open sesame"
HELLO = [{"role": "user", "content": "hello"}]
IDS = {"return_token_ids": True, "ignore_eos": True}
CALL = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """One of its tokens is a whole tool call."""
    folder = tiny.save(tmp_path_factory.mktemp("caller"), vocab_size=len(tiny.TOKENS) + 1, max_position_embeddings=4096)
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([AddedToken(CALL)])
    tokenizer.chat_template = "{{ greeting }}" + tiny.CHATML
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def server(model):
    with contextlib.closing(native_server(model, key=KEY)) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0, timeout=PATIENCE) as client:
        yield client


@pytest.fixture(scope="module")
def http(server):
    with httpx.Client(base_url=server.url, headers={"Authorization": f"Bearer {KEY}"}, timeout=PATIENCE) as http:
        yield http


def assert_drawn_from(folder, prompt, ids, logprobs, temperature=1.0):
    targets = range(len(prompt), len(prompt) + len(ids))
    expected = tiny.stock_logprobs(tiny.stock(folder), prompt + ids, targets, temperature)
    assert logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_chat_starts_from_the_models_own_weights(client, model):
    assert [one.id for one in client.models.list()] == [model]
    answer = client.chat.completions.create(
        model=model,
        messages=HELLO,
        max_completion_tokens=5,
        n=2,
        temperature=0.7,
        seed=1,
        logprobs=True,
        extra_body=IDS,
    )
    prompt = tiny.tokenizer().apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    for choice in answer.choices:
        assert (choice.prompt_token_ids, choice.versions, choice.finish_reason) == (prompt, [0] * 5, "length")
        assert_drawn_from(model, prompt, choice.token_ids, [one.logprob for one in choice.logprobs.content], 0.7)
    assert answer.choices[0].token_ids != answer.choices[1].token_ids
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(prompt), 10)


def test_a_requests_variables_reach_the_template(client, model):
    extra = IDS | {"chat_template_kwargs": {"greeting": "hi"}}
    [choice] = client.chat.completions.create(model=model, messages=HELLO, max_tokens=1, extra_body=extra).choices
    assert tiny.tokenizer().decode(choice.prompt_token_ids).startswith("hi<|im_start|>user")


def test_completions_are_greedy_as_transformers_is_and_stop_at_a_string(client, model):
    asked = {"model": model, "max_tokens": 8, "temperature": 0, "extra_body": IDS}
    first, second = client.completions.create(prompt=["abc", "de"], logprobs=0, **asked).choices
    stock = tiny.stock(model).generate(torch.tensor([[3, 4, 5]]), max_new_tokens=8, do_sample=False, eos_token_id=None)
    assert (first.token_ids, second.prompt_token_ids) == (stock[0, 3:].tolist(), [6, 7])
    assert_drawn_from(model, [3, 4, 5], first.token_ids, first.logprobs.token_logprobs)
    stop = first.logprobs.tokens[3]
    (stopped,) = client.completions.create(prompt=[3, 4, 5], stop=stop, **asked).choices
    assert (stopped.text, stopped.finish_reason) == (first.text.partition(stop)[0], "stop")


def test_a_stream_says_what_the_whole_reply_does(client, model):
    asked = {"model": model, "messages": HELLO, "max_tokens": 20, "seed": 3, "n": 2, "extra_body": IDS}
    whole = client.chat.completions.create(**asked)
    *chunks, last = client.chat.completions.create(stream=True, stream_options={"include_usage": True}, **asked)
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.delta.content for part in own) == choice.message.content
        assert [token for part in own for token in part.token_ids] == choice.token_ids
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + ["length"]
    assert last.usage == whole.usage


def test_a_tool_call_comes_whole_or_streamed_and_its_result_goes_back(client, model):
    asked = {"model": model, "tools": TOOLS, "seed": 0, "max_tokens": 1000, "temperature": 2}
    asked["extra_body"] = IDS | {"stop_token_ids": [len(tiny.TOKENS)]}
    (choice,) = client.chat.completions.create(messages=HELLO, **asked).choices
    with client.chat.completions.stream(messages=HELLO, **asked) as stream:
        (streamed,) = stream.get_final_completion().choices
    for each in (choice, streamed):
        (call,) = each.message.tool_calls
        assert (each.finish_reason, call.function.name, call.function.arguments) == ("tool_calls", "add", '{"a": 1}')
    history = [*HELLO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "2"}]
    (after,) = client.chat.completions.create(messages=history, **asked | {"max_tokens": 1}).choices
    assert len(tiny.TOKENS) in after.prompt_token_ids


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_aborts_its_request(server, http, stream):
    """The replies would take 256,000 tokens, and the engine computes far fewer."""

    def computed():
        return http.post("/generate", json={"prompt_ids": [3], "params": {"max_tokens": 1}}).json()["computed_tokens"]

    computed()
    asked = {"prompt": "a", "max_tokens": 4000, "n": 64, "ignore_eos": True, "stream": stream}
    if stream:
        with http.stream("POST", "/v1/completions", json=asked) as answer:
            lines = answer.iter_lines()
            assert json.loads(next(lines).removeprefix("data: "))["choices"][0]["finish_reason"] is None
            assert server.health()["requests"] == 64
    else:
        with pytest.raises(httpx.ReadTimeout):
            http.post("/v1/completions", json=asked, timeout=httpx.Timeout(PATIENCE, read=0.5))
    deadline = time.monotonic() + PATIENCE
    while server.health()["requests"] and time.monotonic() < deadline:
        time.sleep(0.05)
    assert server.health()["requests"] == 0 and computed() < 100_000


def test_refusals_reach_the_client_as_its_own_errors(client, model):
    create = client.chat.completions.create
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()  # pragma: allowlist secret
    with pytest.raises(openai.NotFoundError, match="only the model"):
        create(model="gpt", messages=HELLO)
    with pytest.raises(openai.BadRequestError, match="maximum context length is 4096"):
        create(model=model, messages=HELLO, max_tokens=4096)
    with pytest.raises(openai.BadRequestError, match="presence_penalty is not supported"):
        create(model=model, messages=HELLO, presence_penalty=1)
    with pytest.raises(openai.BadRequestError, match="all from 0 to"):
        client.completions.create(model=model, prompt=[10**30])


@pytest.mark.parametrize(
    ("path", "body", "status", "said"),
    [
        ("/v1/completions", b"{", 400, "not JSON"),
        ("/v1/completions", b"[" * 10**5, 400, "not JSON"),
        ("/v1/completions", b" " * (2**24 + 1), 413, "16 MiB"),
        ("/v1/embeddings", b"{}", 404, "/v1/embeddings"),
        ("/generate", b'{"prompt_ids": [3], "params": {"top_p": 0}}', 400, "top_p"),
        ("/generate", b'{"prompt_ids": [3], "params": {"min_p": 0}}', 400, "min_p"),
        ("/update_weights", b'{"path": "/no/such/folder", "version": 1}', 400, "has no model"),
        ("/weights/commit", b'{"version": 1}', 400, "the update lacks"),
        ("/weights/broadcast", b'{"names": [], "dtypes": [], "shapes": []}', 400, "in no group"),
    ],
    ids=lambda value: value[:20] if isinstance(value, bytes) else value,
)
def test_a_bad_request_is_refused_with_its_cause(http, path, body, status, said):
    answer = http.post(path, content=body)
    assert answer.status_code == status and said in answer.json()["error"]["message"]


def test_every_route_but_health_needs_the_key(server):
    paths = ["/generate", "/v1/completions", "/update_weights", "/weights/join", "/sleep"]
    with httpx.Client(base_url=server.url, timeout=PATIENCE) as stranger:
        assert [stranger.post(path).status_code for path in paths] == [401] * len(paths)
        assert stranger.get("/health").json() == {"version": ANY, "asleep": False, "requests": ANY}


def test_an_update_takes_a_checkpoint_whole_or_not_at_all_and_outlasts_sleep(tiny_model):
    def assert_serves(folder, version):
        sample = http.post("/generate", json={"prompt_ids": [3, 4], "params": {"max_tokens": 3}}).json()
        assert sample["versions"] == [version] * 3
        assert_drawn_from(folder, [3, 4], sample["ids"], sample["logprobs"])

    own, new = tiny_model("qwen3_moe"), tiny_model("qwen3_moe", 1)
    with contextlib.closing(native_server(own)) as server, httpx.Client(base_url=server.url, timeout=PATIENCE) as http:
        assert http.post("/sleep", headers={"Origin": "http://a.page"}).status_code == 403
        assert "has the shape" in http.post("/update_weights", json={"path": tiny_model(), "version": 1}).text
        assert_serves(own, 0)
        http.post("/update_weights", json={"path": new, "version": 2}).raise_for_status()
        assert_serves(new, 2)
        http.post("/sleep").raise_for_status()
        assert http.post("/v1/completions", json={"prompt": "a"}).status_code == 503
        http.post("/wake_up").raise_for_status()
        assert_serves(new, 2)


def test_the_command_refuses_before_it_loads_a_model(server, monkeypatch):
    monkeypatch.delenv("SKYRL_API_KEY", raising=False)
    with pytest.raises(ConfigError, match="trainer.policy.model.path is required"):
        run_inference(load_config([]), "127.0.0.1", 0)
    with pytest.raises(ConfigError, match="cannot listen"):
        run_inference(load_config(["trainer.policy.model.path=/no/such/model"]), "127.0.0.1", server.port)
