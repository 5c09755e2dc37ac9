"""Every loss through the learner: no split changes it, and it equals the same formula on stock transformers."""

import dataclasses

import learner_cases  # noqa: F401  (it registers a loss)
import pytest
import tiny
import torch

from skyrl_train.algorithms import LossInputs
from skyrl_train.algorithms.policy_loss import POLICY_LOSSES
from skyrl_train.config import AlgorithmConfig
from skyrl_train.config.trainer import OptimizerConfig
from skyrl_train.learners.base import Example, Execution, Objective
from skyrl_train.learners.torch_learner import TorchCritic, TorchLearner
from skyrl_train.models import head
from skyrl_train.models.loading import load_policy
from skyrl_train.packing import TokenSequence

LOSSES = [
    *("regular", "dual_clip", "gspo", "cispo", "aipo", "importance_sampling", "cross_entropy", "sapo"),
    *("clip_cov", "kl_cov", "dpo"),
]
ALGORITHM = AlgorithmConfig(
    clip_ratio_c=1.3,
    cispo_cap=1.3,
    aipo_cap=1.3,
    max_seq_len=9,
    clip_cov={"clip_ratio": 0.2, "clip_cov_lb": 0},
    kl_cov={"kl_cov_frac": 0.2},
)
# Two pairs. The first and the last episode branch, so a small budget cuts through them.
EPISODES = [
    [TokenSequence([5, 6, 7, 8, 9], [2, 3, 4]), TokenSequence([5, 6, 20, 21, 22, 23], [4, 5])],
    [TokenSequence([5, 6, 7, 10], [2, 3])],
    [TokenSequence([11, 12, 13, 14, 15, 16], [2, 3, 5])],
    [TokenSequence([11, 12, 17], [2]), TokenSequence([30, 31, 32], [1, 2])],
]


def stock_logprobs(model, paths):
    return torch.cat([tiny.stock_logprobs(model, path.ids, path.targets, 0.8) for path in paths])


@pytest.fixture
def examples(tiny_model):
    random, model, examples = torch.Generator().manual_seed(0), tiny.stock(tiny_model()), []
    for paths, advantage in zip(EPISODES, (1.0, 0.0, -2.0, 0.5), strict=True):
        current = stock_logprobs(model, paths).detach()
        sampled, old, ref, weights, values, targets = 0.3 * torch.randn(6, len(current), generator=random)
        tensors = (current + sampled, current + old, current + ref, weights.exp(), values, targets)
        examples.append(Example(paths, torch.full_like(current, advantage), *tensors))
    return examples


def gradient(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def joined(examples, name):
    return torch.cat([getattr(example, name) for example in examples])


def learner_of(folder, budget=100):
    return TorchLearner(load_policy(folder, torch.device("cpu")), OptimizerConfig(), Execution(budget))


@pytest.mark.parametrize("name", LOSSES)
def test_no_split_changes_a_loss(tiny_model, examples, monkeypatch, name):
    model, loss, lengths = tiny.stock(tiny_model()), POLICY_LOSSES[name], torch.tensor([*map(len, examples)])
    logprobs = torch.cat([stock_logprobs(model, example.paths) for example in examples])
    columns = (joined(examples, each) for each in ("old_logprobs", "sampler_logprobs", "advantages", "ref_logprobs"))
    whole = LossInputs(logprobs.detach(), *columns)
    inputs = dataclasses.replace(
        whole, logprobs=logprobs, figures=loss.figures and loss.figures(whole, lengths, ALGORITHM)
    )
    terms = loss.function(inputs, ALGORITHM).loss * joined(examples, "corrections")
    expected = torch.stack([part.mean() for part in terms.split(lengths.tolist())]).mean()
    expected.backward()

    monkeypatch.setattr(head, "CHUNK_LOGITS", 3 * len(tiny.TOKENS))
    for budget in (1, 6, 7, 9, 100):
        learner = learner_of(tiny_model(), budget)
        result = learner.forward_backward(examples, Objective(name, "sequence_mean", ALGORITHM, 0.8))
        assert result.loss == pytest.approx(expected.item(), rel=1e-4)
        assert (gradient(learner.model) - gradient(model)).norm() < 1e-5 * gradient(model).norm()


def test_a_pair_shares_its_prompt_and_takes_a_second_pass_only_if_it_is_split(tiny_model):
    pair = [
        Example([TokenSequence([5] * 10 + [reply] * 3, [10, 11, 12])], torch.ones(3), ref_logprobs=torch.zeros(3))
        for reply in (6, 7)
    ]
    objective = Objective("dpo", "pair_mean", ALGORITHM)
    assert [learner_of(tiny_model(), budget).forward_backward(pair, objective).computed for budget in (14, 13)] == [
        14,
        48,
    ]


@pytest.mark.parametrize("budget", [1, 100])
def test_the_entropy_bonus_and_the_kl_term_need_no_advantage(tiny_model, examples, budget):
    model, terms = tiny.stock(tiny_model()), []
    for example in examples:
        logits = torch.cat(
            [model(torch.tensor([path.ids])).logits[0, [at - 1 for at in path.targets]] for path in example.paths]
        )
        entropy = torch.distributions.Categorical(logits=logits / 0.8).entropy()
        terms.append(0.5 * (stock_logprobs(model, example.paths) - example.ref_logprobs) ** 2 / 2 - 0.25 * entropy)
    torch.cat(terms).mean().backward()
    learner = learner_of(tiny_model(), budget)
    examples = [dataclasses.replace(example, advantages=0 * example.advantages) for example in examples]
    objective = Objective("regular", "token_mean", AlgorithmConfig(kl_estimator_type="k2"), 0.8, 0.5, 0.25)
    assert learner.forward_backward(examples, objective).loss == pytest.approx(torch.cat(terms).mean().item(), rel=1e-5)
    assert (gradient(learner.model) - gradient(model)).norm() < 1e-5 * gradient(model).norm()


@pytest.mark.parametrize("form", ["k1", "k2", "k3", "abs"])
def test_a_kl_term_alone_pulls_the_policy_toward_the_reference(tiny_model, form):
    learner, other = learner_of(tiny_model()), tiny.stock(tiny_model(seed=1))
    references = [stock_logprobs(other, paths).detach() for paths in EPISODES]
    examples = [Example(paths, 0 * ref, ref_logprobs=ref) for paths, ref in zip(EPISODES, references, strict=True)]
    distances = []
    for _ in range(15):
        result = learner.forward_backward(
            examples, Objective("regular", "token_mean", AlgorithmConfig(kl_estimator_type=form), 0.8, 1.0)
        )
        distances.append((torch.cat(result.scores) - torch.cat(references)).abs().mean())
        learner.optim_step(1e-3)
    assert distances[-1] < distances[0] / 2


@pytest.mark.parametrize("budget", [1, 7, 100])
def test_the_critic_equals_a_value_head_on_stock_transformers(tiny_model, examples, budget):
    critic = TorchCritic(load_policy(tiny_model(), torch.device("cpu")), OptimizerConfig(), Execution(budget))
    assert not torch.cat(critic.forward(examples).scores).any()
    torch.manual_seed(0)
    model = tiny.stock(tiny_model())
    model.lm_head = torch.nn.Linear(32, 1)
    critic.model.lm_head.load_state_dict(model.lm_head.state_dict())
    paths = [path for example in examples for path in example.paths]
    values = torch.cat(
        [model(torch.tensor([path.ids])).logits[0, [at - 1 for at in path.targets], 0] for path in paths]
    )
    old, targets = joined(examples, "old_values"), joined(examples, "value_targets")
    expected = torch.maximum((values - targets) ** 2, (values.clamp(old - 0.2, old + 0.2) - targets) ** 2).mean() / 2
    expected.backward()
    result = critic.forward_backward(examples, Objective("regular", "token_mean", ALGORITHM))
    assert result.loss == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(torch.cat(critic.forward(examples).scores), values.detach())
    assert (gradient(critic.model) - gradient(model)).norm() < 1e-5 * gradient(model).norm()


@pytest.mark.parametrize("budget", [6, 100])
def test_a_plug_in_loss_reads_the_entropy_and_logs_metrics(tiny_model, examples, budget):
    model, entropies = tiny.stock(tiny_model()), []
    for path in (path for example in examples for path in example.paths):
        logits = model(torch.tensor([path.ids])).logits[0, [target - 1 for target in path.targets]]
        entropies.append(torch.distributions.Categorical(logits=logits / 0.8).entropy())
    entropy, logprobs = torch.cat(entropies), torch.cat([stock_logprobs(model, each.paths) for each in examples])
    kept = entropy > entropy.quantile(0.5)
    terms = -kept.float() * joined(examples, "advantages") * logprobs - entropy.square()
    (terms * joined(examples, "corrections")).mean().backward()

    learner = learner_of(tiny_model(), budget)
    result = learner.forward_backward(examples, Objective("uncertain_half", "token_mean", ALGORITHM, 0.8))
    torch.testing.assert_close(gradient(learner.model), gradient(model), atol=1e-5, rtol=1e-4)
    assert result.metrics == pytest.approx({"kept": kept.float().mean().item(), "entropy": entropy.mean().item()})
