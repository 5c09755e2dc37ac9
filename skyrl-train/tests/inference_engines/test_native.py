import asyncio
import math

import pytest
import tiny
import torch

from skyrl_gym.rollout import SamplingParams
from skyrl_train.error import Error
from skyrl_train.inference_engines.native import attention
from skyrl_train.inference_engines.native.engine import NativeEngine

CPU = torch.device("cpu")
STEM = list(range(3, 33))
PROMPTS = [STEM, STEM, STEM[:20] + [40, 41], [7], [5, tiny.EOS, 6], STEM + STEM]


async def engine_of(model, *, kv_tokens=2000, device=CPU, **options):
    engine = NativeEngine(model.config, tiny.tokenizer().decode, kv_tokens=kv_tokens, device=device, **options)
    await engine.update_weights(model.state_dict(), 0)
    return engine


def sample_all(engine, prompts, **params):
    params = {"max_tokens": 12, **params}
    return asyncio.gather(*(engine.sample(ids, SamplingParams(seed=n, **params)) for n, ids in enumerate(prompts)))


def assert_logprobs_are_stock(model, prompts, samples, temperature=1.0, atol=1e-5):
    for prompt, sample in zip(prompts, samples, strict=True):
        ids = prompt + sample.ids
        expected = tiny.stock_logprobs(model, ids, range(len(prompt), len(ids)), temperature)
        torch.testing.assert_close(torch.tensor(sample.logprobs), expected, rtol=0, atol=atol)


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
async def test_greedy_sampling_equals_transformers(tiny_model, device, architecture):
    model = tiny.stock(tiny_model(architecture))
    samples = await sample_all(
        await engine_of(model, device=device), PROMPTS, temperature=0, stop_token_ids=(tiny.EOS,)
    )
    for prompt, sample in zip(PROMPTS, samples, strict=True):
        ids = torch.tensor([prompt])
        expected = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=12)
        assert sample.ids == expected[0, len(prompt) :].tolist()
    assert_logprobs_are_stock(model, PROMPTS, samples)


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
@pytest.mark.parametrize("params", [{"temperature": 0.7}, {"temperature": 1.3, "top_k": 3, "top_p": 0.8}])
async def test_logprobs_are_of_the_tempered_and_untruncated_distribution(tiny_model, device, architecture, params):
    model = tiny.stock(tiny_model(architecture))
    samples = await sample_all(await engine_of(model, device=device), PROMPTS * 2, **params)
    assert_logprobs_are_stock(model, PROMPTS * 2, samples, params["temperature"])


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 2.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
        {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    ],
)
async def test_scaled_rotations_and_biases(tmp_path, rope):
    settings = {"rope_parameters": {"rope_theta": 1e4, **rope}, "attention_bias": True, "mlp_bias": True}
    model = tiny.stock(tiny.save(tmp_path, **settings))
    assert_logprobs_are_stock(model, PROMPTS, await sample_all(await engine_of(model), PROMPTS))


async def test_the_plain_kernels_of_other_hardware(tiny_model, monkeypatch):
    monkeypatch.setattr(attention, "_attend", attention.attend_plainly)
    monkeypatch.setattr(attention, "_reads_in_place", lambda cache: False)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    model = tiny.stock(tiny_model("qwen3"))
    assert_logprobs_are_stock(model, PROMPTS, await sample_all(await engine_of(model), PROMPTS))


async def test_long_shared_prompts_beside_short_and_lone_ones(tiny_model):
    model = tiny.stock(tiny_model("qwen3"))
    prompts = [*[STEM * 5] * 3, *[STEM[::-1] * 9] * 2, [4] * 200, *PROMPTS]
    assert_logprobs_are_stock(model, prompts, await sample_all(await engine_of(model), prompts))


async def test_the_kv_cache_takes_what_is_used_and_sleep_gives_it_back(tiny_model):
    engine = await engine_of(tiny.stock(tiny_model()), kv_tokens=10**12)
    await sample_all(engine, [STEM])
    assert len(STEM) < len(engine._decoder.cache.layers[0]) < 100
    await engine.sleep()
    assert not engine._decoder.cache.layers


async def test_bfloat16_is_close(tiny_model, device):
    model = tiny.stock(tiny_model("qwen3"))
    samples = await sample_all(await engine_of(model, device=device, dtype=torch.bfloat16), PROMPTS)
    assert_logprobs_are_stock(model, PROMPTS, samples, atol=0.05)


@pytest.mark.parametrize("limits", [{"kv_tokens": 72}, {"kv_tokens": 90}, {"max_num_seqs": 1}, {"max_num_seqs": 3}])
async def test_a_reply_depends_on_its_seed_and_not_on_the_room(tiny_model, limits):
    model = tiny.stock(tiny_model())
    roomy, tight = [await sample_all(await engine_of(model, **options), PROMPTS * 2) for options in ({}, limits)]
    assert [sample.ids for sample in tight] == [sample.ids for sample in roomy]
    assert roomy[0].ids != roomy[1].ids
    assert_logprobs_are_stock(model, PROMPTS * 2, tight)


async def test_a_groups_prompt_and_an_earlier_turn_are_computed_once(tiny_model):
    model = tiny.stock(tiny_model())
    engine = await engine_of(model)
    samples = await sample_all(engine, [STEM] * 8, max_tokens=1)
    assert engine.computed_tokens == len(STEM)
    longer = [STEM + samples[0].ids + [9, 9]]
    assert_logprobs_are_stock(model, longer, await sample_all(engine, longer, max_tokens=1))
    assert engine.computed_tokens == len(STEM) + 3


async def test_a_request_joins_and_leaves_while_another_runs(tiny_model):
    model = tiny.stock(tiny_model())
    engine = await engine_of(model)
    long = asyncio.create_task(engine.sample(STEM, SamplingParams(max_tokens=300, seed=0)))
    while not engine.computed_tokens:
        await asyncio.sleep(0)
    short = await engine.sample([8, 9], SamplingParams(max_tokens=2, seed=0))
    assert not long.done()
    assert_logprobs_are_stock(model, [STEM, [8, 9]], [await long, short])


async def test_a_stop_string_over_several_tokens_ends_at_the_one_that_completes_it(tiny_model):
    engine = await engine_of(tiny.stock(tiny_model()))
    [free] = await sample_all(engine, [STEM])
    stop = tiny.tokenizer().decode(free.ids[3:6])
    [stopped] = await sample_all(engine, [STEM], stop=(stop,))
    [by_id] = await sample_all(engine, [STEM], stop_token_ids=(free.ids[4],))
    assert (free.stop_reason, len(free.ids)) == ("length", 12)
    assert (stopped.stop_reason, stopped.ids) == ("stop", free.ids[:6])
    assert (by_id.stop_reason, by_id.ids) == ("stop", free.ids[: free.ids.index(free.ids[4]) + 1])


async def test_after_a_sync_a_request_equals_a_cold_engines_even_beside_one_in_flight(tiny_model):
    old, new = tiny.stock(tiny_model()), tiny.stock(tiny_model(seed=1))
    engine = await engine_of(old)
    await sample_all(engine, [STEM])
    in_flight = asyncio.create_task(engine.sample(STEM, SamplingParams(max_tokens=100, seed=0)))
    while engine.computed_tokens < len(STEM) + 15:
        await asyncio.sleep(0)
    await engine.update_weights(new.state_dict(), 7)
    samples = await sample_all(engine, [STEM, STEM])
    assert_logprobs_are_stock(new, [STEM, STEM], samples)
    assert samples[0].versions == [7] * 12
    versions = (await in_flight).versions
    assert versions == sorted(versions) and set(versions) == {0, 7}


async def test_after_sleep_and_wake_a_request_equals_a_cold_engines(tiny_model):
    engine, new = await engine_of(tiny.stock(tiny_model())), tiny.stock(tiny_model(seed=1))
    await sample_all(engine, [STEM])
    await engine.sleep()
    with pytest.raises(Error, match="no weights"):
        await sample_all(engine, [STEM])
    await engine.update_weights(new.state_dict(), 1)
    assert_logprobs_are_stock(new, [STEM], await sample_all(engine, [STEM]))


async def test_the_engine_keeps_its_own_copy_of_the_weights(tiny_model):
    model = tiny.stock(tiny_model("qwen3_moe"))
    engine = await engine_of(model)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert_logprobs_are_stock(tiny.stock(tiny_model("qwen3_moe")), PROMPTS, await sample_all(engine, PROMPTS))


async def test_a_cancelled_request_frees_its_room(tiny_model):
    engine = await engine_of(tiny.stock(tiny_model()), kv_tokens=500, max_num_seqs=1)
    endless = asyncio.create_task(engine.sample(STEM, SamplingParams(max_tokens=470)))
    while not engine.computed_tokens:
        await asyncio.sleep(0)
    endless.cancel()
    await sample_all(engine, [[4] * 480])
    assert engine.computed_tokens < len(STEM) + 480 + 20


async def test_requests_that_cannot_be_served_are_refused(tiny_model):
    model = tiny.stock(tiny_model())
    engine = await engine_of(model, kv_tokens=40)
    for prompt, cause in (([], "at least one id"), ([999], "from 0 to"), (STEM, "kv_cache_tokens")):
        with pytest.raises(Error, match=cause):
            await sample_all(engine, [prompt])
    model.model.norm.weight.data.fill_(math.nan)
    await engine.update_weights(model.state_dict(), 1)
    with pytest.raises(Error, match="not finite"):
        await sample_all(engine, [[5]])
