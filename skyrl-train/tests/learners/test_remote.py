"""The wire between a run and its learners. tests/scale runs it over real ranks."""

import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from skyrl_train.config import AlgorithmConfig
from skyrl_train.learners.base import Example, ForwardOutput, Objective
from skyrl_train.learners.remote import wire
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
    found = wire.unpack_pass(
        *wire.decode(wire.encode(*wire.pack_pass(ForwardOutput([None, torch.ones(2)], 3, 2**70, None))))
    )
    assert (found.scores[0], found.scores[1].tolist(), found.flops, found.entropy) == (None, [1, 1], 2**70, None)
    algorithm = AlgorithmConfig(eps_clip_high=0.3, params={"mine": [1]}, max_seq_len=7)
    objective = Objective("regular", "token_mean", algorithm, 0.7, kl_coef=0.1)
    assert wire.OBJECTIVE.validate_python(wire.OBJECTIVE.dump_python(objective, mode="json")) == objective


@pytest.mark.parametrize("body", [b"", b"\x80\x04junk", wire.encode({})[:-1]])
def test_other_bytes_are_refused(body):
    with pytest.raises(ValueError, match="not a learner's message"):
        wire.decode(body)
