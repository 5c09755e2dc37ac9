"""`preflight`: a small rehearsal of a run, on its real placement."""

import contextlib
import resource
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from skyrl_train import storage
from skyrl_train.assembly.checks import check_against_model
from skyrl_train.assembly.parts import Parts
from skyrl_train.assembly.placed_parts import PlacedParts
from skyrl_train.assembly.plan import plan_episodes
from skyrl_train.assembly.sizes import checkpoint_bytes, parameters
from skyrl_train.blocking import run_blocking
from skyrl_train.checkpoints.folders import folder_of, is_running
from skyrl_train.checkpoints.remote import RemoteCheckpoints
from skyrl_train.config import SkyRLConfig
from skyrl_train.config.schema import in_process
from skyrl_train.entrypoints.rehearsal import Rehearsal
from skyrl_train.error import ConfigError, Error
from skyrl_train.inference_engines.remote.connection import allow_many_connections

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


class _Report:
    def __init__(self) -> None:
        self.failed: list[str] = []
        self._tried: list[str] = []

    @contextlib.contextmanager
    def check(self, name: str, *, needed: bool = True) -> Iterator[list[str]]:
        """The block adds what it found to the list. Nothing is tried after a `needed` check has failed."""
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
    """It works in a folder of its own beside the run's, and removes that."""
    report = _Report()
    with report.check("config") as found:
        if config.trainer.strategy == "tinker":
            raise ConfigError("a Tinker server has no placement to try; run with trainer.max_training_steps=1")
        plan = plan_episodes("rl", config)
        parts, run = check_against_model(plan), folder_of(config, "rl").absolute()
        if is_running(run):
            raise ConfigError(f"a run is going on in {run}, and preflight would take its devices or its servers")
        found.append(f"{len(plan.training)} rows to train on")
    with report.check("disk space", needed=False) as found:
        found.append(_disk_space(parts, run))
    with report.check("remote storage", needed=False) as found:
        if (url := config.trainer.remote_ckpt_path) is not None:
            RemoteCheckpoints(url).check_writable()
        found.append("none is set" if url is None else "it can be written to")
    with report.check("open files", needed=False) as found:
        found.append(_open_files(config))
    with contextlib.ExitStack() as held:
        with report.check("placement") as found:
            near = next(folder for folder in (run, *run.parents) if folder.is_dir())
            folder = Path(held.enter_context(tempfile.TemporaryDirectory(prefix=".preflight-", dir=near)))
            placed = PlacedParts(plan, parts, folder, held)
            layout = placed.layout
            found.append("without Ray" if layout is None else layout.describe(gpus=parts.device.type == "cuda"))
        run_blocking(_rehearse(Rehearsal(plan, parts, placed), folder, report))
    if report.failed:
        raise Error(report.verdict())
    print("preflight passed")


async def _rehearse(rehearsal: Rehearsal, folder: Path, report: _Report) -> None:
    stages = {
        "collectives": rehearsal.start_learners,
        "engines": rehearsal.start_engines,
        "weight sync": rehearsal.publish,
        "rollout": rehearsal.roll_out,
        "update": rehearsal.update,
        "sleep and wake": rehearsal.wake,
        "logprob gap": rehearsal.compare,
        "save": lambda: rehearsal.save(folder),
    }
    for name, stage in stages.items():
        with report.check(name, needed=name not in ("logprob gap", "save")) as found:
            found.append(await stage())


def _disk_space(parts: Parts, run: Path) -> str:
    """A new checkpoint is whole before an old one goes."""
    trainer, size = parts.config.trainer, checkpoint_bytes(parts, "rl")
    kept = trainer.max_ckpts_to_keep + 1 if trainer.max_ckpts_to_keep > 0 else 2
    kept -= min(kept - 1, len([*run.glob("checkpoints/global_step_*")]))
    needed, free = kept * size + 4 * parameters(parts.model, trainer.policy.model.lora)[0], storage.free_bytes(run)
    found = f"{kept} checkpoints and the export take {needed / 1e9:.3g} GB, and {free / 1e9:.3g} GB are free"
    if free < needed:
        raise Error(found)
    return found


def _open_files(config: SkyRLConfig) -> str:
    """Each episode in flight may hold a connection to an engine, and one of its environment's."""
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
