"""TRL's own trainers and our learner, on the same model and the same tensors."""

import copy

import pytest
import tiny
import torch

from skyrl_train.config import AlgorithmConfig
from skyrl_train.config.trainer import OptimizerConfig
from skyrl_train.learners.base import Example, Execution, Objective
from skyrl_train.learners.torch_learner import TorchLearner
from skyrl_train.models.loading import load_policy
from skyrl_train.packing import TokenSequence

pytestmark = pytest.mark.integrations

PROMPT, REPLIES = [5, 6, 7], [[8, 9, 10, 2], [8, 11, 2], [12, 2], [13, 14, 15, 16]]
PATHS = [TokenSequence(PROMPT + reply, range(3, 3 + len(reply))) for reply in REPLIES]
PADDED = torch.tensor([reply + [2] * (4 - len(reply)) for reply in REPLIES])
MASK = (torch.arange(4) < torch.tensor([[len(reply)] for reply in REPLIES])).long()
ON_CPU = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}


def assert_same(folder, examples, objective, theirs, model):
    learner = TorchLearner(load_policy(folder, torch.device("cpu")), OptimizerConfig(), Execution(7))
    assert learner.forward_backward(examples, objective).loss == pytest.approx(theirs.item(), rel=1e-4)
    theirs.backward()
    gradients = [
        {name: parameter.grad for name, parameter in each.named_parameters()} for each in (learner.model, model)
    ]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("loss", "reduction", "settings"),
    [
        ("regular", "token_mean", {"loss_type": "dapo"}),
        ("regular", "sequence_mean", {"loss_type": "grpo", "beta": 0.3}),
        ("regular", "seq_mean_token_sum_norm", {"loss_type": "dr_grpo"}),
        ("gspo", "sequence_mean", {"loss_type": "grpo", "importance_sampling_level": "sequence"}),
        ("cispo", "token_mean", {"loss_type": "cispo", "epsilon_high": 1.3}),
        ("sapo", "sequence_mean", {"loss_type": "sapo"}),
    ],
)
def test_grpo(tiny_model, tmp_path, loss, reduction, settings):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    model = tiny.stock(tiny_model())
    settings = {"epsilon_high": 0.28, "use_bias_correction_kl": False, "temperature": 0.7, **settings, **ON_CPU}
    config = GRPOConfig(
        str(tmp_path), max_completion_length=6, num_generations=4, per_device_train_batch_size=4, **settings
    )
    rows = Dataset.from_list([{"prompt": "a"}] * 4)
    trainer = GRPOTrainer(model, lambda **_: [0.0] * 4, config, rows, processing_class=tiny.tokenizer())
    trainer.current_gradient_accumulation_steps = 1

    current = [
        tiny.stock_logprobs(tiny.stock(tiny_model()), [*PROMPT, *reply], range(3, 7), 0.7) for reply in PADDED.tolist()
    ]
    old, ref = torch.stack(current).detach() + 0.4 * torch.randn(2, 4, 4, generator=torch.Generator().manual_seed(0))
    advantages, prompts = torch.tensor([1.5, -1.0, 0.5, -0.25]), torch.tensor([PROMPT] * 4)
    inputs = {
        **{
            "prompt_ids": prompts,
            "prompt_mask": torch.ones_like(prompts),
            "completion_ids": PADDED,
            "completion_mask": MASK,
        },
        **{
            "advantages": advantages,
            "old_per_token_logps": old,
            "ref_per_token_logps": ref,
            "num_items_in_batch": MASK.sum(),
        },
    }
    examples = [
        Example([path], advantages[at].repeat(n), old_logprobs=old[at, :n], ref_logprobs=ref[at, :n])
        for at, (path, n) in enumerate(zip(PATHS, map(len, REPLIES), strict=True))
    ]
    algorithm = AlgorithmConfig(eps_clip_high=0.28, cispo_cap=1.3, max_seq_len=6)
    objective = Objective(loss, reduction, algorithm, 0.7, kl_coef=settings.get("beta", 0))
    assert_same(tiny_model(), examples, objective, trainer.compute_loss(model.train(), inputs), model)


def test_dpo(tiny_model, tmp_path):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    model, reference = tiny.stock(tiny_model()), tiny.stock(tiny_model(seed=1))
    rows = Dataset.from_list([{"prompt": "a", "chosen": "b", "rejected": "c"}] * 2)
    config = DPOConfig(str(tmp_path), beta=0.3, **ON_CPU)
    trainer = DPOTrainer(model, copy.deepcopy(reference), config, train_dataset=rows, processing_class=tiny.tokenizer())
    order, prompts = [0, 2, 1, 3], torch.tensor([PROMPT] * 4)  # TRL takes all the chosen ones first
    inputs = {
        "input_ids": torch.cat([prompts, PADDED[order]], dim=1),
        "attention_mask": torch.cat([torch.ones_like(prompts), MASK[order]], dim=1),
        "completion_mask": torch.cat([torch.zeros_like(prompts), MASK[order]], dim=1),
    }
    examples = [
        Example(
            [path],
            torch.ones(len(path.targets)),
            ref_logprobs=tiny.stock_logprobs(reference, path.ids, path.targets).detach(),
        )
        for path in PATHS
    ]
    objective = Objective("dpo", "pair_mean", AlgorithmConfig(dpo_beta=0.3))
    assert_same(tiny_model(), examples, objective, trainer.compute_loss(model.train(), inputs), model)
