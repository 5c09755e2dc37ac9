import collections
import math

import pytest
import torch

from skyrl_gym.rollout import SamplingParams
from skyrl_train.inference_engines.native.sampling import draw
from skyrl_train.models import head

EVEN = [(index + 0.5) / 1000 for index in range(1000)]


def draw_many(logits, uniforms=EVEN, **params):
    drawn = draw(logits[None], [0] * len(uniforms), [SamplingParams(**params)] * len(uniforms), uniforms)
    return [(each.token, each.logprob) for each in drawn]


def learner_logprob(logits, token, temperature):
    edges = head.Edges(torch.tensor([0]), torch.tensor([token]), temperature)
    return head.score(torch.ones(1, 1), logits[:, None], edges)[0].item()


@pytest.mark.parametrize(
    ("params", "shares"),
    [
        ({}, [0.5, 0.3, 0.2]),
        ({"top_k": 2}, [0.625, 0.375, 0]),
        ({"top_p": 0.7}, [0.625, 0.375, 0]),
        ({"top_p": 0.4}, [1, 0, 0]),
        ({"top_k": 2, "top_p": 0.6}, [1, 0, 0]),
        ({"temperature": 0.5}, [25 / 38, 9 / 38, 4 / 38]),
        ({"temperature": 0}, [1, 0, 0]),
    ],
)
def test_tokens_come_in_their_shares(params, shares):
    counts = collections.Counter(token for token, _ in draw_many(torch.tensor([0.5, 0.3, 0.2]).log(), **params))
    assert [counts[token] / 1000 for token in range(3)] == pytest.approx(shares, abs=1e-3)


def test_a_vocabulary_of_many_blocks_gives_the_tokens_of_one_running_sum():
    logits = 3 * torch.randn(640, generator=torch.Generator().manual_seed(0))
    logits[:130] = logits[250:400] = logits[600:] = -math.inf
    expected = torch.searchsorted(logits.double().softmax(0).cumsum(0), torch.tensor(EVEN), right=True)
    assert [token for token, _ in draw_many(logits)] == expected.tolist()
    assert all(math.isfinite(logprob) for _, logprob in draw_many(logits, [0, 1 - 2**-53]))


def test_sampler_and_learner_agree_on_temperature():
    logits = torch.tensor([0, math.log(3)])
    [(token, logprob)] = draw_many(logits, [0.5], temperature=0.5)
    assert token == 1
    assert [math.exp(logprob), math.exp(learner_logprob(logits, 1, 0.5))] == pytest.approx([0.9, 0.9])


def test_the_ratio_is_one_under_top_k():
    logits = torch.tensor([0.5, 0.3, 0.2]).log()
    for token, logprob in draw_many(logits, [0.1, 0.9], top_k=2):
        assert math.exp(learner_logprob(logits, token, 1.0) - logprob) == pytest.approx(1)


def test_a_token_of_no_probability_is_never_drawn():
    logits = torch.tensor([-math.inf, 0, 0, -math.inf])
    assert [token for token, _ in draw_many(logits, [0, 1 - 2**-53])] == [1, 2]
