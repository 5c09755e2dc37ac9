import numpy as np
import pytest
import tiny
import torch
import transformers
from tiers import slow_except
from tx.error import TxError
from tx.sampling import cache
from tx.sampling.choice import Rules, choose
from tx.sampling.group import Group
from tx.sampling.params import SampleParams
from tx.sampling.sampler import Sampler
from tx.settings import ComputeSettings


def letters(tokens):
    return "".join(chr(97 + token % 26) for token in tokens)


def group_of(prompt, adapter=None, **params):
    return Group(adapter, np.array(prompt, np.int32), SampleParams(**{"max_tokens": 8, "seed": 0, **params}))


def run(model, *groups, first=1, **options):
    """After the `first` groups, one joins at each step. Returns the sampler, and the most samples it ran at once."""
    sampler, most, step = Sampler(model, letters, ComputeSettings(**options)), 0, first - 1
    while not all(group.finished for group in groups):
        step += 1
        for group in groups[:step]:
            while group.waiting and sampler.admit(group):
                most = max(most, len(sampler))
        if len(sampler):
            sampler.step()
    return sampler, most


def tokens_of(group):
    assert group.error is None
    return [sample.tokens for sample in group.samples]


@pytest.mark.parametrize(
    ("family", "mesh"),
    slow_except(
        [
            *((family, {}) for family in tiny.CONFIGS if "3_5" not in family),
            ("llama", dict(tensor_parallel_size=2, data_parallel_size=2)),
        ],
        ("llama", {}),
        ("qwen3", {}),
    ),
)
def test_greedy_decoding_is_that_of_transformers(family, mesh, model_of, folder_of):
    (prompt,) = tiny.sequences(11)
    group = group_of(prompt, temperature=0)
    run(model_of(family, **mesh), group)
    expected = tiny.stock(folder_of(family)).generate(torch.tensor([prompt]), max_new_tokens=8, eos_token_id=None)
    assert tokens_of(group) == [expected[0, 11:].tolist()]


@pytest.mark.parametrize(
    "mesh", slow_except([{}, dict(tensor_parallel_size=2, data_parallel_size=2)], {}), ids=["one device", "2 x 2"]
)
@pytest.mark.parametrize("family", slow_except(["qwen3_5", "qwen3_5_moe"], "qwen3_5_moe"))
def test_a_hybrids_greedy_samples_of_several_adapters_are_pefts(family, mesh, model_of, tmp_path):
    model, prompts = model_of(family, **mesh), tiny.sequences(70, 2)  # over a chunk, and under the convolution's width
    adapters = [tiny.trained_adapter(model.architecture, 3 + seed, seed) for seed in (0, 1)]
    groups = [group_of(prompt, adapter, temperature=0) for prompt, adapter in zip(prompts, adapters, strict=True)]
    assert run(model, *groups, first=2)[1] == 2
    for at, (group, prompt) in enumerate(zip(groups, prompts, strict=True)):
        reference = tiny.in_peft(model.architecture, group.adapter, tmp_path / str(at))
        expected = reference.generate(torch.tensor([prompt]), max_new_tokens=8, eos_token_id=None)[0]
        assert tokens_of(group) == [expected[len(prompt) :].tolist()]
        logprobs = tiny.next_logprobs(reference, expected)[-8:].detach()
        np.testing.assert_allclose(group.samples[0].record["logprobs"], logprobs, atol=1e-4)


@pytest.mark.parametrize("family", slow_except(["llama", "qwen3_5_moe"], "llama"))
def test_adapters_that_join_and_leave_one_batch_each_give_their_own_logprobs(family, model_of, tmp_path):
    model, prompts = model_of(family), tiny.sequences(11, 30, 1)
    adapters = [tiny.trained_adapter(model.architecture, 3), None, tiny.trained_adapter(model.architecture, 8, 1)]
    groups = [
        group_of(prompt, adapter, num_samples=2, max_tokens=length, temperature=0.7, top_k=50)
        for prompt, adapter, length in zip(prompts, adapters, (5, 9, 270 if family == "llama" else 12), strict=True)
    ]
    sampler, most = run(model, *groups)
    assert most == 6 and sampler.prompts.computed_tokens == 42
    for at, group in enumerate(groups):
        reference = tiny.stock(model.architecture.folder)
        if group.adapter is not None:
            reference = tiny.in_peft(model.architecture, group.adapter, tmp_path / str(at))
        for sample in group.samples:
            expected = tiny.next_logprobs(reference, [*group.prompt, *sample.tokens])[len(group.prompt) - 1 :]
            np.testing.assert_allclose(sample.record["logprobs"], expected.detach(), atol=1e-4)


@pytest.mark.parametrize(
    ("limit", "expected"), [({"sample_max_num_sequences": 2}, 2), ({"sample_cache_tokens": 32}, 1)]
)
def test_a_seed_gives_the_same_samples_whatever_the_room(limit, expected, model_of):
    model, (prompt,) = model_of("llama"), tiny.sequences(11)
    free, tight, other = (group_of(prompt, num_samples=4, seed=seed) for seed in (5, 5, 6))
    assert run(model, free, other)[0].prompts.computed_tokens == 11
    assert run(model, tight, **limit)[1] == expected
    assert tokens_of(free) == tokens_of(tight)
    assert len({tuple(tokens) for tokens in tokens_of(free) + tokens_of(other)}) == 8


@pytest.mark.parametrize("family", slow_except(["llama", "qwen3_5"], "llama"))
def test_samples_that_outgrow_the_cache_wait_and_lose_nothing(family, model_of):
    model, (prompt,) = model_of(family), tiny.sequences(11)
    free, tight = (group_of(prompt, num_samples=4, max_tokens=300) for _ in range(2))
    run(model, free)
    sampler, most = run(model, tight, sample_cache_tokens=1024)
    assert most == 4 and sampler.prompts.computed_tokens > 11
    assert tokens_of(tight) == tokens_of(free)


def test_a_cache_that_cannot_grow_fails_only_the_newcomer(model_of, monkeypatch):
    model, (one, two, long) = model_of("llama"), tiny.sequences(11, 12, 200)
    brief, running, single, newcomer = group_of(one, max_tokens=2), group_of(two), group_of(two), group_of(long)
    run(model, single)
    sampler, calls, resize = Sampler(model, letters, ComputeSettings()), [], cache._resize
    assert sampler.admit(brief) and sampler.admit(running)
    sampler.step()  # frees the first row, so that a resize moves the second

    def second_layer_fails(*arguments):
        calls.append(arguments)
        if len(calls) == 2:
            raise MemoryError
        return resize(*arguments)

    monkeypatch.setattr(cache, "_resize", second_layer_fails)
    sampler.admit(newcomer)
    while len(sampler):
        sampler.step()
    assert isinstance(newcomer.error, MemoryError) and tokens_of(running) == tokens_of(single)


def test_a_stop_ends_the_sample_at_the_token_that_completes_it(model_of):
    model, (prompt,) = model_of("llama"), tiny.sequences(11)
    run(model, free := group_of(prompt))
    (tokens,) = tokens_of(free)
    by_text, by_id = group_of(prompt, stop_strings=(letters(tokens[2:5]),)), group_of(prompt, stop_ids=(tokens[3],))
    run(model, by_text, by_id)
    assert (tokens_of(by_text), tokens_of(by_id)) == ([tokens[:5]], [tokens[:4]])
    assert [group.samples[0].stopped for group in (free, by_text, by_id)] == [False, True, True]


def test_a_diverged_adapter_fails_only_its_own_group(model_of):
    model, (prompt,) = model_of("llama"), tiny.sequences(11)
    broken = tiny.trained_adapter(model.architecture, 4)
    broken.tensors["mlp.down_proj.b"][0, 0, 0] = np.inf
    bad, good, single = group_of(prompt, broken), group_of(prompt), group_of(prompt)
    run(model, good, bad)
    run(model, single)
    assert isinstance(bad.error, TxError) and tokens_of(good) == tokens_of(single)


@pytest.mark.parametrize(
    ("top_k", "top_p"),
    slow_except([(0, 1), (5, 1), (0, 0.7), (9, 0.6), (0, 1e-9), (0, 0.999)], (0, 1), (9, 0.6), (0, 1e-9)),
)
def test_the_distribution_is_that_of_transformers(top_k, top_p):
    logits = torch.tensor(np.random.default_rng(0).normal(0, 2, (1, 200)))
    params = SampleParams(max_tokens=1, seed=0, temperature=0.8, top_k=top_k, top_p=top_p, topk_sample_logprobs=200)
    kept = transformers.TopKLogitsWarper(top_k or 200)(None, logits / 0.8)
    expected = transformers.TopPLogitsWarper(float(top_p))(None, kept)[0].softmax(0).numpy()
    own = choose(logits.float().numpy(), Rules.of([params], np.zeros((1, 2), np.float32)))
    np.testing.assert_allclose(own.top_shares[0], expected[own.top_ids[0]], atol=1e-6)
    np.testing.assert_allclose(own.top_logprobs[0], logits[0].log_softmax(0).sort(descending=True).values, atol=1e-5)

    steps, ends = np.arange(20_000), [[0, 0], [1 - 2**-24] * 2]
    uniforms = np.array(
        [*np.stack([steps / 20_000, steps * 0.6180339887 % 1], 1), *ends], np.float32
    )  # an even lattice
    rules = Rules.of([params.model_copy(update={"topk_sample_logprobs": 0})] * len(uniforms), uniforms)
    drawn = np.bincount(choose(logits.float().expand(len(uniforms), -1).numpy(), rules).token, minlength=200)
    np.testing.assert_allclose(drawn / len(uniforms), expected, atol=5e-4)
    assert not drawn[expected == 0].any()


def test_each_row_keeps_its_own_rules_even_at_their_extremes():
    logits = np.tile(np.array([0, 3, 3, 2.9, -1e30], np.float32), (6, 1))
    rules = [
        dict(temperature=0),
        dict(temperature=1e-300),
        dict(temperature=1e300),
        dict(top_k=3),
        dict(top_p=1e-300),
        {},
    ]
    params = [SampleParams(max_tokens=1, seed=0, **each) for each in rules]
    logits[5, 0] = np.nan
    chosen = choose(logits, Rules.of(params, np.full((6, 2), 0.99, np.float32)))
    assert chosen.token[:5].tolist() == [1, 1, 4, 3, 2]
    assert np.isfinite(chosen.logprob).tolist() == [True] * 5 + [False]
