"""The loss of on-policy distillation, against autograd through stock transformers."""

from dataclasses import replace

import learner_cases as cases
import pytest
import tiny
import torch

from skyrl_train.learners.base import Example
from skyrl_train.packing import Support, TokenSequence
from skyrl_train.setup.context import open_context
from skyrl_train.setup.learners import build_learners

DISTIL = replace(cases.REGULAR, teacher_coef=0.5)
TEMPERATURE = DISTIL.temperature
PROMPT = [5, 6, 7]


def student_of(student, teacher, *settings):
    config = cases.context_of(student, f"trainer.teacher.model={teacher}", *settings).config
    return build_learners(open_context(config, ["teacher"]), ["policy", "teacher"])


def gradient(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def exact_kl(student, teacher, paths):
    """The mean over the targets, and its gradient."""
    student, teacher, terms = tiny.stock(student), tiny.stock(teacher).requires_grad_(False), []
    for path in paths:
        ours, theirs = (each(torch.tensor([path.ids])).logits[0] / TEMPERATURE for each in (student, teacher))
        for target, members in zip(path.targets, path.support.sets() if path.support else [...] * 99, strict=False):
            log_p, log_q = (logits[target - 1, members].log_softmax(-1) for logits in (ours, theirs))
            terms.append((log_p.exp() * (log_p - log_q)).sum())
    (kl := torch.stack(terms).mean()).backward()
    return kl.item(), gradient(student)


def unrewarded():
    return [Example(example.paths, 0 * example.advantages) for example in cases.batch()]


def taught_by(teacher, examples):
    scores = teacher.forward(examples, TEMPERATURE).scores
    return [replace(example, teacher_logprobs=own) for example, own in zip(examples, scores, strict=True)]


@pytest.mark.parametrize("exact", [False, True])
def test_a_teacher_equal_to_the_student_gives_no_gradient(tiny_model, exact):
    norms = []
    for seed in (0, 1):
        policy, teacher = student_of(tiny_model(), tiny_model(seed=seed)).values()
        result = policy.forward_backward(unrewarded() if exact else taught_by(teacher, unrewarded()), DISTIL)
        norms.append(policy.optim_step(0))
        assert (abs(result.teacher_kl) < 1e-6) == (seed == 0)
    assert norms[0] < 1e-5 * norms[1]


def test_the_expected_gradient_at_one_position_is_that_of_the_exact_kl(tiny_model):
    folders = tiny_model(), tiny_model("qwen3", 1)
    policy, teacher = student_of(*folders).values()
    paths = [TokenSequence([*PROMPT, token], [3]) for token in range(len(tiny.TOKENS))]
    examples = taught_by(teacher, [Example([path], torch.zeros(1)) for path in paths])
    chances = [len(paths) * own.exp() for own in policy.forward(examples, TEMPERATURE).scores]
    weighed = [replace(each, corrections=chance) for each, chance in zip(examples, chances, strict=True)]
    policy.forward_backward(weighed, DISTIL)
    torch.testing.assert_close(gradient(policy.model), 0.5 * exact_kl(*folders, paths[:1])[1], atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize("families", [("llama", "qwen3"), ("gemma2", "lfm2"), ("lfm2", "gemma2"), ("llama", "mamba")])
@pytest.mark.parametrize("truncated", [False, True])
def test_the_exact_kl_and_its_gradient_are_autograds(family_model, families, truncated):
    folders, examples = [*map(family_model, families)], unrewarded()
    if truncated:
        examples = [replace(each, paths=[*map(with_support, each.paths)]) for each in examples]
    policy = student_of(*folders)["policy"]
    result = policy.forward_backward(examples, DISTIL)
    kl, expected = exact_kl(*folders, [path for example in examples for path in example.paths])
    assert (result.teacher_kl, result.loss) == pytest.approx((kl, 0.5 * kl), rel=1e-3)
    assert (gradient(policy.model) - 0.5 * expected).norm() < 1e-3 * expected.norm()


def with_support(path):
    return replace(path, support=Support.of([[path.ids[at], 0, 42, 33 + len(path.ids) % 5] for at in path.targets]))


def test_an_observation_gets_no_gradient(tiny_model):
    """With the rest equal, only the logprobs of the policy's own tokens may matter to the loss."""
    folders = tiny_model(), tiny_model(seed=1)
    policy, teacher = student_of(*folders).values()
    path = TokenSequence([5, 6, 7, 8, 20, 21, 22, 9, 10], [2, 3, 7, 8])
    policy.forward_backward(taught_by(teacher, [Example([path], torch.zeros(4))]), DISTIL)
    stock = [*map(tiny.stock, folders)]
    ours, theirs = (tiny.stock_logprobs(model, path.ids, path.targets, TEMPERATURE) for model in stock)
    (0.5 * (ours - theirs).detach() * ours).mean().backward()
    torch.testing.assert_close(gradient(policy.model), gradient(stock[0]), atol=1e-6, rtol=1e-3)
