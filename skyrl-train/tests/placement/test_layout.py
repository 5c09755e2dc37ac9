import pytest

from skyrl_train import load_config
from skyrl_train.error import ConfigError
from skyrl_train.placement.layout import ClusterLayout, Node, Slot


def layout(placement, generator="", *more, roles=("policy", "ref")):
    config = load_config([f"trainer.placement={{{placement}}}", f"generator={{{generator}}}", *more])
    return ClusterLayout(config, roles, samples=True)


def test_engines_that_are_as_many_as_the_ranks_share_their_devices():
    engines = "backend: vllm, num_inference_engines: 4, inference_engine_tensor_parallel_size: 2"
    found = layout("policy_num_gpus_per_node: 4, policy_num_nodes: 2", engines)
    assert found.colocated and found.resources(gpus=True) == [{"CPU": 4, "GPU": 4}] * 2
    assert found.engines == [Slot(node, range(first, first + 2)) for node in (0, 1) for first in (0, 2)]
    assert [(group.roles, group.ranks) for group in found.groups] == [(("policy", "ref"), 8)]


def test_apart_each_has_its_own():
    placement = "policy_num_gpus_per_node: 2, ref_num_gpus_per_node: 1, num_env_workers: 1, cpus_per_worker: 3"
    found = layout(placement, "num_inference_engines: 2", "trainer.max_staleness=1")
    assert not found.colocated and [group.roles for group in found.groups] == [("policy",), ("ref",)]
    assert found.resources(gpus=True) == [{"CPU": 6, "GPU": 2}, *[{"CPU": 3, "GPU": 1}] * 3, {"CPU": 3}]
    assert found.resources(gpus=False) == [{"CPU": 6}, *[{"CPU": 3}] * 4]
    assert [slot.bundle for slot in found.engines] == [2, 3] and found.env_workers == [4]


def test_remote_engines_and_an_unused_critic_take_nothing():
    found = layout("policy_num_gpus_per_node: 1, critic_num_gpus_per_node: 4", "remote_inference_engine_urls: [a:1]")
    assert found.resources(gpus=True) == [{"CPU": 1, "GPU": 1}] and not found.colocated


@pytest.mark.parametrize(
    "placement, generator, more, cause",
    [
        ("", "num_inference_engines: 5", [], "take 5 devices, and the policy has 4"),
        ("", "inference_engine_tensor_parallel_size: 3", [], "do not fill a node of 4"),
        ("", "", ["trainer.max_staleness=1"], "max_staleness"),
        ("ref_num_gpus_per_node: 2", "", [], "must equal the policy's"),
    ],
)
def test_colocation_that_cannot_hold_is_refused(placement, generator, more, cause):
    with pytest.raises(ConfigError, match=cause):
        layout(f"policy_num_gpus_per_node: 4, colocate_all: true, {placement}", generator, *more)


def test_what_does_not_fit_is_told_as_needed_against_available():
    found = layout("policy_num_gpus_per_node: 2")
    with pytest.raises(ConfigError, match="needs 3 CPUs .* the cluster has 2 CPUs"):
        found.check_fits([Node(2, 0)], gpus=False)
    with pytest.raises(ConfigError, match="needs 3 GPUs and 3 CPUs .* the cluster has 8 CPUs"):
        found.check_fits([Node(8, 0)], gpus=True)
    with pytest.raises(ConfigError, match="2 GPUs and 2 CPUs on one node .* room for 0"):
        found.check_fits([Node(8, 1)] * 4, gpus=True)
    found.check_fits([Node(2, 2), Node(1, 1)], gpus=True)
