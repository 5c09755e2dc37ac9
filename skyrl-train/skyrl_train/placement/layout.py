"""What a run asks of a cluster, and whether the cluster has it."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from skyrl_train.config import SkyRLConfig
from skyrl_train.config.placement import Role, kind_of
from skyrl_train.error import ConfigError


@dataclass(frozen=True)
class Bundle:
    """Resources on one node. A device is a GPU, or on a cluster without any, just a place for a process."""

    name: str
    workers: int
    devices: int


@dataclass(frozen=True)
class RankGroup:
    roles: tuple[Role, ...]
    bundles: range
    per_bundle: int

    @property
    def ranks(self) -> int:
        return len(self.bundles) * self.per_bundle


@dataclass(frozen=True)
class Slot:
    bundle: int
    devices: range  # among the bundle's


@dataclass(frozen=True)
class Node:
    cpus: float
    gpus: float


class ClusterLayout:
    def __init__(self, config: SkyRLConfig, roles: Sequence[Role], *, samples: bool) -> None:
        self._placement, generator = config.trainer.placement, config.generator
        self.bundles: list[Bundle] = []
        own = [role for role in roles if role != "policy" and self._has_own_ranks(role)]
        self.groups = [self._group([role for role in roles if role not in own])]
        self.groups += [self._group([*same]) for _, same in itertools.groupby(own, kind_of)]

        engines = generator.num_inference_engines if samples and not generator.remote_inference_engine_urls else 0
        size = generator.inference_engine_tensor_parallel_size
        self.colocated = bool(engines) and self._colocates(engines, size, config.trainer.max_staleness)
        self.engines = [self._engine(index, size) for index in range(engines)]
        workers = self._placement.num_env_workers if samples else 0
        self.env_workers = [self._add(f"environment worker {index}", 1, 0) for index in range(workers)]

    def resources(self, *, gpus: bool) -> list[dict[str, float]]:
        cpus = self._placement.cpus_per_worker
        return [
            {"CPU": bundle.workers * cpus, **({"GPU": bundle.devices} if gpus and bundle.devices else {})}
            for bundle in self.bundles
        ]

    def describe(self, *, gpus: bool) -> str:
        asked = self.resources(gpus=gpus)
        return ", ".join(f"{bundle.name}: {_amount([each])}" for bundle, each in zip(self.bundles, asked, strict=True))

    def total(self, *, gpus: bool) -> str:
        return _amount(self.resources(gpus=gpus))

    def check_fits(self, nodes: Sequence[Node], *, gpus: bool) -> None:
        """Refuses a run that the cluster cannot hold, but only if no packing could place it."""
        asked, has = self.resources(gpus=gpus), [{"CPU": node.cpus, "GPU": node.gpus} for node in nodes]
        mend = "lower the numbers in trainer.placement, generator.num_inference_engines or placement.cpus_per_worker"
        if any(_total(asked, kind) > _total(has, kind) + 1e-6 for kind in ("CPU", "GPU")):
            raise ConfigError(
                f"the run needs {_amount(asked)} ({self.describe(gpus=gpus)}), and the cluster has "
                f"{_amount(has)}. Add nodes, or {mend}"
            )
        for bundle, each in zip(self.bundles, asked, strict=True):
            places = sum(min(int(node[kind] / each[kind] + 1e-6) for kind in each) for node in has)
            if places < asked.count(each):
                raise ConfigError(
                    f"the run needs {_amount([each])} on one node {asked.count(each)} times ({bundle.name}), and the "
                    f"cluster's nodes have room for {places}. Add nodes, or {mend}"
                )

    def _shape(self, role: Role) -> tuple[int, int]:
        kind = kind_of(role)
        return getattr(self._placement, f"{kind}_num_nodes"), getattr(self._placement, f"{kind}_num_gpus_per_node")

    def _has_own_ranks(self, role: Role) -> bool:
        if self._shape(role)[1] is None:
            return False
        if self._placement.colocate_all and self._shape(role) != self._shape("policy"):
            raise ConfigError(f"with trainer.placement.colocate_all, {role}_num_* must equal the policy's, or be unset")
        return not self._placement.colocate_all

    def _group(self, roles: Sequence[Role]) -> RankGroup:
        (nodes, ranks), first = self._shape(roles[0]), len(self.bundles)
        for node in range(nodes):
            self._add(f"{roles[0]} node {node}", ranks, ranks)
        return RankGroup(tuple(roles), range(first, first + nodes), ranks)

    def _colocates(self, engines: int, size: int, staleness: int) -> bool:
        policy, obstacle = self.groups[0], None
        if staleness:
            obstacle = "with trainer.max_staleness the engines sample while the learner works"
        elif engines * size > policy.ranks:
            obstacle = f"the engines take {engines * size} devices, and the policy has {policy.ranks}"
        elif policy.per_bundle % size:
            obstacle = f"engines of {size} devices do not fill a node of {policy.per_bundle}"
        if self._placement.colocate_all is None:
            return obstacle is None and engines * size == policy.ranks
        if self._placement.colocate_all and obstacle:
            raise ConfigError(f"trainer.placement.colocate_all cannot hold: {obstacle}")
        return self._placement.colocate_all

    def _engine(self, index: int, size: int) -> Slot:
        if not self.colocated:
            return Slot(self._add(f"engine {index}", 1, size), range(size))
        bundle, first = divmod(index * size, self.groups[0].per_bundle)
        return Slot(bundle, range(first, first + size))

    def _add(self, name: str, workers: int, devices: int) -> int:
        self.bundles.append(Bundle(name, workers, devices))
        return len(self.bundles) - 1


def _total(resources: Sequence[dict[str, float]], kind: str) -> float:
    return sum(each.get(kind, 0) for each in resources)


def _amount(resources: Sequence[dict[str, float]]) -> str:
    totals = {kind: _total(resources, kind) for kind in ("GPU", "CPU")}
    return " and ".join(f"{total:g} {kind}{'s' * (total != 1)}" for kind, total in totals.items() if total) or "nothing"
