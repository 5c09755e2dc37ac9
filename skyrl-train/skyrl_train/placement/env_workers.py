"""Spreads episodes over Ray actors.

An actor plays episodes as a run on one machine does, and guards itself against the environments in the same way: with
skyrl-gym's worker processes, on its own node.
"""

import asyncio
import atexit
import collections
import contextlib
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, cast

import ray
from ray import cloudpickle
from ray.exceptions import RayError, RayTaskError

from skyrl_gym import registry
from skyrl_gym.envs import load_module
from skyrl_gym.isolation import Workers
from skyrl_gym.rollout import Sample, SamplingParams, Trajectory, Turn
from skyrl_train.config import SkyRLConfig
from skyrl_train.error import Error, TrainingError
from skyrl_train.generators.base import GeneratorInput, GeneratorInterface
from skyrl_train.inference_engines.remote.router import Router
from skyrl_train.placement.ray_launcher import RayLauncher
from skyrl_train.placement.user_code import UserCode
from skyrl_train.sequences import Code, Packed

type BuildGenerator = Callable[[SkyRLConfig], tuple[GeneratorInterface, RouterClient]]

RETRIES = 2  # of the episodes of a worker that died


class RouterClient:
    """An environment worker's sampler.

    It uses the engines that the run's own router names, since only that knows which have the newest weights.
    """

    def __init__(self, connect: Callable[[Sequence[str]], Router], end_ids: Sequence[int]) -> None:
        self._connect, self.end_ids = connect, tuple(end_ids)
        self._router, self._given, self._version = connect([]), list[str](), 0
        self._counted = 0  # of the router's computed tokens

    def follow(self, urls: list[str], version: int) -> None:
        """Takes on the engines and the version that the run's router has.

        An engine that this worker alone has lost is tried again at the next version.
        """
        if urls != self._given or version > self._version and self._router.urls != urls:
            self._counted -= self._router.computed_tokens
            self._router, self._given = self._connect(urls), urls
            self._router.published(self._version)
        if version > self._version:
            self._router.published(version)
            self._version = version

    async def sample(self, prompt_ids: Sequence[int], params: SamplingParams) -> Sample:
        return await self._router.sample(prompt_ids, params)

    async def sample_in_parts(
        self, prompt_ids: Sequence[int], params: SamplingParams, on_part: Callable[[Sample], None]
    ) -> Sample:
        return await self._router.sample_in_parts(prompt_ids, params, on_part)

    def take_computed(self) -> int:
        before, self._counted = self._counted, self._router.computed_tokens
        return self._counted - before


class _Worker:
    def __init__(
        self, code: UserCode, config: SkyRLConfig, specs: dict[str, bytes], make: bytes, processes: int
    ) -> None:
        """Installs the user's code, and builds the generator.

        The pickles are opened only once the code that they name is here.
        """
        self._code = code.install()
        if self._code.root:
            atexit.register(shutil.rmtree, self._code.root, ignore_errors=True)
        sys.path[:0] = self._code.search_path
        plugins = [self._code.locate(plugin) for plugin in config.trainer.plugins]
        for plugin in plugins:
            load_module(plugin)
        memory_gb = config.generator.env_memory_gb
        self._workers = Workers(processes, memory_gb=memory_gb, imports=plugins) if processes else None
        for name in specs.keys() - registry.keys():
            registry[name] = spec = self._code.unpickle(specs[name])
            if isinstance(spec.entry_point, str):
                registry[name] = replace(spec, entry_point=self._code.locate(spec.entry_point))
        own = config.generator.generator_class
        generator = config.generator.model_copy(update={"generator_class": own and self._code.locate(own)})
        self._generator, self._sampler = self._code.unpickle(make)(config.model_copy(update={"generator": generator}))

    async def generate(self, urls: list[str], version: int, batch: GeneratorInput) -> tuple[Any, int]:
        """Runs a batch. It also returns the tokens that the engines have computed for it since the last answer."""
        self._sampler.follow(urls, version)
        names = [self._code.locate(name) for name in batch["env_classes"]]
        with self._workers.in_use() if self._workers else contextlib.nullcontext():
            output = await self._generator.generate({**batch, "env_classes": names})
        if batch["batch_metadata"].training_phase == "train" and isinstance(output, Sequence):
            output = [packed(each) if isinstance(each, Trajectory) else each for each in output]
        return output, self._sampler.take_computed()


def packed(trajectory: Trajectory) -> Trajectory:
    """The trajectory with its tokens in arrays, so that the loop's process makes no Python object for each."""

    def turn_of(turn: Turn) -> Turn:
        columns: dict[str, Code] = {"ids": "i", "logprobs": "f", "versions": "i"}
        reply = replace(turn.reply, **{name: Packed.of([getattr(turn.reply, name)], columns[name]) for name in columns})
        return replace(turn, context=replace(turn.context, new_ids=Packed.of([turn.context.new_ids], "i")), reply=reply)

    return replace(trajectory, turns=[*map(turn_of, trajectory.turns)])


class EnvWorkers(GeneratorInterface):
    """A generator that spreads episodes over Ray actors.

    Each group goes whole to the worker with the fewest episodes.
    """

    def __init__(
        self,
        launcher: RayLauncher,
        bundles: Sequence[int],
        config: SkyRLConfig,
        make: BuildGenerator,
        router: Router,
        processes: int,
    ) -> None:
        self._router, self._load = router, [0] * len(bundles)
        options = {"max_restarts": -1, "max_task_retries": RETRIES, "max_concurrency": 2**16}
        arguments = launcher.code, config, _portable_specs(), cloudpickle.dumps(make), processes
        self._workers = [launcher.actor(_Worker, bundle, *arguments, **options) for bundle in bundles]
        launcher.wait([worker.__ray_ready__.remote() for worker in self._workers])

    async def generate(self, input_batch: GeneratorInput) -> Any:
        groups, shares = collections.defaultdict(list), collections.defaultdict[int, list[int]](list)
        for episode, name in enumerate(input_batch["trajectory_ids"]):
            groups[name.instance_id].append(episode)
        for episodes in groups.values():
            worker = min(range(len(self._load)), key=lambda each: self._load[each] + len(shares.get(each, ())))
            shares[worker] += episodes
        playing = [self._start(worker, episodes, input_batch) for worker, episodes in shares.items()]
        try:
            outputs = await asyncio.gather(*playing)
        finally:
            for each in playing:
                each.cancel()
        return _merged(outputs, [episode for episodes in shares.values() for episode in episodes])

    def _start(self, worker: int, episodes: list[int], batch: GeneratorInput) -> asyncio.Task[Any]:
        def finished(task: object) -> None:
            self._load[worker] -= len(episodes)

        self._load[worker] += len(episodes)
        part = {name: [each[at] for at in episodes] if isinstance(each, list) else each for name, each in batch.items()}
        task = asyncio.create_task(self._play(worker, cast(GeneratorInput, part)))
        task.add_done_callback(finished)
        return task

    async def _play(self, worker: int, batch: GeneratorInput) -> Any:
        result = self._workers[worker].generate.remote(self._router.urls, self._router.version, batch)
        try:
            output, computed = await result
        except asyncio.CancelledError:
            ray.cancel(result)
            raise
        except RayTaskError as error:
            raise error.cause if isinstance(error.cause, Error) else error from None
        except RayError as error:
            raise TrainingError(f"environment worker {worker} died {RETRIES + 1} times in a row: {error}") from error
        self._router.computed_elsewhere += computed
        return output


def _portable_specs() -> dict[str, bytes]:
    """Pickles the registered environments for the workers.

    One that cannot be pickled may still be built in, or come from a plug-in. If not, its episodes say so.
    """
    specs = {}
    for name, spec in registry.items():
        with contextlib.suppress(Exception):
            specs[name] = cloudpickle.dumps(spec)
    return specs


def _merged(outputs: Sequence[Any], order: list[int]) -> Any:
    """The workers' outputs as one, whether they are trajectories or flat."""

    def in_order(parts: Sequence[Any]) -> list[Any]:
        items = [item for part in parts for item in part]
        if len(items) != len(order):
            raise TrainingError(f"the generator gave {len(items)} episodes for {len(order)} prompts")
        return [items[at] for at in sorted(range(len(order)), key=order.__getitem__)]

    if not isinstance(outputs[0], Mapping):
        return in_order(outputs)
    columns = [name for name, value in outputs[0].items() if isinstance(value, list)]
    merged: dict[str, Any] = {name: in_order([output[name] for output in outputs]) for name in columns}
    metrics = collections.defaultdict[str, list[float]](list)
    for output in outputs:
        for name, value in (output.get("rollout_metrics") or {}).items():
            metrics[name] += [value] if isinstance(value, int | float) else []
    return merged | {"rollout_metrics": {name: fmean(values) for name, values in metrics.items() if values}}
