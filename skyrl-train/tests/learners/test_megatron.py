"""The real Megatron-Core on gloo ranks, against the learners of one process."""

import math
import shutil
from dataclasses import replace

import megatron_cases
import pytest
import tiny
import torch
from learner_cases import with_traces
from ranks import Ranks
from safetensors.torch import load_file, save_file
from stored_shards import read_whole

from skyrl_train.config import AlgorithmConfig
from skyrl_train.error import CheckpointError, ModelError
from skyrl_train.learners.base import Example, Objective
from skyrl_train.packing import TokenSequence

pytestmark = pytest.mark.megatron

ALGORITHM = AlgorithmConfig(clip_cov={"clip_ratio": 0.2, "clip_cov_lb": 0})
OBJECTIVE = Objective("regular", "token_mean", ALGORITHM, 0.8, kl_coef=0.1, entropy_coef=0.05)
KEYS = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "cp": "context_parallel_size",
    "ep": "expert_model_parallel_size",
    "etp": "expert_tensor_parallel_size",
}
# With no momentum and no clipping, the first moment in a checkpoint is the last step's gradient.
BARE = [
    f"trainer.{role}.optimizer_config.{key}"
    for role in ("policy", "critic")
    for key in ("adam_betas=[0, 0.9]", "max_grad_norm=0")
]
BALANCED, RECOMPUTED = "trainer.policy.moe_aux_loss_coef=0.5", "trainer.gradient_checkpointing=true"
LORA = ["trainer.policy.model.lora.rank=2", "trainer.policy.model.lora.alpha=6"]


def _examples():
    """Three groups that share a stem, and an episode of two paths. The last id is the vocabulary's last."""
    random, last = torch.Generator().manual_seed(0), len(tiny.TOKENS) - 1
    replies = ([9, 10, 2], [9, 11], [30, 13, last, 31, 2])
    episodes = [
        [TokenSequence([5, 6, 7, own, *reply], range(4, 4 + len(reply)))] for own in (8, 25, last) for reply in replies
    ]
    episodes.append([TokenSequence([11, 12, 17], [2]), TokenSequence([30, 31, 32, 33], [1, 3])])
    examples = []
    for paths in episodes:
        advantages, *noise = torch.randn(7, sum(len(path.targets) for path in paths), generator=random)
        logprobs = (0.3 * each - math.log(last) for each in noise[:3])
        examples.append(Example(paths, advantages, *logprobs, (0.3 * noise[3]).exp(), *noise[4:]))
    return examples


EXAMPLES = _examples()
TRAIN = ("forward_backward", EXAMPLES, OBJECTIVE)


@pytest.fixture(scope="module")
def ranks():
    with Ranks(4, preload=megatron_cases.PRELOAD, fresh=True) as started, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # so that an import cannot start CUDA before the forks
        yield started


def settings_of(model, *more):
    return [f"trainer.policy.model.path={model}", "trainer.device=cpu", "trainer.max_tokens_per_micro_batch=13", *more]


def split(layout):
    """From such as "tp2 pp2"."""
    return [f"trainer.policy.megatron_config.{KEYS[each[:-1]]}={each[-1]}" for each in layout.split()]


@pytest.fixture
def both(ranks, tmp_path):
    """Gives the results of the same calls from Megatron-Core and from one process. `calls` takes a folder."""

    def run(count, layout, settings, calls, ranks=ranks):
        ours = ranks.run(count, megatron_cases.on_megatron, [*settings, *split(layout)], calls(tmp_path / "ours"))
        return ours[0], megatron_cases.in_one_process(settings, calls(tmp_path / "theirs"))

    return run


def assert_close(ours, theirs, tolerance=1e-4):
    """Each tensor on its own, so that no small one can hide."""
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        assert ours[name].shape == expected.shape, name
        assert (ours[name] - expected).norm() <= tolerance * expected.norm(), name


def assert_same_pass(ours, theirs, tolerance=1e-4):
    assert [part is None for part in ours.scores] == [part is None for part in theirs.scores]
    scores = (torch.cat([part for part in each.scores if part is not None]) for each in (ours, theirs))
    torch.testing.assert_close(*scores, rtol=tolerance, atol=tolerance)
    assert (ours.loss, ours.entropy) == pytest.approx((theirs.loss, theirs.entropy), rel=tolerance)
    assert ours.clipped == theirs.clipped


def gradient(folder):
    found = {name: each for name, each in read_whole(folder).items() if name.endswith("avg")}
    assert any(each.any() for each in found.values())
    return found


def assert_same_gradient(both, tmp_path, count, layout, settings, **options):
    def calls(folder):
        return [("weights",), ("forward", EXAMPLES, 0.8), TRAIN, ("optim_step", 0.0), ("save", folder)]

    ours, theirs = both(count, layout, [*settings, *BARE], calls, **options)
    assert list(ours[0]) == list(theirs[0])
    assert_close(ours[0], theirs[0], 0)
    assert_same_pass(ours[1], theirs[1])
    assert_same_pass(ours[2], theirs[2])
    assert ours[3] == pytest.approx(theirs[3], rel=1e-4)
    assert_close(gradient(tmp_path / "ours"), gradient(tmp_path / "theirs"))
    return ours


EACH_MODE = [
    *(("llama", layout) for layout in ("", "tp2", "pp2", "cp2")),  # it is tied, and its vocabulary is odd
    *(("qwen3_moe", layout) for layout in ("", "tp2", "pp2", "cp2", "ep2")),
]


@pytest.mark.parametrize(("architecture", "layout"), [*EACH_MODE, ("qwen2", "tp2")])
def test_each_mode_gives_the_gradient_of_one_process(both, tmp_path, tiny_model, architecture, layout):
    assert_same_gradient(both, tmp_path, 2, layout, settings_of(tiny_model(architecture)))


@pytest.mark.gpu
@pytest.mark.parametrize(("architecture", "layout"), EACH_MODE)
def test_each_mode_on_two_gpus(both, tmp_path, tiny_model, architecture, layout):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    settings = settings_of(tiny_model(architecture), "trainer.device=cuda", "trainer.dtype=float32")
    with Ranks(2, "cuda") as gpus:
        assert_same_gradient(both, tmp_path, 2, layout, settings, ranks=gpus)


def rope(kind, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, "factor": 4.0, **more}}


LLAMA3 = rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=16)


@pytest.mark.parametrize(
    ("architecture", "changes", "count", "layout"),
    [
        ("llama", {"attention_bias": True, "hidden_act": "gelu", **rope("linear")}, 4, "tp2 cp2"),
        ("llama", {"mlp_bias": True, "num_hidden_layers": 3, **LLAMA3}, 4, "tp2 pp2"),
        ("llama", {"num_hidden_layers": 4}, 3, "pp3"),
        ("qwen2", {"num_key_value_heads": 1}, 4, "tp2"),
        ("qwen3", rope("yarn", original_max_position_embeddings=128), 4, "pp2 cp2"),
        ("qwen3_moe", {"norm_topk_prob": False}, 1, ""),
    ],
)
def test_modes_together_on_unusual_models(both, tmp_path, architecture, changes, count, layout):
    model = tiny.save(tmp_path / "model", architecture, **changes)
    assert_same_gradient(both, tmp_path, count, layout, settings_of(model))


@pytest.mark.parametrize(
    ("layout", "more"), [("ep2", []), ("tp2 ep2", [RECOMPUTED]), ("tp2 ep4 etp1", []), ("pp2 cp2 ep2", [RECOMPUTED])]
)
def test_the_auxiliary_loss(both, tmp_path, layout, more):
    model = tiny.save(tmp_path / "model", "qwen3_moe", num_hidden_layers=3)
    assert_same_gradient(both, tmp_path, 4, layout, settings_of(model, BALANCED, *more))


def test_a_shared_prefix_is_computed_once(ranks, tiny_model):
    settings = settings_of(tiny_model(), "trainer.max_tokens_per_micro_batch=100", *split("cp2"))
    (result,) = ranks.run(2, megatron_cases.on_megatron, settings, [TRAIN])[0]
    inputs = [tuple(path.ids[:-1]) for example in EXAMPLES for path in example.paths]
    assert result.computed == len({ids[:length] for ids in inputs for length in range(1, len(ids) + 1)})


@pytest.mark.parametrize("layout", ["tp2", "pp2"])
def test_losses_with_figures_and_gradients_that_add_up(both, tmp_path, tiny_model, layout):
    losses = ("gspo", "dpo", "clip_cov", "kl_cov")
    idle = [replace(example, advantages=0 * example.advantages) for example in EXAMPLES]
    plain = Objective("regular", "token_mean", ALGORITHM)

    def calls(folder):
        passes = [("forward_backward", EXAMPLES, Objective(loss, "sequence_mean", ALGORITHM)) for loss in losses]
        passes.append(("forward_backward", [EXAMPLES[0], *idle[1:]], plain))  # one replica has no tree
        return [*passes, ("forward_backward", idle, plain), ("optim_step", 0.0), ("save", folder)]

    ours, theirs = both(4, layout, settings_of(tiny_model(), *BARE), calls)
    for pair in zip(ours[:5], theirs, strict=False):
        assert_same_pass(*pair)
    assert ours[5] == theirs[5]
    assert_close(gradient(tmp_path / "ours"), gradient(tmp_path / "theirs"))


def test_steps_with_clipping_and_decay_and_one_that_is_not_finite(both, tiny_model):
    keys = [f"trainer.policy.optimizer_config.{key}" for key in ("max_grad_norm=0.1", "weight_decay=0.5")]
    broken = [replace(EXAMPLES[0], advantages=EXAMPLES[0].advantages * math.nan), *EXAMPLES[1:]]
    calls = [TRAIN, ("optim_step", 1e-2), ("forward_backward", broken, OBJECTIVE), ("optim_step", 1e-2)]
    calls += [("forward_backward", EXAMPLES[:3], OBJECTIVE), ("optim_step", 2e-2), ("updates",), ("weights",)]
    ours, theirs = both(4, "pp2", settings_of(tiny_model(), *keys), lambda folder: calls)
    assert ours[1] > 0.1 and not math.isfinite(ours[3]) and ours[6] == 2
    assert_close(ours[7], theirs[7])


@pytest.mark.parametrize(
    ("architecture", "layouts", "more"),
    [("llama", ["tp2 pp2", "cp2"], []), ("qwen3_moe", ["tp2 ep2", "pp2 ep2"], [BALANCED])],
)
def test_a_checkpoint_reshards_with_its_optimizer(ranks, tmp_path, tiny_model, architecture, layouts, more):
    """Without the auxiliary loss an idle expert's router has only rounding for a gradient, which AdamW magnifies."""
    settings, step = settings_of(tiny_model(architecture), *more), [TRAIN, ("optim_step", 1e-2)]
    saves = [tmp_path / str(at) for at in range(3)]
    unbroken = megatron_cases.in_one_process(settings, [*step, ("save", saves[0]), *step * 3, ("weights",)])[-1]
    for layout, before, after in zip(layouts, saves, saves[1:], strict=False):
        calls = [("load", before), ("save", tmp_path / layout), *step, ("save", after)]
        ranks.run(4, megatron_cases.on_megatron, [*settings, *split(layout)], calls)
        assert_close(read_whole(tmp_path / layout), read_whole(before), 0)
        written = [sum(file.stat().st_size for file in after.glob(f"shard-0000{rank}-*")) for rank in (1, 2, 3, 4)]
        assert max(written) < 1.3 * sum(written) / 4
    assert_close(megatron_cases.in_one_process(settings, [("load", saves[2]), *step, ("weights",)])[-1], unbroken)
    calls = [("load", saves[2]), ("save", tmp_path / "fsdp")]
    ranks.run(2, megatron_cases.on_fsdp, settings, calls)
    ranks.run(2, megatron_cases.on_megatron, settings, [("load", tmp_path / "fsdp"), ("save", tmp_path / "back")])
    assert_close(read_whole(tmp_path / "back"), read_whole(saves[2]), 0)


@pytest.mark.parametrize(("architecture", "layout"), [("llama", "pp2"), ("qwen3_moe", "ep2")])
def test_an_export_reloads_to_the_learners_logprobs(ranks, tmp_path, tiny_model, architecture, layout):
    calls = [TRAIN, ("optim_step", 1e-2), ("export", tmp_path), ("forward", EXAMPLES, 1.0)]
    settings = settings_of(tiny_model(architecture), *split(layout))
    scores = ranks.run(2, megatron_cases.on_megatron, settings, calls)[0][-1].scores
    model = tiny.stock(tmp_path)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (architecture == "llama")
    expected = [tiny.stock_logprobs(model, path.ids, path.targets) for example in EXAMPLES for path in example.paths]
    torch.testing.assert_close(torch.cat(scores), torch.cat(expected).detach(), rtol=1e-5, atol=0)


@pytest.mark.parametrize(("architecture", "layout"), [("llama", "tp2 pp2"), ("qwen3_moe", "ep2")])
def test_bfloat16_computes_over_float32_masters(ranks, tmp_path, tiny_model, architecture, layout):
    settings = settings_of(tiny_model(architecture), *BARE)
    calls = [
        ("forward", EXAMPLES, 1.0),
        *[TRAIN, ("optim_step", 1e-6)] * 3,
        ("weights",),
        ("ref.forward", EXAMPLES, 1.0),
    ]
    ours = ranks.run(4, megatron_cases.on_megatron, [*settings, "trainer.dtype=bfloat16", *split(layout)], calls)[0]
    before, *theirs = megatron_cases.in_one_process(settings, [("weights",), *calls])
    assert 1e-4 < (torch.cat(ours[0].scores) - torch.cat(theirs[0].scores)).abs().mean() < 0.05
    assert_same_pass(ours[-1], ours[0], 0)
    assert ours[2] == pytest.approx(theirs[2], rel=0.1)
    moved, expected = (
        torch.cat([(each[name] - before[name]).flatten() for name in before]) for each in (ours[-2], theirs[-2])
    )
    assert moved.abs().max() < 1e-5 and torch.cosine_similarity(moved, expected, 0) > 0.9


def test_a_reference_and_a_critic_beside_the_policy(both, tmp_path, tiny_model):
    def calls(folder):
        train = ("critic.forward_backward", EXAMPLES, OBJECTIVE)
        critic = [train, ("critic.optim_step", 1e-2), train, ("critic.optim_step", 0.0), ("critic.save", folder)]
        return [("ref.forward", EXAMPLES, 0.8), TRAIN, *critic, ("critic.forward", EXAMPLES)]

    settings = settings_of(tiny_model(), f"trainer.ref.model.path={tiny_model('qwen3_moe')}", *BARE)
    ours, theirs = both(4, "tp2 pp2", settings, calls)
    for at in (0, 1, 4, 7):
        assert_same_pass(ours[at], theirs[at])
    assert_close(gradient(tmp_path / "ours"), gradient(tmp_path / "theirs"))


@pytest.mark.parametrize(
    ("architecture", "layout", "more"),
    [
        ("llama", "tp2 pp2", [RECOMPUTED]),
        ("qwen2", "tp4", ["trainer.policy.model.lora.target_modules=[k_proj, up_proj]"]),
        ("qwen3_moe", "ep2", [BALANCED]),
    ],
)
def test_lora(both, tmp_path, tiny_model, architecture, layout, more):
    def calls(folder):
        steps = [TRAIN, ("optim_step", 1e-2), TRAIN, ("optim_step", 0.0), ("save", folder), ("export_adapter", folder)]
        return [*steps, ("weights",), ("ref.forward", EXAMPLES, 1.0), ("forward", EXAMPLES, 1.0)]

    ours, theirs = both(4, layout, settings_of(tiny_model(architecture), *LORA, *BARE, *more), calls)
    assert_close(gradient(tmp_path / "ours"), gradient(tmp_path / "theirs"))
    assert_close(*(load_file(tmp_path / each / "adapter_model.safetensors") for each in ("ours", "theirs")), 1e-3)
    assert_close(ours[6], theirs[6])
    assert_same_pass(ours[7], theirs[7])
    assert_same_pass(ours[8], theirs[8])


def test_adapters_trained_in_bfloat16_load_in_one_process(ranks, tmp_path, tiny_model):
    settings = settings_of(tiny_model(), *LORA, "trainer.critic.model.lora.rank=2")
    critic = [("critic.forward_backward", EXAMPLES, OBJECTIVE), ("critic.optim_step", 1e-2)] * 2
    ends = [("weights",), ("critic.forward", EXAMPLES)]
    calls = [TRAIN, ("optim_step", 1e-2), ("save", tmp_path / "policy"), *critic, ("critic.save", tmp_path / "critic")]
    halved = [*settings, "trainer.dtype=bfloat16", *split("tp2")]
    ours = ranks.run(2, megatron_cases.on_megatron, halved, calls + ends)[0]
    theirs = megatron_cases.in_one_process(
        settings, [("load", tmp_path / "policy"), ("critic.load", tmp_path / "critic"), *ends]
    )
    assert_close(ours[-2], theirs[-2], 1e-6)
    assert_close(*({"values": torch.cat(each[-1].scores)} for each in (ours, theirs)), 0.05)


def test_a_rank_reads_only_its_own_weights(ranks, tmp_path):
    model = tiny.save(tmp_path, "qwen3_moe", mlp_only_layers=[])
    reads = ranks.run(4, megatron_cases.names_read, settings_of(model, *split("pp2 ep2")))
    assert set().union(*reads) == set(load_file(tmp_path / "model.safetensors"))
    for rank, names in enumerate(reads):
        assert {name.split(".")[2] for name in names if ".layers." in name} == {str(rank // 2)}
        assert {int(name.split(".")[5]) // 2 for name in names if ".experts." in name} == {rank % 2}


def test_what_one_rank_cannot_read_fails_on_all(ranks, tmp_path, tiny_model):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    save_file({name: each for name, each in weights.items() if name != "model.norm.weight"}, tmp_path / "short")
    shutil.copy(tmp_path / "short", model / "model.safetensors")
    for error in ranks.attempt(2, megatron_cases.on_megatron, settings_of(model, *split("pp2")), []):
        assert isinstance(error, ModelError) and "model.norm.weight" in str(error)
    megatron_cases.in_one_process(settings_of(tiny_model("qwen3")), [("save", tmp_path / "other")])
    calls = [("load", tmp_path / "other")]
    for error in ranks.attempt(2, megatron_cases.on_megatron, settings_of(tiny_model(), *split("pp2")), calls):
        assert isinstance(error, CheckpointError) and "another model" in str(error)


@pytest.mark.parametrize("layout", ["tp2", "pp2", "cp2", "ep2"])
def test_replayed_sets_and_routes(both, tmp_path, tiny_model, layout):
    def calls(folder):
        return [("forward_backward", with_traces(EXAMPLES), OBJECTIVE), ("optim_step", 0.0), ("save", folder)]

    ours, theirs = both(2, layout, settings_of(tiny_model("qwen3_moe"), RECOMPUTED, *BARE), calls)
    assert_same_pass(ours[0], theirs[0])
    assert_close(gradient(tmp_path / "ours"), gradient(tmp_path / "theirs"))
