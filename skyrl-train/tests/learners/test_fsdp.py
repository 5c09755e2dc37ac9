"""FSDP2 with tensor and sequence parallelism, on gloo, against the learner of one process."""

import dataclasses
import functools
import json
import math
import shutil
from pathlib import Path

import learner_cases as cases
import peft
import pytest
import tiny
import torch
from ranks import Ranks
from safetensors.torch import load_file, save_file
from stored_shards import read_whole
from tiers import slow_except

from skyrl_train import load_config, sft
from skyrl_train.compute import in_thread
from skyrl_train.error import CheckpointError, ConfigError, LearnerLost, ModelError
from skyrl_train.learners.base import Example, Objective
from skyrl_train.learners.remote.client import Connection
from skyrl_train.packing import TokenSequence
from skyrl_train.placement.launcher import free_port
from skyrl_train.setup.learners import check_fsdp

LORA, AUX = "trainer.policy.model.lora.rank=3", "trainer.policy.moe_aux_loss_coef=0.5"
# Ranks, and how many of them split the weights and the tokens.
MODES = {"fsdp": (2, 1, 1), "tensor": (2, 2, 1), "sequence": (2, 1, 2)}
MORE = {"one": (1, 1, 1), "three": (3, 1, 1), "fsdp+tensor": (4, 2, 1), "fsdp+sequence": (4, 1, 2)}
MORE |= {"tensor+sequence": (4, 2, 2), "sequence4": (4, 1, 4)}
FOUR = {"four": (4, 1, 1)}


@pytest.fixture(scope="module")
def ranks():
    with Ranks(4, preload=["learner_cases"]) as ranks:
        yield ranks


@pytest.fixture(scope="module")
def on(ranks):
    """Runs a case in a mode, and gives each rank's result. Without a mode it runs in this process."""

    def run(mode, case, folder, *settings, keys_of=None, **options):
        if mode is None:
            return [case(folder, *settings, **options)]
        count, tensor, sequence = (MODES | MORE | FOUR)[mode]
        prefix = f"trainer.{keys_of or options.get('role', 'policy')}"
        sizes = [f"{prefix}.tensor_parallel_size={tensor}", f"{prefix}.sequence_parallel_size={sequence}"]
        return ranks.run(count, case, folder, "trainer.strategy=fsdp2", *sizes, *settings, **options)

    return run


def assert_same_updates(on_ranks, expected, tolerance=1e-4):
    """Every rank has the pass and the norm, and rank 0 the gradient. Each parameter's is compared alone."""
    for updates in on_ranks:
        for (result, norm, _), (wanted, wanted_norm, _) in zip(updates, expected, strict=True):
            torch.testing.assert_close(result.scores, wanted.scores, rtol=tolerance, atol=tolerance / 10)
            figures = (wanted.loss, wanted.entropy, wanted_norm)
            assert (result.loss, result.entropy, norm) == pytest.approx(figures, rel=tolerance, abs=1e-6)
            assert result.clipped == wanted.clipped or tolerance > 1e-4
    for (_, _, gradient), (_, norm, wanted) in zip(on_ranks[0], expected, strict=True):
        assert gradient.keys() == wanted.keys() and norm > 0
        for name, each in wanted.items():
            assert (gradient[name] - each).norm() <= tolerance * max(each.norm(), 1e-3 * norm), name


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("architecture", slow_except(tiny.ARCHITECTURES, "llama", "qwen3"))
def test_each_mode_gives_the_gradient_of_one_process(on, tiny_model, architecture, mode):
    folder = tiny_model(architecture)
    assert_same_updates(on(mode, cases.gradients, folder), cases.gradients(folder))


@pytest.mark.parametrize(
    ("family", "lora"),
    slow_except([("gemma3", 0), ("gemma3_text", 3), ("mistral", 0), ("olmo2", 3), ("phi3", 0)], ("gemma3_text", 3)),
)
def test_tensor_parallelism_follows_the_models_own_plan(on, family_model, family, lora):
    """Gemma 3 and Mistral have windows shorter than the sequences. The other two gather what their layers project."""
    settings = (family_model(family), f"trainer.policy.model.lora.rank={lora}")
    case = functools.partial(cases.gradients, objectives=[cases.REGULAR] * (1 + bool(lora)), lr=0.01)
    found, expected = on("tensor", case, *settings), case(*settings)
    assert_same_updates([updates[:1] for updates in found], expected[:1])
    # Adam's first step divides each gradient by its size, which magnifies the rounding of those near zero.
    assert_same_updates(found, expected, tolerance=5e-4)


@pytest.mark.parametrize(
    ("family", "message"), [("gpt2", "has no tp_plan"), ("deepseek_v3", "tp_plan"), ("lfm2", "must run flat")]
)
def test_a_model_whose_plan_cannot_be_followed_is_refused(family_model, family, message):
    context = cases.context_of(family_model(family), "trainer.strategy=fsdp2", "trainer.policy.tensor_parallel_size=2")
    with pytest.raises(ConfigError, match=message):
        check_fsdp(context.config, context.models, "policy", 2)


@pytest.mark.parametrize("mode", slow_except([*MODES, *MORE], *MODES, "three", "fsdp+tensor"))
def test_an_moe_with_its_auxiliary_loss_and_recomputed_activations(on, tiny_model, mode):
    settings = (tiny_model("qwen3_moe"), AUX)
    found = on(mode, cases.gradients, *settings, "trainer.gradient_checkpointing=true")
    assert_same_updates(found, cases.gradients(*settings))


@pytest.mark.parametrize("mode", slow_except(["fsdp", "fsdp+tensor", "tensor+sequence"], "fsdp"))
def test_lora_on_a_tied_model_with_biases(on, tmp_path, mode):
    folder = tiny.save(tmp_path / "model", attention_bias=True, mlp_bias=True)
    assert_same_updates(on(mode, cases.gradients, folder), cases.gradients(folder))
    assert_same_updates(on(mode, cases.gradients, folder, LORA), cases.gradients(folder, LORA))
    cases.train(folder, LORA, steps=3, save=tmp_path / "trained")  # until then, half of each adapter has no gradient
    case = functools.partial(cases.gradients, start=tmp_path / "trained")
    assert_same_updates(on(mode, case, folder, LORA, "trainer.gradient_checkpointing=true"), case(folder, LORA))


@pytest.mark.parametrize(
    ("mode", "budget"),
    slow_except([("fsdp", 7), ("three", 100), ("tensor", 100), ("fsdp+sequence", 16)], ("fsdp", 7), ("tensor", 100)),
)
def test_losses_with_figures_of_an_episode_a_pair_or_the_batch(on, tiny_model, mode, budget):
    objectives = [Objective(name, "sequence_mean", cases.ALGORITHM, 0.8) for name in ("gspo", "clip_cov", "kl_cov")]
    objectives += [
        Objective("dpo", "pair_mean", cases.ALGORITHM),
        dataclasses.replace(cases.REGULAR, kl_coef=0.5, entropy_coef=0.2),
    ]
    case = functools.partial(cases.gradients, objectives=objectives)
    found = on(mode, case, tiny_model(), f"trainer.max_tokens_per_micro_batch={budget}")
    assert_same_updates(found, case(tiny_model(), "trainer.max_tokens_per_micro_batch=100"))


@pytest.mark.parametrize("mode", slow_except(["fsdp", "three", "tensor+sequence"], "fsdp", "three"))
def test_one_token_of_loss_four_and_three_of_loss_zero(on, tiny_model, mode):
    examples = [
        Example([TokenSequence([5, 6], [1])], torch.tensor([-4.0])),
        Example([TokenSequence([7, 8, 9, 10], [1, 2, 3])], torch.zeros(3)),
    ]
    examples = [dataclasses.replace(each, ref_logprobs=0 * each.advantages) for each in examples]
    objectives = [cases.REGULAR, dataclasses.replace(cases.REGULAR, kl_coef=1e-12)]  # which makes the second one run
    case = functools.partial(cases.gradients, examples=examples, objectives=objectives)
    found = on(mode, case, tiny_model())
    assert [(result.loss, result.computed) for result, _, _ in found[0]] == [(pytest.approx(1), n) for n in (1, 4)]
    assert_same_updates(found, case(tiny_model()))


@pytest.mark.parametrize("mode", ["fsdp"])
def test_a_plug_in_loss_has_the_entropy_and_the_metrics_of_all_ranks(on, tiny_model, mode):
    objectives = [dataclasses.replace(cases.REGULAR, loss="uncertain_half")]
    for examples in (cases.batch(), cases.batch()[1:2]):  # the second leaves a rank without tokens
        found = on(mode, cases.gradients, tiny_model(), objectives=objectives, examples=examples)
        assert_same_updates(found, alone := cases.gradients(tiny_model(), objectives=objectives, examples=examples))
        assert alone[0][0].metrics and all(rank[0][0].metrics == pytest.approx(alone[0][0].metrics) for rank in found)


def test_a_batch_with_nothing_to_train(on, tiny_model):
    examples = [dataclasses.replace(each, advantages=0 * each.advantages) for each in cases.batch()]
    objectives = [cases.REGULAR, dataclasses.replace(cases.REGULAR, loss="gspo")]
    for result, norm, _ in on("fsdp", cases.gradients, tiny_model(), examples=examples, objectives=objectives)[1]:
        assert (result.computed, result.scores, norm) == (0, [None] * len(examples), 0)


@pytest.mark.parametrize(
    ("mode", "lora"), slow_except([("three", 0), ("tensor+sequence", 0), ("fsdp+tensor", 2)], ("three", 0))
)
def test_the_critic(on, tiny_model, tmp_path, mode, lora):
    settings = (tiny_model(), f"trainer.critic.model.lora.rank={lora}")
    _, values, _ = cases.train(*settings, role="critic", steps=2, save=tmp_path)
    torch.testing.assert_close(
        on(mode, cases.train, *settings, role="critic", steps=2)[0][1], values, rtol=0, atol=1e-4
    )
    found = on(mode, cases.gradients, *settings, role="critic", start=tmp_path)
    assert_same_updates(found, cases.gradients(*settings, role="critic", start=tmp_path))


@pytest.mark.parametrize(
    ("mode", "lora", "own_ranks"),
    slow_except(
        [("fsdp", 0, False), ("fsdp", 3, False), ("tensor+sequence", 3, True)], ("fsdp", 0, False), ("fsdp", 3, False)
    ),
)
def test_the_reference_is_the_stock_model(on, tiny_model, mode, lora, own_ranks):
    settings = (tiny_model(), f"trainer.policy.model.lora.rank={lora}")
    before, after, norm = on(mode, cases.reference_scores, *settings, keys_of="ref", own_ranks=own_ranks)[0]
    torch.testing.assert_close([before, after], [scores_of(tiny.stock(tiny_model()))] * 2)
    assert norm == pytest.approx(cases.reference_scores(*settings)[2], rel=1e-4)


def test_cpu_offload_changes_nothing(on, tiny_model):
    found = on("fsdp", cases.gradients, tiny_model(), "trainer.policy.fsdp_config.cpu_offload=true")
    assert_same_updates(found, cases.gradients(tiny_model()))


@pytest.mark.parametrize("mode", slow_except(["fsdp", "tensor+sequence"], "fsdp"))
def test_bfloat16_is_close_and_not_equal(on, tiny_model, mode):
    case = functools.partial(cases.gradients, objectives=[dataclasses.replace(cases.REGULAR, loss="cross_entropy")])
    found, exact = on(mode, case, tiny_model(), "trainer.dtype=bfloat16"), case(tiny_model())
    assert_same_updates(found, exact, tolerance=0.1)
    assert found[0][0][1] != pytest.approx(exact[0][1], rel=1e-5)


def test_small_updates_add_up_under_bfloat16(ranks, tiny_model):
    torch.testing.assert_close(
        ranks.run(2, cases.small_updates, tiny_model())[0], torch.full((32,), 0.9999), rtol=0, atol=3e-6
    )


def test_a_gradient_that_is_not_finite_on_one_rank_is_applied_on_none(ranks, tiny_model):
    for bad, good, updates in ranks.run(2, cases.not_finite, tiny_model()):
        assert not math.isfinite(bad) and updates == 1
        assert good == pytest.approx(cases.gradients(tiny_model())[0][1], rel=1e-4)


def test_a_loss_that_raises_on_one_rank_raises_on_all(ranks, tiny_model):
    objectives = [dataclasses.replace(cases.REGULAR, loss="fails_on_large_advantages")]
    errors = ranks.attempt(3, cases.gradients, tiny_model(), objectives=objectives)
    assert all("too large" in str(error) for error in errors) and any("on rank" in str(error) for error in errors)


@pytest.mark.parametrize("mode", ["fsdp", "fsdp+tensor"])
def test_a_rank_holds_its_share(on, tiny_model, mode):
    held, whole = on(mode, cases.held, tiny_model("qwen3_moe")), tiny.stock(tiny_model("qwen3_moe")).num_parameters()
    assert whole <= sum(held) and max(held) < 1.05 * whole / len(held)


def scores_of(model):
    paths = [path for paths, _ in cases.EPISODES for path in paths]
    return torch.cat([tiny.stock_logprobs(model, path.ids, path.targets) for path in paths]).detach()


@pytest.mark.parametrize(
    ("architecture", "lora", "first", "second"),
    slow_except(
        [
            ("llama", 0, "fsdp", "one"),
            ("llama", 0, "one", "fsdp"),
            ("qwen3_moe", 0, "fsdp+tensor", None),
            ("qwen3_moe", 0, None, "tensor"),
            ("qwen3", 3, "tensor", "three"),
            ("llama", 3, "fsdp", None),
        ],
        ("llama", 0, "fsdp", "one"),
        ("qwen3_moe", 0, None, "tensor"),
        ("llama", 3, "fsdp", None),
    ),
)
def test_a_checkpoint_resumes_on_other_ranks(on, tiny_model, tmp_path, architecture, lora, first, second):
    settings = (tiny_model(architecture), f"trainer.policy.model.lora.rank={lora}")
    _, _, state = on(first, cases.train, *settings, steps=2, save=tmp_path)[0]
    torch.testing.assert_close(on(second, cases.train, *settings, steps=0, load=tmp_path)[0][2], state, rtol=0, atol=0)
    norms, scores, _ = on(second, cases.train, *settings, steps=2, load=tmp_path)[0]
    unbroken_norms, unbroken_scores, _ = cases.train(*settings, steps=4)
    assert norms == pytest.approx(unbroken_norms[2:], rel=1e-4)
    torch.testing.assert_close(scores, unbroken_scores, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("mode", "lora"), slow_except([("four", 0), ("fsdp+tensor", 4)], ("four", 0)))
def test_four_ranks_write_even_shares_while_they_train_and_any_number_reads_them(on, tiny_model, tmp_path, mode, lora):
    settings = (tiny_model(), f"trainer.policy.model.lora.rank={lora}")
    state = on(mode, cases.saved_in_the_background, *settings, target=tmp_path)[0]
    written = [sum(file.stat().st_size for file in tmp_path.glob(f"shard-0000{rank}-*")) for rank in (1, 2, 3, 4)]
    assert max(written) < 1.1 * sum(written) / 4
    assert {file.name for file in tmp_path.iterdir() if file.suffix != ".safetensors"} == {"index.json"}
    for other in (None, "fsdp", "four") if mode == "four" else ():
        torch.testing.assert_close(
            on(other, cases.weights_and_moments, *settings, load=tmp_path)[0], state, rtol=0, atol=0
        )
    torch.testing.assert_close(read_whole(tmp_path), state, rtol=0, atol=0)


def test_a_rank_that_is_killed_at_any_point_of_a_save_loses_nothing(tiny_model, write_rows, tmp_path):
    """Before its first file, between two, and after its last. Each next run resumes on other ranks."""
    rows = write_rows([{"prompt": f"q{row}", "completion": "ab" * row} for row in range(1, 9)])
    shared = [
        f"trainer.policy.model.path={tiny_model()}",
        "trainer.device=cpu",
        "trainer.policy.optimizer_config.lr=1e-3",
    ]
    own = [f"data.train_data={rows}", "trainer.train_batch_size=6", "trainer.max_training_steps=6"]
    own += [*shared, "trainer.ckpt_interval=1", "trainer.max_ckpts_to_keep=1", f"trainer.output_dir={tmp_path / 'run'}"]
    for count, victim, step, files in [(4, 0, 2, 0), (2, 1, 3, 1), (4, 3, 4, None)]:
        with Ranks(count, preload=["learner_cases"]) as ranks, pytest.raises(LearnerLost):
            port = free_port("127.0.0.1")
            in_thread(ranks.attempt, count, cases.serve_until_killed, shared, port, victim, step, files)
            where = f"trainer.placement={{trainer_url: 'http://127.0.0.1:{port}', start_timeout: 300}}"
            sft(load_config([*own, where]))
        assert [each.name for each in tmp_path.glob("run/checkpoints/global*")] == [f"global_step_{step - 1}"]
    runs = sft(load_config(own)), sft(load_config([*own, f"trainer.output_dir={tmp_path / 'unbroken'}"]))
    torch.testing.assert_close(*(load_file(run.folder / "export/model.safetensors") for run in runs), rtol=0, atol=2e-5)
    assert [line["step"] for line in runs[0].metrics] == [*range(1, 7)]
    assert [each.name for each in tmp_path.glob("run/checkpoints/*")] == ["global_step_6"]


def test_ranks_that_hang_in_a_collective_count_as_lost(tiny_model, write_rows, tmp_path, monkeypatch):
    def impatient(self, method, call=Connection.call, **fields):
        self.timeout = 1 if method == "optim_step" else self.timeout  # the others may be slow on a busy machine
        return call(self, method, **fields)

    monkeypatch.setattr(Connection, "call", impatient)
    shared, port = [f"trainer.policy.model.path={tiny_model()}", "trainer.device=cpu"], free_port("127.0.0.1")
    own = [f"data.train_data={write_rows([{'prompt': 'q', 'completion': 'a'}])}", "trainer.train_batch_size=1"]
    own += [f"trainer.placement.trainer_url=http://127.0.0.1:{port}", f"trainer.output_dir={tmp_path / 'run'}"]
    with Ranks(2, preload=["learner_cases"]) as ranks, pytest.raises(LearnerLost, match="optim_step took over 1 s"):
        in_thread(ranks.attempt, 2, cases.serve_until_stuck, shared, port)
        sft(load_config([*shared, *own]))


def test_the_same_ranks_resume_exactly(on, tiny_model, tmp_path):
    on("fsdp", cases.train, tiny_model(), save=tmp_path)
    resumed, unbroken = on("fsdp", cases.train, tiny_model(), load=tmp_path), on(
        "fsdp", cases.train, tiny_model(), steps=2
    )
    torch.testing.assert_close(resumed[0][2], unbroken[0][2], rtol=0, atol=0)


def test_a_stored_v1_checkpoint_opens_on_two_ranks(on):
    stored = Path(__file__).parents[1] / "stored" / "v1"
    policy = stored / "rl" / "checkpoints" / "global_step_1" / "policy"
    lora = json.loads((policy.parent / "state.json").read_text())["settings"]["trainer"]["policy"]["model"]["lora"]
    settings = [f"trainer.policy.model.lora.{key}={json.dumps(value)}" for key, value in lora.items()]
    state = on("fsdp", cases.weights_and_moments, stored / "model", *settings, load=policy)[0]
    expected = load_file(policy / "model.safetensors") | load_file(policy / "optimizer.safetensors")
    torch.testing.assert_close(state, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("architecture", "lora", "mode"),
    slow_except(
        [("llama", 0, "fsdp"), ("llama", 3, "fsdp+tensor"), ("qwen3_moe", 0, "tensor"), ("qwen3_moe", 3, "three")],
        ("llama", 0, "fsdp"),
        ("qwen3_moe", 3, "three"),
    ),
)
def test_exports_and_weights_give_the_learners_logprobs(on, tiny_model, tmp_path, architecture, lora, mode):
    settings = (tiny_model(architecture), f"trainer.policy.model.lora.rank={lora}")
    _, scores, _ = on(mode, cases.train, *settings, steps=2, save=tmp_path / "state", export=tmp_path)[0]
    exported, base = tiny.stock(tmp_path / "model"), tiny.stock(tiny_model(architecture))
    assert (scores - scores_of(base)).abs().max() > 0.01
    torch.testing.assert_close(scores_of(exported), scores)
    assert (exported.lm_head.weight is exported.model.embed_tokens.weight) == (architecture == "llama")
    for weights in on(mode, cases.weights, *settings, load=tmp_path / "state"):
        torch.testing.assert_close(weights, dict(exported.state_dict()), rtol=0, atol=0)
    if lora:
        torch.testing.assert_close(scores_of(peft.PeftModel.from_pretrained(base, tmp_path / "adapter")), scores)


@pytest.mark.parametrize("action", ["save", "export"])
def test_a_full_disk_raises_on_every_rank_and_they_go_on(ranks, tiny_model, tmp_path, action):
    name = "shard-00002-model-00001-of-00001.safetensors" if action == "save" else "config.json"
    (tmp_path / name).symlink_to("/dev/full")
    for error, norm in ranks.run(2, cases.after_a_failure, tiny_model(), action, [tmp_path] * 2):
        assert isinstance(error, OSError) and "No space left" in str(error) and norm > 0


def test_a_file_that_is_damaged_for_one_rank_raises_on_all_and_changes_nothing(ranks, tiny_model, tmp_path):
    cases.train(tiny_model(), steps=2, save=tmp_path / "whole")
    [damaged] = shutil.copytree(tmp_path / "whole", tmp_path / "damaged").glob("*.safetensors")
    damaged.write_bytes(damaged.read_bytes()[:-100])
    for error, norm in ranks.run(2, cases.after_a_failure, tiny_model(), "load", [tmp_path / "whole", damaged.parent]):
        assert isinstance(error, CheckpointError) and str(damaged) in str(error)
        assert norm == pytest.approx(cases.gradients(tiny_model())[0][1], rel=1e-4)


def test_a_model_that_lacks_one_ranks_expert_is_refused_by_all(ranks, tmp_path):
    folder, name = tiny.save(tmp_path, "qwen3_moe"), "model.layers.1.mlp.experts.3.up_proj.weight"
    weights = {key: each.clone() for key, each in load_file(tmp_path / "model.safetensors").items() if key != name}
    save_file(weights, tmp_path / "model.safetensors")
    for error in ranks.attempt(2, cases.held, folder):
        assert isinstance(error, ModelError) and name in str(error)


@pytest.mark.parametrize(
    ("role", "count", "setting", "message"),
    [
        ("policy", 3, "tensor_parallel_size=2", r"must divide its number of ranks \(3\)"),
        ("policy", 4, "tensor_parallel_size=4", r"num_key_value_heads \(2\)"),
        ("ref", 3, "sequence_parallel_size=3", r"trainer.ref.sequence_parallel_size \(3\) must divide .* heads \(4\)"),
        ("critic", 2, "sequence_parallel_size=4", "trainer.critic.sequence_parallel_size"),
        ("policy", 2, "moe_aux_loss_coef=0.1", "has no experts"),
    ],
)
def test_what_cannot_work_is_refused(tiny_model, role, count, setting, message):
    with pytest.raises(ConfigError, match=message):
        context = cases.context_of(tiny_model(), "trainer.strategy=fsdp2", f"trainer.{role}.{setting}")
        check_fsdp(context.config, context.models, role, count)


@pytest.mark.parametrize("mode", [*MODES, "three"])
def test_replayed_sets_and_routes(on, tiny_model, mode):
    case, folder = functools.partial(cases.gradients, examples=cases.with_traces(cases.batch())), tiny_model(
        "qwen3_moe"
    )
    assert_same_updates(on(mode, case, folder, "trainer.gradient_checkpointing=true"), case(folder))


@pytest.mark.parametrize("mode", [*MODES, "three"])
def test_the_exact_kl_from_a_sharded_teacher(on, tiny_model, mode):
    case = functools.partial(cases.distilled, teacher=tiny_model(seed=1))
    found, expected = on(mode, case, tiny_model("qwen3")), case(tiny_model("qwen3"))
    assert_same_updates(found, expected)
    assert found[-1][0][0].teacher_kl == pytest.approx(expected[0][0].teacher_kl, rel=1e-4)
