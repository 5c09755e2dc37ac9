"""Tries in minutes all that a long run depends on, on its real placement."""

import asyncio
import contextlib
import resource
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from skyrl_train import storage
from skyrl_train.cancellation import run_blocking
from skyrl_train.checkpoints.folders import folder_of, is_running
from skyrl_train.checkpoints.remote import RemoteCheckpoints
from skyrl_train.compute import compute
from skyrl_train.config import SkyRLConfig
from skyrl_train.config.schema import in_process
from skyrl_train.dataset.prompts import Prompts
from skyrl_train.error import ConfigError, Error, TrainingError
from skyrl_train.generators.base import BatchMetadata
from skyrl_train.inference_engines.remote.client import allow_many_connections
from skyrl_train.learners.base import Example, Objective
from skyrl_train.methods.examples import to_scored_episode
from skyrl_train.methods.logprob_check import LogprobGapCheck
from skyrl_train.packing import TokenSequence
from skyrl_train.rollout.groups import GroupSource, describe_failures
from skyrl_train.setup.context import Models, RunContext
from skyrl_train.setup.engines import engine_count
from skyrl_train.setup.memory import checkpoint_bytes, parameters
from skyrl_train.setup.plan import Plan, hosting_environments, plan_episodes
from skyrl_train.setup.run import Resources, check_run, settle_run, start_learners, start_sampling
from skyrl_train.setup.teachers import reach_teachers

SPARE_FILES = 256

# In order, each with what to do if it fails.
CHECKS = {
    "config": "Mend the setting that it names.",
    "disk space": "Free some space, lower trainer.max_ckpts_to_keep, or move trainer.output_dir.",
    "remote storage": "Check the bucket's name, and the store's credentials in the environment.",
    "open files": "Raise the limit with `ulimit -n` before the run, and before `ray start` on every node.",
    "placement": "`ray status` shows what the cluster has, and --dry-run what the run asks for.",
    "collectives": "On several nodes, check NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME; NCCL_DEBUG=INFO says more.",
    "engines": "Check the engine's own output above, and generator.gpu_memory_utilization.",
    "weight sync": "Try generator.weight_sync_backend=disk, which needs only a shared folder.",
    "rollout": "`skyrl-gym check` tries the environment alone.",
    "update": "If memory ran out, lower trainer.max_tokens_per_micro_batch or set trainer.gradient_checkpointing.",
    "sleep and wake": "Lower generator.gpu_memory_utilization, or set trainer.placement.colocate_all=false.",
    "logprob gap": "Check that generator.model_dtype is trainer.dtype, and that the engines serve this model.",
    "save": "Put trainer.output_dir on a disk that every node can write to.",
}

REPLY_TOKENS = 32
LEARNING_RATE = 1e-4  # enough for one step to move the logprobs, so that an engine with old weights stands out


class _Report:
    def __init__(self) -> None:
        self.failed: list[str] = []
        self._tried: list[str] = []

    @contextlib.contextmanager
    def check(self, name: str, *, needed: bool = True) -> Iterator[list[str]]:
        """Runs a block as one check, and prints how it went.

        The block adds what it found to the list. Nothing is tried after a `needed` check has failed.
        """
        started, found = time.monotonic(), list[str]()
        self._tried.append(name)
        try:
            yield found
        except Exception as error:
            cause = error if isinstance(error, Error) else f"{type(error).__name__}: {error}"
            print(f"FAILED  {name}: {cause}\n        {CHECKS[name]}", flush=True)
            self.failed.append(name)
            if needed:
                left = ", ".join(each for each in CHECKS if each not in self._tried)
                raise Error(self.verdict() + (f". Not tried: {left}" if left else "")) from error
        else:
            print(f"ok      {name}: {'; '.join(found)} ({time.monotonic() - started:.0f} s)", flush=True)

    def verdict(self) -> str:
        return f"preflight failed: {', '.join(self.failed)}"


def run_preflight(config: SkyRLConfig) -> None:
    """Runs the preflight checks and prints their results.

    It works in a folder of its own beside the run's, and removes that.
    """
    report = _Report()
    with report.check("config") as found:
        if config.trainer.strategy == "tinker":
            raise ConfigError("a Tinker server has no placement to try; run with trainer.max_training_steps=1")
        plan = plan_episodes("rl", config, shares_state=False)
        (models, layout), run = check_run(plan), folder_of(config, "rl").absolute()
        if is_running(run):
            raise ConfigError(f"a run is going on in {run}, and preflight would take its devices or its servers")
        found.append(f"{len(plan.training)} rows to train on")
    with report.check("disk space", needed=False) as found:
        found.append(_disk_space(config, models, run))
    with report.check("remote storage", needed=False) as found:
        if (url := config.trainer.remote_ckpt_path) is not None:
            RemoteCheckpoints(url).check_writable()
        found.append("none is set" if url is None else "it can be written to")
    with report.check("open files", needed=False) as found:
        found.append(_open_files(config))
    with hosting_environments(plan), contextlib.ExitStack() as held:
        with report.check("placement") as found:
            near = next(folder for folder in (run, *run.parents) if folder.is_dir())
            folder = Path(held.enter_context(tempfile.TemporaryDirectory(prefix=".preflight-", dir=near)))
            context, resources = settle_run(plan, models, layout, folder, held)
            preflight = Preflight(plan, context, resources, folder, held)
            found.append("without Ray" if layout is None else layout.describe(gpus=context.device.type == "cuda"))
        run_blocking(_run_stages(preflight, folder, report), takes_calls=plan.takes_calls)
    if report.failed:
        raise Error(report.verdict())
    print("preflight passed")


async def _run_stages(preflight: "Preflight", folder: Path, report: _Report) -> None:
    stages = {
        "collectives": preflight.start_learners,
        "engines": preflight.start_engines,
        "weight sync": preflight.publish,
        "rollout": preflight.roll_out,
        "update": preflight.update,
        "sleep and wake": preflight.wake,
        "logprob gap": preflight.compare,
        "save": lambda: preflight.save(folder),
    }
    for name, stage in stages.items():
        with report.check(name, needed=name not in ("logprob gap", "save")) as found:
            found.append(await stage())


def _disk_space(config: SkyRLConfig, models: Models, run: Path) -> str:
    """Checks that the disk has room for the checkpoints and the export.

    A new checkpoint is whole before an old one goes.
    """
    trainer, size = config.trainer, checkpoint_bytes(config, models)
    kept = trainer.max_ckpts_to_keep + 1 if trainer.max_ckpts_to_keep > 0 else 2
    kept -= min(kept - 1, len([*run.glob("checkpoints/global_step_*")]))
    needed, free = kept * size + 4 * parameters(models["policy"], trainer.policy.model.lora)[0], storage.free_bytes(run)
    found = f"{kept} checkpoints and the export take {needed / 1e9:.3g} GB, and {free / 1e9:.3g} GB are free"
    if free < needed:
        raise Error(found)
    return found


def _open_files(config: SkyRLConfig) -> str:
    """Checks the limit on open files.

    Each episode in flight may hold a connection to an engine, and one of its environment's.
    """
    trainer, generator = config.trainer, config.generator
    episodes = trainer.train_batch_size * generator.n_samples_per_prompt * (trainer.max_staleness + 1)
    if config.data.val_data:
        episodes = max(episodes, trainer.eval_batch_size * generator.eval_n_samples_per_prompt)
    needed, limit = 2 * episodes + SPARE_FILES, resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    limit = limit if in_process(config) else allow_many_connections()  # as the run will
    found = f"{episodes} episodes at once may need {needed}, and the limit is {limit}"
    if limit != resource.RLIM_INFINITY and limit < needed:
        raise Error(found)
    return found


class Preflight:
    """The stages that use the model. Each returns what it found."""

    def __init__(
        self, plan: Plan[Prompts], context: RunContext, resources: Resources, folder: Path, held: contextlib.ExitStack
    ) -> None:
        self._plan, self._context, self._config = plan, context, plan.config
        self._temperature, self._version = self._config.generator.sampling_params.temperature, 0
        self._wait_for_learners = start_learners(context, resources, folder, held)
        self._wait_for_sampling = start_sampling(plan, context, resources, folder, held)

    async def start_learners(self) -> str:
        self._learners = await compute(self._wait_for_learners)
        self._learner, names = self._learners.by_role["policy"], {"ref": "reference"}
        models = {f"the {names.get(role, role)}": model for role, model in self._learners.by_role.items()}
        served = await compute(reach_teachers, self._context)
        models |= {f"the {role} at its URL": teacher for role, teacher in served.items()}
        for model in models.values():
            await compute(model.forward, [Example([TokenSequence([0, 1, 2], [1, 2])], torch.zeros(2))], 1.0)
        return f"{', '.join(models)} loaded, and ran a pass on all ranks"

    async def start_engines(self) -> str:
        generator = self._config.generator
        started = await asyncio.to_thread(self._wait_for_sampling, self._learner)
        self._engine, self._sync = started.engine, started.weight_sync
        sampling = generator.sampling_params
        short = sampling.model_copy(update={"max_generate_length": min(sampling.max_generate_length, REPLY_TOKENS)})
        self._source = GroupSource(
            started.generator,
            self._context.chat,
            self._plan.training,
            short,
            2,
            generator.batch_timeout,
            rewards=self._plan.rewards(self._plan.training),
        )
        return f"{engine_count(generator)} {generator.backend}"

    async def publish(self) -> str:
        size = (await self._sync.publish(self._version)).get("sync/bytes")
        return "within this process" if size is None else f"{size / 1e6:.3g} MB"

    async def roll_out(self) -> str:
        """Samples a group on one row for each engine, as the router sends a whole group to one."""
        rows = range(min(engine_count(self._config.generator), len(self._plan.training)))
        groups = (await self._source.roll_out(rows, self._version, BatchMetadata(1, "train")))[0]
        if failures := describe_failures(groups):
            raise TrainingError(failures)
        trajectories = [trajectory for group in groups for trajectory in group.scored]
        self._examples = [to_scored_episode(trajectory, self._config).example for trajectory in trajectories]
        return f"{len(trajectories)} episodes, with rewards such as {groups[0].rewards}"

    async def update(self) -> str:
        """Takes one optimizer step. It imitates the episodes, since their advantages may well be zero."""
        await self._engine.sleep()
        examples = [replace(example, advantages=torch.ones(len(example))) for example in self._examples]
        objective = Objective("cross_entropy", "token_mean", self._config.trainer.algorithm, self._temperature)
        await compute(self._learner.forward_backward, examples, objective)
        norm = await compute(self._learner.optim_step, LEARNING_RATE)
        if norm is None or not 0 < norm < torch.inf:
            raise TrainingError(f"the gradient's norm is {norm}")
        self._moved = (await self._logprobs() - self._sampled()).abs().mean().item()
        return f"gradient norm {norm:.3g}; peak memory {self._learners.peak_memory_gb():.3g} GB"

    async def wake(self) -> str:
        self._version += 1
        await self.publish()
        await self.roll_out()
        return "the engines sample again, with the new weights"

    async def compare(self) -> str:
        if (sampled := self._sampled()).isnan().any():
            return "not known, since the generator gives no rollout_logprobs"
        context = self._context
        alarm = LogprobGapCheck(self._config.trainer.logprob_gap, float32=context.exact, fp8=context.samples_in_fp8)
        gap = alarm.check([sampled], [await self._logprobs()])["policy/logprob_gap"]
        found = f"{gap:.2g}, where the update moved the logprobs by {self._moved:.2g}"
        if self._context.exact and gap > max(self._moved / 4, 1e-4):
            raise TrainingError(f"{found}: the engines seem to have the old weights")
        return found

    async def save(self, folder: Path) -> str:
        with storage.write_folder(folder / "checkpoint") as partial:
            await compute(self._learner.save, partial / "policy")
        await compute(self._learner.load, folder / "checkpoint" / "policy")
        return f"{sum(path.stat().st_size for path in (folder / 'checkpoint').rglob('*')) / 1e9:.3g} GB, read back"

    def _sampled(self) -> Tensor:
        return torch.cat([each.sampler_logprobs for each in self._examples if each.sampler_logprobs is not None])

    async def _logprobs(self) -> Tensor:
        found = await compute(self._learner.forward, self._examples, self._temperature)
        return torch.cat([part for part in found.scores if part is not None])
