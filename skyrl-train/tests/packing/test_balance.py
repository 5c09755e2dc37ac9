import itertools

import numpy as np
import torch
import trees
from hypothesis import given
from hypothesis import strategies as st

from skyrl_train.learners.base import Example, ForwardOutput
from skyrl_train.learners.dealer import Dealer
from skyrl_train.models.cost import Cost
from skyrl_train.packing import TokenSequence, pack

BY_NODES, BY_PREDICTIONS = Cost(1, 0), Cost(0, 1)


def balance(paths, budget, replicas, cost, each=1):
    """Each replica's trees, for examples of so many sequences `each`. A target's score is its number."""
    numbers, shares = torch.arange(sum(len(path.targets) for path in paths)).float(), []
    episodes = [*itertools.batched(paths, each)]
    parts = numbers.split([sum(len(path.targets) for path in own) for own in episodes])

    def run(dealt):
        for share in dealt:
            examples = iter(share)
            batches = [[*itertools.islice(examples, count)] for count in share.micro_batches or [len(share)]]
            shares.append([tree for own in batches for tree in pack([p for e in own for p in e.paths], budget)])
        return ForwardOutput([example.advantages for share in dealt for example in share], 0, 0)

    scores = Dealer(replicas, lambda longest: budget, cost).forward([*map(Example, episodes, parts)], run).scores
    torch.testing.assert_close(scores, [*parts])
    return shares


def groups(lengths, prompt=100):
    return [
        TokenSequence([1000 + at] * prompt + [reply] * length, range(prompt, prompt + length))
        for at, replies in enumerate(lengths)
        for reply, length in enumerate(replies)
    ]


@given(paths=trees.paths(), budget=st.integers(1, 40), replicas=st.integers(1, 5), each=st.integers(1, 3))
def test_each_target_goes_to_one_replica_and_its_score_comes_back(paths, budget, replicas, each):
    shares = balance(paths, budget, replicas, BY_NODES, each)
    dealt = [tree for share in shares for tree in share]
    assert len(shares) == replicas
    assert sum(len(tree.edge_targets) for tree in dealt) == sum(len(path.targets) for path in paths)
    assert sum(tree.uses.sum() for tree in dealt) == sum(path.targets[-1] for path in paths)
    assert max(map(len, dealt)) <= max(budget, *(len(path.ids) for path in paths))


def test_the_branches_of_one_long_episode_go_to_several_replicas():
    assert [*map(len, balance(groups([[50]] * 4), 150, 4, BY_NODES, each=4))] == [1] * 4


def test_a_batch_that_fits_one_tree_is_still_divided_and_its_groups_stay_whole():
    shares = balance(groups([[11] * 4] * 4), 10_000, 2, BY_NODES)
    assert [[len(tree) for tree in share] for share in shares] == [[280], [280]]


def test_uneven_groups_come_out_even():
    lengths = np.random.default_rng(0).lognormal(5, 0.8, (64, 8)).astype(int) + 1
    shares = balance(groups(lengths), 8192, 8, BY_NODES)
    duration = sum(max(map(len, round_)) for round_ in itertools.zip_longest(*shares, fillvalue=()))
    assert duration < 1.2 * (64 * 100 + (lengths - 1).sum()) / 8


def test_it_is_cost_that_is_balanced():
    paths = [TokenSequence([at] * 101, range(101 - targets, 101)) for at, targets in enumerate([100, 1, 90, 10])]
    shares = balance(paths, 100, 2, BY_PREDICTIONS)
    assert [[tree.predictions for tree in share] for share in shares] == [[100, 1], [90, 10]]
