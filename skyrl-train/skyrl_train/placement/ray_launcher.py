"""Reserving a run's bundles on Ray, and starting its programs on them."""

import contextlib
import logging
import os
import secrets
import shutil
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from skyrl_train.config.trainer import TrainerConfig
from skyrl_train.error import ConfigError, LearnerLost, TrainingError
from skyrl_train.placement.launcher import Child, Command, free_port
from skyrl_train.placement.layout import ClusterLayout, Node, RankGroup
from skyrl_train.placement.user_code import Installed, UserCode

logger = logging.getLogger(__name__)

RESERVE_SECONDS, WATCH_SECONDS, STOP_SECONDS = 20.0, 1.0, 20.0


class NodeActor:
    """Starts and watches the programs of one bundle, on its node.

    Ranks and engines are the same programs as without Ray, in child processes, which end with the actor.
    """

    def __init__(self, code: UserCode, logs: Path) -> None:
        self._host, self._logs, self._code = ray.util.get_node_ip_address(), logs, code.install()
        self._gpus = [str(gpu) for gpu in ray.get_gpu_ids()]
        self._children: list[Child] = []

    def describe(self) -> tuple[str, int, Installed]:
        """Its address, a free port there, and where the user's code is."""
        return self._host, free_port(self._host), self._code

    def gpu_bytes(self) -> int | str:
        """The memory of its first GPU, or why torch cannot use that."""
        from skyrl_train.models import hardware  # torch takes seconds to import, and a run on CPUs never asks

        return hardware.gpu_bytes() if hardware.can_use_gpu() else hardware.why_no_gpu() or "torch finds no GPU"

    def start(self, name: str, command: Command, devices: range, threads: int) -> str:
        environment = {
            "CUDA_VISIBLE_DEVICES": ",".join(self._gpus[devices.start : devices.stop]),
            "OMP_NUM_THREADS": str(threads),
            "PYTHONPATH": os.pathsep.join(filter(None, [*self._code.search_path, os.environ.get("PYTHONPATH")])),
        }
        self._children.append(Child(name, command, self._host, self._logs, environment))
        return self._children[-1].url

    def endings(self) -> dict[str, tuple[int, str]]:
        """The exit status and the account of each program that has ended, by name."""
        return {child.name: (child.status or 0, ended) for child in self._children if (ended := child.ended())}

    def stop(self) -> None:
        for child in self._children:
            child.interrupt()
        for child in self._children:
            child.stop()
        if self._code.root:
            shutil.rmtree(self._code.root, ignore_errors=True)


@dataclass(frozen=True)
class Started:
    url: str
    ended: Callable[[], str | None]


class RayLauncher:
    def __init__(self, config: TrainerConfig, layout: ClusterLayout, logs: Path, held: contextlib.ExitStack) -> None:
        """Reserves the run's bundles, and starts their node actors. `held` gives everything back."""
        self._placement, self._layout, self.code = config.placement, layout, UserCode.of_this_process()
        nodes = [Node(*(node["Resources"].get(k, 0) for k in ("CPU", "GPU"))) for node in ray.nodes() if node["Alive"]]
        self.gpus = config.device == "cuda" or config.device == "auto" and any(node.gpus for node in nodes)
        self.key, self.colocated = secrets.token_hex(32), layout.colocated
        layout.check_fits(nodes, gpus=self.gpus)
        self._resources = layout.resources(gpus=self.gpus)
        self._reserved = held.enter_context(self._reserve())
        self._logs = logs.absolute()
        self._start_node_actors()
        held.callback(self._stop)

    def restart(self) -> None:
        """Ends all that was started, and waits until every bundle has a node again.

        The reservation stays, and Ray moves the bundles of a lost node to any that has room or joins the cluster.
        """
        try:
            self._replace_actors()
        except LearnerLost:  # Ray takes seconds to find a node dead, and until then it places actors there
            self._replace_actors()

    def actor(self, kind: type, bundle: int, *arguments: Any, **options: Any) -> Any:
        asked, where = self._resources[bundle], PlacementGroupSchedulingStrategy(self._reserved, bundle)
        options |= {"num_cpus": asked["CPU"], "num_gpus": asked.get("GPU", 0), "scheduling_strategy": where}
        self._actors.append(ray.remote(kind).options(**options).remote(*arguments))
        return self._actors[-1]

    def gpu_bytes(self) -> int | None:
        """The memory of the smallest of the run's GPUs. It refuses one that torch cannot use."""
        if not self.gpus:
            return None
        answers = self.wait([node_actor.gpu_bytes.remote() for node_actor in self._node_actors.values()])
        for bundle, answer in zip(self._node_actors, answers, strict=True):
            if isinstance(answer, str):
                raise ConfigError(f"Ray gave {self._layout.bundles[bundle].name} a GPU, but on that node {answer}")
        return min(answers)

    def start_ranks(self, group: RankGroup, command: Callable[[Installed], Command]) -> Started:
        """Starts a group's ranks, with the variables that torchrun would set. The group has ended once any rank has."""
        places = self.wait([self._node_actors[bundle].describe.remote() for bundle in group.bundles])
        names, urls = [f"{group.roles[0]} rank {rank}" for rank in range(group.ranks)], []
        for rank, name in enumerate(names):
            node, local = divmod(rank, group.per_bundle)
            own = command(places[node][2])
            variables = {"MASTER_ADDR": places[0][0], "MASTER_PORT": places[0][1], "WORLD_SIZE": group.ranks}
            variables |= {"RANK": rank, "LOCAL_RANK": local, "LOCAL_WORLD_SIZE": group.per_bundle}
            own = replace(own, environment={**own.environment, **{k: str(v) for k, v in variables.items()}})
            urls.append(self._start(group.bundles[node], name, own, range(group.per_bundle)))
        return Started(urls[0], lambda: self._first_ending(names))

    def start_engine(self, index: int, command: Command) -> Started:
        slot, name = self._layout.engines[index], f"engine {index}"
        return Started(self._start(slot.bundle, name, command, slot.devices), lambda: self._first_ending([name]))

    def wait(self, results: list[Any]) -> list[Any]:
        try:
            return ray.get(results, timeout=self._placement.start_timeout)
        except GetTimeoutError:
            raise TrainingError("Ray's workers did not start within trainer.placement.start_timeout") from None
        except RayError as error:
            raise LearnerLost(f"a Ray worker could not start: {error}") from error

    @contextlib.contextmanager
    def _reserve(self) -> Iterator[Any]:
        reserved = ray.util.placement_group(self._resources, strategy="PACK")
        try:
            if not reserved.wait(RESERVE_SECONDS):
                free = ray.available_resources()
                raise ConfigError(
                    f"Ray finds no room for {self._layout.describe(gpus=self.gpus)}. The cluster has "
                    f"{free.get('GPU', 0):g} GPUs and {free.get('CPU', 0):g} CPUs free; `ray status` shows their use"
                )
            yield reserved
        finally:
            ray.util.remove_placement_group(reserved)  # which ends its actors

    def _replace_actors(self) -> None:
        self._stop()
        for actor in self._actors:
            ray.kill(actor)
        self._start_node_actors()
        ready = [node_actor.describe.remote() for node_actor in self._node_actors.values()]
        if waiting := ray.wait(ready, num_returns=len(ready), timeout=RESERVE_SECONDS)[1]:
            bundles = dict(zip(ready, self._node_actors, strict=True))
            names = (self._layout.bundles[bundles[each]].name for each in waiting)
            logger.warning("waiting for a node with room for %s", ", ".join(names))
        self.wait(ready)

    def _start_node_actors(self) -> None:
        self._actors: list[Any] = []
        self._node_actors = {
            bundle: self.actor(NodeActor, bundle, self.code, self._logs)
            for bundle in range(len(self._layout.bundles))
            if bundle not in self._layout.env_workers
        }
        self._names: dict[int, list[str]] = {bundle: [] for bundle in self._node_actors}
        self._endings: dict[str, tuple[int, str]] = {}  # in the order in which they were seen
        self._closing = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def _start(self, bundle: int, name: str, command: Command, devices: range) -> str:
        self._names[bundle].append(name)
        threads = max(1, int(self._placement.cpus_per_worker))
        return self.wait([self._node_actors[bundle].start.remote(name, command, devices, threads)])[0]

    def _first_ending(self, names: list[str]) -> str | None:
        """How the first of these programs ended.

        A rank that was killed is the cause of the others' exits, even if they were seen together.
        """
        endings = [ending for name, ending in list(self._endings.items()) if name in names]
        return min(endings, key=lambda ending: ending[0] >= 0)[1] if endings else None

    def _watch(self) -> None:
        asked: dict[int, Any] = {}
        while not self._closing.wait(WATCH_SECONDS):
            asked |= {
                bundle: each.endings.remote() for bundle, each in self._node_actors.items() if bundle not in asked
            }
            ready = ray.wait([*asked.values()], num_returns=len(asked), timeout=WATCH_SECONDS)[0]
            seen: dict[str, tuple[int, str]] = {}
            for bundle in [bundle for bundle, answer in asked.items() if answer in ready]:
                try:
                    seen |= ray.get(asked.pop(bundle))
                except RayError as error:
                    cause = "\n".join(str(error).splitlines()[:2])  # pages of statistics may follow
                    seen |= {
                        name: (-1, f"{name} was lost with its Ray worker: {cause}") for name in self._names[bundle]
                    }
            self._endings = {**self._endings, **seen, **self._endings}

    def _stop(self) -> None:
        self._closing.set()
        self._watcher.join(STOP_SECONDS)
        stopping = [node_actor.stop.remote() for node_actor in self._node_actors.values()]
        ray.wait(stopping, num_returns=len(stopping), timeout=STOP_SECONDS)
