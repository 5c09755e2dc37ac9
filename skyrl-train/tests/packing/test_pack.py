import pytest
import trees
from hypothesis import given, settings
from hypothesis import strategies as st

from skyrl_train.packing import TokenSequence, pack


def context_of(tree, node):
    """The ids that a node attends to, by the runs alone."""
    return [int(tree.ids[seen]) for start, stop, end in tree.runs for seen in range(start, stop) if seen <= node < end]


@settings(max_examples=300)
@given(trees.paths(), st.integers(1, 40))
def test_every_target_follows_its_own_context_exactly_once(paths, budget):
    wanted = [(path.ids[:target], path.ids[target]) for path in paths for target in path.targets]
    found = []
    for tree in pack(paths, budget):
        assert len(tree) <= budget or len(tree.runs) == 1
        for node, label, target in zip(tree.edge_nodes, tree.edge_labels, tree.edge_targets, strict=True):
            assert tree.positions[node] == len(context_of(tree, node)) - 1
            found.append((target, (context_of(tree, node), label)))
    assert sorted(found) == list(enumerate(wanted))


@given(trees.paths())
def test_within_the_budget_each_distinct_prefix_is_one_node(paths):
    prefixes = {tuple(path.ids[:length]) for path in paths for length in range(1, path.targets[-1] + 1)}
    assert [len(tree) for tree in pack(paths, 1000)] == [len(prefixes)]


def test_a_split_repeats_only_the_stem():
    group = [TokenSequence([1] * 10 + [reply] * 6, range(10, 16)) for reply in range(2, 6)]
    assert [len(tree) for tree in pack(group, 20)] == [20, 20]


@pytest.mark.parametrize("targets", [[0], [3], [2, 1], [1, 1]])
def test_targets_that_nothing_predicts_are_refused(targets):
    with pytest.raises(ValueError, match="rising positions"):
        list(pack([TokenSequence([1, 2, 3], targets)], 10))
