"""The wire between a run and its learners. tests/scale runs it over real ranks."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from skyrl_train.config import AlgorithmConfig
from skyrl_train.learners.base import Example, ForwardOutput, Objective
from skyrl_train.learners.dealer import Dealer
from skyrl_train.learners.remote import share_files, wire
from skyrl_train.learners.remote.client import RemoteLearner
from skyrl_train.models.cost import Cost
from skyrl_train.packing import TokenSequence

paths = st.lists(st.integers(0, 200_000), min_size=1, max_size=6).map(
    lambda ids: TokenSequence(ids, [*range(1, len(ids))])
)


@given(st.lists(st.tuples(st.lists(paths, max_size=3), st.booleans()), max_size=4))
def test_examples_arrive_as_they_were(drawn):
    sent = []
    for own, has_reference in drawn:
        values = torch.randn(sum(len(path.targets) for path in own))
        sent.append(Example(own, values, values * torch.nan, ref_logprobs=-values if has_reference else None))
    arrived = wire.unpack_examples(wire.decode(wire.encode({}, wire.pack_examples(sent))).tensors)
    assert [each.paths for each in arrived] == [each.paths for each in sent]
    for one, other in zip(arrived, sent, strict=True):
        columns = ([getattr(each, field.name) for field in dataclasses.fields(each)[1:]] for each in (one, other))
        torch.testing.assert_close(*columns, rtol=0, atol=0, equal_nan=True)


def test_a_pass_and_an_objective_arrive_as_they_were():
    totals, scores = wire.decode(wire.encode(*wire.pack_pass(ForwardOutput([None, torch.ones(2)], 3, 2**70, None))))
    found = wire.unpack_pass(totals, [scores])
    assert (found.scores[0], found.scores[1].tolist(), found.flops, found.entropy) == (None, [1, 1], 2**70, None)
    algorithm = AlgorithmConfig(eps_clip_high=0.3, params={"mine": [1]}, max_seq_len=7)
    objective = Objective("regular", "token_mean", algorithm, 0.7, kl_coef=0.1)
    assert wire.OBJECTIVE.validate_python(wire.OBJECTIVE.dump_python(objective, mode="json")) == objective


@pytest.mark.parametrize("replicas", [1, 8, 64])
def test_each_replica_reads_only_its_share_and_the_bytes_do_not_grow_with_their_number(tmp_path, replicas):
    examples = [
        Example(
            [TokenSequence([at // 4] * 100 + [at] * 900, range(100, 1000))],
            torch.ones(()).expand(900),
            torch.full((900,), -at / 1),
        )
        for at in range(256)
    ]
    sizes = []

    def call(method, role, handout, objective):
        """As ranks whose scores are the sampler's logprobs."""
        sizes.extend(np.diff(handout["offsets"]))
        for replica in range(replicas):
            share = share_files.read_share(handout, replica)
            assert len(share) == 256 / replicas and share.weights.tolist() == pytest.approx(
                [1 / (256 * 900)] * len(share)
            )
            totals, scores = wire.pack_pass(ForwardOutput([each.sampler_logprobs for each in share], 1, 1))
            share_files.write_scores(handout, replica, scores)
        return wire.Message({"answer": totals, "updates": 0}, {})

    learner = RemoteLearner(
        SimpleNamespace(call=call), "policy", Dealer(replicas, lambda _: 4000, Cost(1, 1)), tmp_path
    )
    result = learner.forward_backward(examples, Objective("regular", "token_mean", AlgorithmConfig()))
    torch.testing.assert_close(result.scores, [each.sampler_logprobs for each in examples])
    assert len(sizes) == replicas and max(sizes) < 4096 + 1.05 * 256 * (4 * 1000 + 4 * 900) / replicas
    assert not any(tmp_path.glob("*/*"))


@pytest.mark.parametrize("body", [b"", b"\x80\x04junk", wire.encode({})[:-1]])
def test_other_bytes_are_refused(body):
    with pytest.raises(ValueError, match="not a learner's message"):
        wire.decode(body)
