import numpy as np
import trees
from hypothesis import given
from hypothesis import strategies as st

from skyrl_train.packing import FILLER, TokenSequence, balance


def groups(lengths, prompt=100):
    return [
        TokenSequence([1000 + at] * prompt + [reply] * length, range(prompt, prompt + length))
        for at, replies in enumerate(lengths)
        for reply, length in enumerate(replies)
    ]


@given(paths=trees.paths(), budget=st.integers(1, 40), replicas=st.integers(1, 5))
def test_replicas_get_as_many_trees_and_each_target_once(paths, budget, replicas):
    shares = balance(paths, budget, replicas, len)
    assert len(shares) == replicas and len({len(share) for share in shares}) == 1
    dealt = [tree for share in shares for tree in share]
    assert sorted(np.concatenate([tree.edge_targets for tree in dealt])) == [*range(sum(len(p.targets) for p in paths))]
    assert sum(tree.uses.sum() for tree in dealt) == sum(path.targets[-1] for path in paths)
    assert max(map(len, dealt)) <= max(budget, *(len(path.ids) for path in paths))
    assert sum(tree is FILLER for tree in dealt) < replicas


def test_a_batch_that_fits_one_tree_is_still_divided_and_its_groups_stay_whole():
    shares = balance(groups([[11] * 4] * 4), 10_000, 2, len)
    assert [[len(tree) for tree in share] for share in shares] == [[280], [280]]


def test_uneven_groups_come_out_even():
    lengths = np.random.default_rng(0).lognormal(5, 0.8, (64, 8)).astype(int) + 1
    shares = balance(groups(lengths), 8192, 8, len)
    duration = sum(max(map(len, round_)) for round_ in zip(*shares, strict=True))
    assert duration < 1.2 * (64 * 100 + (lengths - 1).sum()) / 8


def test_it_is_cost_that_is_balanced():
    paths = [TokenSequence([at] * 101, range(101 - targets, 101)) for at, targets in enumerate([100, 1, 90, 10])]
    shares = balance(paths, 100, 2, lambda tree: tree.predictions)
    assert [[tree.predictions for tree in share] for share in shares] == [[100, 1], [90, 10]]
