"""Models of many families against stock transformers. `tests/sweep.py` takes the first test through all of them."""

import json
from pathlib import Path

import families
import learner_cases as cases
import peft
import pytest
import sweep
import tiny
import torch
from ranks import Ranks
from tiers import slow_except

from skyrl_train import dpo, load_config, sft, train
from skyrl_train.entrypoints.export import export_checkpoint
from skyrl_train.learners.base import Example, Objective
from skyrl_train.packing import TokenSequence

TWICE = f"environment.env_class={Path(__file__).parents[1] / 'envs.py'}:Twice"
PROMPT, TURN = [*range(3, 17)], [*range(20, 29)]
# Two turns that branch after a prompt longer than any window. One rank gets the tree, and the other the last path.
PATHS = [
    TokenSequence([*PROMPT, *TURN, 30, 31, 32], [14, 15, 23, 24, 25]),
    TokenSequence([*PROMPT, *TURN, 33, 34], [14, 15, 23, 24]),
    TokenSequence([*PROMPT, 35, 36, 37], [14, 15, 16]),
    TokenSequence([*range(40, 10, -1)], [27, 28, 29]),
]
EXAMPLES = [Example([path], torch.full((len(path.targets),), 1.5 - at)) for at, path in enumerate(PATHS)]
OBJECTIVE = Objective("cross_entropy", "token_mean", cases.ALGORITHM)


@pytest.fixture(scope="module")
def ranks():
    with Ranks(2, preload=["learner_cases"]) as ranks:
        yield ranks


def stock_scores(model):
    return torch.cat([tiny.stock_logprobs(model, path.ids, path.targets) for path in PATHS])


@pytest.mark.parametrize(("model_type", "way"), [*families.NAMED.items(), ("gpt2", "flat"), ("jamba", "plain")])
def test_a_grpo_step_is_that_of_transformers(family_model, model_type, way):
    outcome = sweep.grpo_step(family_model(model_type))
    assert (outcome.verdict, outcome.learner, outcome.shared) == ("exact", way, way != "plain"), outcome.note


@pytest.mark.parametrize("model_type", slow_except(families.NAMED, "gpt_oss", "qwen3_5"))
def test_lora_over_two_turns_then_a_resume_and_an_export(configure, family_model, tmp_path, model_type):
    folder = family_model(model_type)
    settings = [f"trainer.policy.model.path={folder}", TWICE, *families.lora(model_type)]
    settings += ["generator.n_samples_per_prompt=3", "trainer.algorithm.use_kl_loss=true", "data.val_data=[]"]
    settings += ["generator.kv_cache_tokens=100000"]
    train(configure(*settings, "trainer.max_training_steps=1"))
    last = train(configure(*settings, "trainer.max_training_steps=2")).metrics[-1]
    assert last["step"] == 2 and last["policy/ref_kl"] > 1e-6  # a run that began anew would be at its reference
    assert last["policy/logprob_gap_max"] < 5e-4

    export_checkpoint(tmp_path / "run", tmp_path / "adapter", adapter=True, base_model=None)
    before, merged = stock_scores(families.stock(folder)), stock_scores(families.stock(tmp_path / "run/export"))
    adapted = peft.PeftModel.from_pretrained(families.stock(folder), tmp_path / "adapter")
    torch.testing.assert_close(merged, stock_scores(adapted), rtol=0, atol=5e-4)
    assert (merged - before).abs().max() > 0.01
    assert all(each.any() for name, each in adapted.named_parameters() if "lora_B" in name and "indexer" not in name)
    assert json.loads((tmp_path / "run/export/config.json").read_text()) == json.loads(
        Path(folder, "config.json").read_text()
    )


@pytest.mark.parametrize("model_type", slow_except(families.NAMED, "gpt_oss", "qwen3_5_text"))
def test_two_fsdp_ranks_give_the_gradient_of_transformers(ranks, family_model, model_type):
    folder, stock = family_model(model_type), families.stock(family_model(model_type))
    settings = ["trainer.strategy=fsdp2", "trainer.max_tokens_per_micro_batch=64"]
    settings += [f"trainer.gradient_checkpointing={len(model_type) % 2 == 0}"]  # some of each way have it
    [(result, _, gradient)] = ranks.run(
        2, cases.gradients, folder, *settings, objectives=[OBJECTIVE], examples=EXAMPLES
    )[0]
    expected = stock_scores(stock)
    (-expected * torch.cat([each.advantages for each in EXAMPLES])).mean().backward()
    torch.testing.assert_close(torch.cat(result.scores), expected, rtol=0, atol=5e-4)
    wanted = {name: each.grad for name, each in stock.named_parameters() if each.grad is not None}
    error = torch.cat([(gradient[name] - each).flatten() for name, each in wanted.items()]).norm()
    assert error < 5e-4 * torch.cat([each.flatten() for each in wanted.values()]).norm()


@pytest.mark.parametrize("model_type", slow_except(["qwen3_5_moe_text", "gpt_oss"], "gpt_oss"))
def test_lora_and_the_router_loss_on_two_ranks_as_in_one_process(ranks, family_model, tmp_path, model_type):
    settings = [family_model(model_type), *families.lora(model_type), "trainer.policy.moe_aux_loss_coef=0.5"]
    norms, scores, _ = cases.train(*settings, steps=2)
    found = ranks.run(2, cases.train, *settings, "trainer.strategy=fsdp2", steps=2, export=tmp_path)[0]
    assert found[0] == pytest.approx(norms, rel=1e-3)
    torch.testing.assert_close(found[1], scores, rtol=0, atol=1e-3)
    exported = families.stock(tmp_path / "model")
    paths = [path for example in cases.batch() for path in example.paths]
    stock = torch.cat([tiny.stock_logprobs(exported, path.ids, path.targets) for path in paths])
    torch.testing.assert_close(found[1], stock, rtol=0, atol=5e-4)


@pytest.mark.parametrize(
    "settings",
    [["trainer.algorithm={preset: ppo, use_kl_loss: true}"], ["trainer.max_staleness=1"]],
    ids=["a critic and a reference", "async"],
)
@pytest.mark.parametrize("model_type", ["qwen3_5", "gemma3"])
def test_other_kinds_of_run(configure, family_model, model_type, settings):
    model = f"trainer.policy.model.path={family_model(model_type)}"
    lines = train(configure(model, TWICE, "generator.n_samples_per_prompt=3", "data.val_data=[]", *settings)).metrics
    assert len(lines) == 3 and lines[0]["policy/logprob_gap"] < 5e-4
    assert all(line[key] > 0 for line in lines for key in line if key.endswith("grad_norm"))


@pytest.mark.parametrize("model_type", ["qwen3_5", "gpt_oss"])
def test_sft_and_dpo(family_model, write_rows, tmp_path, model_type):
    messages = [{"role": "user", "content": "say a"}, {"role": "assistant", "content": "aaaa"}]
    for run, row in ((sft, {"messages": messages}), (dpo, {"prompt": "say a", "chosen": "aaaa", "rejected": "bb"})):
        settings = [f"data.train_data={write_rows([row] * 2)}", f"trainer.output_dir={tmp_path / run.__name__}"]
        settings += [f"trainer.policy={{model: {{path: {family_model(model_type)}}}, optimizer_config: {{lr: 1e-3}}}}"]
        lines = run(
            load_config([*settings, "trainer={device: cpu, train_batch_size: 2, max_training_steps: 2}"])
        ).metrics
        assert lines[-1]["policy/loss"] < lines[0]["policy/loss"]
