"""Sampling, through the tinker SDK and OpenAI's."""

import time

import httpx
import numpy as np
import openai
import pytest
import tinker
import tiny
import torch
import transformers
from serving import WAIT, sample, score, train, until

BATCH = tiny.sequences(20, 31)
PROMPT = BATCH[0]


@pytest.fixture(scope="module")
def base(server):
    return server.client().create_sampling_client(base_model=server.model).result(WAIT)


def prompt_logprobs(sampler):
    return sampler.compute_logprobs(tinker.ModelInput.from_ints(PROMPT)).result(WAIT)[1:]


@pytest.mark.parametrize("params", [{}, dict(temperature=0.5), dict(top_k=2), dict(top_p=0.5), dict(temperature=0)])
def test_the_ratio_is_one_at_every_setting(params, server):
    trainer = server.trainer()
    train(trainer, BATCH)
    for sequence in sample(trainer.save_weights_and_get_sampling_client().result(WAIT), PROMPT, 2, **params).sequences:
        np.testing.assert_allclose(sequence.logprobs, score(trainer, [PROMPT + sequence.tokens])[-6:], atol=1e-4)


def test_a_saved_sampler_stays_as_it_was_and_an_inflight_one_follows(server):
    trainer = server.trainer()
    train(trainer, BATCH)
    path = trainer.save_weights_for_sampler("early").result(WAIT).path
    short = path.replace("/sampler_weights", "")
    frozen = [trainer.create_sampling_client(path), trainer.create_sampling_client(short)]
    frozen = [each.result(WAIT) for each in [*frozen, trainer.save_weights_and_get_sampling_client()]]
    following = trainer.save_weights_and_get_sampling_client(kind="inflight").result(WAIT)
    early = score(trainer, [PROMPT])
    np.testing.assert_allclose(prompt_logprobs(following), early, atol=1e-4)
    train(trainer, BATCH)
    trainer.save_weights_and_get_sampling_client(kind="inflight").result(WAIT)
    late = score(trainer, [PROMPT])
    assert np.abs(late - early).mean() > 0.1
    for sampler, expected in [*((each, early) for each in frozen), (following, late)]:
        np.testing.assert_allclose(prompt_logprobs(sampler), expected, atol=1e-4)


def test_prompt_and_top_k_logprobs(server, base):
    (prompt,) = tiny.sequences(150)
    options = dict(include_prompt_logprobs=True, topk_prompt_logprobs=3, topk_sample_logprobs=2)
    response = sample(base, prompt, options=options)
    (sequence,) = response.sequences
    expected = tiny.all_logprobs(tiny.stock(server.model), prompt + sequence.tokens[:-1]).detach()
    assert response.prompt_logprobs[0] is None and response.topk_prompt_logprobs[0] is None
    np.testing.assert_allclose(response.prompt_logprobs[1:], expected[range(149), prompt[1:]], atol=1e-4)
    for ours, theirs in [(response.topk_prompt_logprobs[1:], expected[:149]), (sequence.topk_logprobs, expected[149:])]:
        values, ids = theirs.topk(len(ours[0]))
        np.testing.assert_allclose(np.array(ours), np.stack([ids, values], -1), atol=1e-4)

    last = sample(base, prompt, options=options | dict(prompt_logprobs_last_n=4))
    assert last.prompt_logprobs[:-4] == last.topk_prompt_logprobs[:-4] == [None] * 146
    np.testing.assert_allclose(last.prompt_logprobs[-4:], response.prompt_logprobs[-4:], atol=1e-5)
    assert sample(base, [5], options=options).prompt_logprobs == [None]


def targets(ids, shape, **sparse):
    return dict(options=dict(target_prompt_logprobs=tinker.TensorData(ids, "int64", shape, **sparse)))


@pytest.mark.parametrize("sparse", [False, True])
def test_target_prompt_logprobs_come_back_in_the_layout_of_their_ids(sparse, server, base):
    (prompt,), ids = tiny.sequences(200), torch.tensor(np.random.default_rng(0).integers(-900, 256, (199, 9))).clamp(-1)
    asked = tinker.TensorData.from_torch_sparse(ids, pad_value=-1) if sparse else tinker.TensorData.from_torch(ids)
    found = sample(base, prompt, options=dict(target_prompt_logprobs=asked)).target_prompt_logprobs
    assert (asked.sparse_col_indices is not None) == sparse and (ids >= 0).any(1).sum() > 128
    assert (found.sparse_crow_indices, found.sparse_col_indices) == (
        asked.sparse_crow_indices,
        asked.sparse_col_indices,
    )
    expected = tiny.all_logprobs(tiny.stock(server.model), prompt[:-1]).gather(1, ids.clamp(0)) * (ids >= 0)
    np.testing.assert_allclose(found.to_torch(), expected.detach(), atol=1e-4)


@pytest.mark.parametrize("way", ["the SDK", "OpenAI's route"])
def test_a_sample_stops_when_its_client_gives_up(way, server, base):
    """Its 1,024 samples fill the batch, and would keep the next one waiting until the last had begun."""
    before, route = server.metrics(), f"{server.url}/oai/api/v1/completions"
    if way == "the SDK":
        future = base.sample(tinker.ModelInput.from_ints([1]), 1024, tinker.SamplingParams(stop=[]))
        until(lambda: server.metrics()["tx_queued_requests",])
        time.sleep(0.5)
        future.future().cancel()
    else:
        with pytest.raises(httpx.ReadTimeout):
            server.http().post(route, json=dict(model=server.model, prompt=[1], n=1024, max_tokens=500), timeout=1)
    until(lambda: (server.metrics() - before)["tx_requests_total", server.model, "sample", "cancelled"] == 1)
    assert len(sample(base, [1]).sequences[0].tokens) == 6
    engine = server.engine()
    spent = sum(engine.cpu_times()[:2])
    time.sleep(0.5)
    assert sum(engine.cpu_times()[:2]) - spent < 0.05
    assert (server.metrics() - before)["tx_tokens_total", server.model, "sample"] == 6


def test_stops_and_absent_limits(base):
    (prompt,), tokenizer = tiny.sequences(20, seed=3), base.get_tokenizer()
    free = sample(base, prompt, 8, max_tokens=None).sequences
    assert {(len(each.tokens), each.stop_reason) for each in free} == {(492, "length")}
    ended = next(at for at, each in enumerate(free) if tiny.END in each.tokens)
    tokens, by_default = free[ended].tokens, sample(base, prompt, 8, max_tokens=None, stop=None).sequences[ended]
    assert (by_default.tokens, by_default.stop_reason) == (tokens[: tokens.index(tiny.END) + 1], "stop")

    tokens = free[0].tokens
    at = next(at for at in range(2, 99) if tokenizer.decode(tokens[at - 2 : at]).isascii())
    for stop in (tokenizer.decode(tokens[at - 2 : at]), [tokenizer.decode(tokens[at - 2 : at])], [tokens[at - 1]]):
        assert sample(base, prompt, max_tokens=99, stop=stop).sequences[0].tokens == tokens[:at]
    assert len({tuple(sample(base, prompt, seed=None).sequences[0].tokens) for _ in range(3)}) == 3


@pytest.mark.parametrize(
    ("prompt", "arguments", "message"),
    [
        ([], {}, "empty"),
        ([260], {}, "token id 260"),
        ([1], dict(max_tokens=512), "limit of 512"),
        ([1], dict(temperature=-1), "temperature"),
        ([1], dict(stop=[999]), "token id 999"),
        ([1, 2], dict(options=dict(prompt_alt_tokens_k=2)), "prompt_alt_tokens_k"),
        ([1, 2], targets([1, 1], [2, 1]), "has 2 rows"),
        ([1, 2], targets([260], [1, 1]), "token id 260"),
        ([1, 2], targets([-2], [1, 1]), "token id -2"),
        ([1, 2], targets([-1], [1, 1]), "names no token"),
        ([1, 2], targets([1] * 1025, [1, 1025]), "over 1024 cells"),
        ([1, 2], targets([1], [1, 1], sparse_crow_indices=[0, 1], sparse_col_indices=[1]), "CSR"),
    ],
)
def test_what_is_not_offered_is_refused_by_name(prompt, arguments, message, base):
    with pytest.raises((tinker.APIStatusError, ValueError), match=message):
        sample(base, prompt, **arguments)


def test_openai_clients_sample_the_base_model_and_checkpoints(server, base):
    trainer, tokenizer = server.trainer("tml-openai"), transformers.AutoTokenizer.from_pretrained(server.model)
    train(trainer, BATCH, rate=0.1)
    path = trainer.save_weights_for_sampler("served").result(WAIT).path
    client = openai.OpenAI(base_url=f"{server.url}/oai/api/v1", api_key="tml-openai", max_retries=0)
    assert [each.id for each in client.models.list()][:: len(tiny.CONFIGS)] == [server.model, path]

    messages = [{"role": "user", "content": "Hello"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    for name, sampler in [(server.model, base), (path, trainer.create_sampling_client(path).result(WAIT))]:
        expected, asked = sample(sampler, prompt, 2).sequences, dict(model=name, max_tokens=6, seed=1, n=2)
        texts = [tokenizer.decode(each.tokens) for each in expected]
        chat = client.chat.completions.create(messages=messages, logprobs=True, top_logprobs=2, **asked)
        assert [choice.message.content for choice in chat.choices] == texts
        assert [each.logprob for each in chat.choices[1].logprobs.content] == pytest.approx(expected[1].logprobs)
        assert (chat.usage.prompt_tokens, chat.usage.completion_tokens) == (len(prompt), 12)
        (chunk,) = client.chat.completions.create(messages=messages, stream=True, **asked)
        assert [choice.delta.content for choice in chunk.choices] == texts
        assert [
            each.text for each in client.completions.create(prompt=tokenizer.decode(prompt), **asked).choices
        ] == texts

    whole = client.completions.create(model=path, prompt=prompt, seed=1, max_tokens=30).choices[0].text
    stop = next(letter for letter in whole if letter.isascii())
    (cut,) = client.completions.create(model=path, prompt=prompt, seed=1, max_tokens=30, stop=stop).choices
    assert (cut.text, cut.finish_reason) == (whole.partition(stop)[0], "stop")
    with pytest.raises(openai.APIStatusError, match="over 8,192 characters"):
        client.completions.create(model=path, prompt="a" * 9000)
    with pytest.raises(openai.BadRequestError, match="tools: tx does not offer"):
        client.chat.completions.create(model=path, messages=messages, tools=[])
