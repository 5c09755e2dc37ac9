"""Naming and claiming the folder that a command writes in."""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from skyrl_train import storage
from skyrl_train.config import SkyRLConfig
from skyrl_train.config.files import stored_settings, to_toml
from skyrl_train.config.generator import EngineKeys
from skyrl_train.config.layers import read_file
from skyrl_train.config.schema import from_mapping
from skyrl_train.config.trees import flatten
from skyrl_train.error import CheckpointError

# Changing one of these gives the same run, longer or on other hardware, so they do not name its folder.
HOUSEKEEPING = re.compile(
    r"data\.val_data"
    r"|trainer\.(output_dir|epochs|max_training_steps|eval_.*|ckpt_.*|max_ckpts_to_keep|resume_mode|logprob_gap\..*"
    r"|device|max_tokens_per_micro_batch|gradient_checkpointing|hf_save_interval|export_path|logger|project_name"
    r"|stall_seconds|max_episodes_gb|max_failure_rate|gpu_memory_gb|check_memory|prefix_sharing|kept_products_gb"
    r"|teacher\.server_url|tinker\..*|strategy|placement\..*|remote_ckpt_path|\w+\.((fsdp|megatron)_config\..*|\w+_parallel_size))"
    rf"|generator\.({'|'.join(EngineKeys.model_fields.keys() - {'backend'})})(\..*)?"
    r"|generator\.(eval_.*|.*_timeout|env_(workers|memory_gb)|max_num_seqs|kv_cache_tokens)"
    r"|generator\.endpoint\.(api_key_env|max_concurrency)"
)
ELSEWHERE = "give this run another trainer.output_dir"
START_ANEW = "To start anew, give another trainer.output_dir, or remove the run folder"
LOCK_SECONDS = 1.0  # a monitor takes the lock for an instant, to see whether the run is alive


def folder_of(config: SkyRLConfig, command: str) -> Path:
    """The folder that a command writes in. An evaluation goes beside what its folder holds, never over it."""
    digest = hashlib.sha256(json.dumps(_defining(config, command), sort_keys=True).encode()).hexdigest()[:8]
    if config.trainer.output_dir is None:
        name = config.trainer.run_name or f"{command}-{Path(str(config.trainer.policy.model.path)).name}"
        return Path("outputs", re.sub(r"[^\w.+-]", "_", name)[:100] + f"-{digest}")
    path = Path(config.trainer.output_dir).expanduser()
    return path / f"eval-{digest}" if command == "eval" and holds_another(path, config, command) else path


def made_by(folder: Path) -> str | None:
    """The command whose folder this is."""
    try:
        found = re.match(rb'format_version = \d+\r?\nmade_by = "(\w+)"', (folder / "config.toml").read_bytes())
    except OSError:
        return None
    return found[1].decode() if found else None


def holds_another(folder: Path, config: SkyRLConfig, command: str) -> bool:
    """Whether the folder is that of a run with another command, or with other settings that matter."""
    if (maker := made_by(folder)) is None:
        return False
    return maker != command or _defining(from_mapping(read_file(folder / "config.toml")), command) != _defining(
        config, command
    )


@contextlib.contextmanager
def claim(folder: Path, command: str) -> Iterator[None]:
    """Claims a folder for a command, and holds its lock within the block."""
    if (maker := made_by(folder)) not in (None, command):
        raise CheckpointError(f"{folder} holds a run of {maker}; {ELSEWHERE}")
    for name in ("config.toml", "metrics.jsonl", "samples.jsonl", "report.html"):
        if maker is None and (folder / name).exists():
            raise CheckpointError(f"{folder} is not a run folder, and its {name} would be overwritten; {ELSEWHERE}")
    lock = filelock.FileLock(folder / ".lock", timeout=LOCK_SECONDS)
    with storage.reporting(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise _in_use(folder) from None
    try:
        yield
    finally:
        lock.release()


def is_running(folder: Path) -> bool:
    if not (folder / ".lock").exists():
        return False
    try:
        with filelock.FileLock(folder / ".lock", blocking=False):
            return False
    except OSError as error:  # or the folder is not ours to write in
        return isinstance(error, filelock.Timeout)


def refuse_if_running(folder: Path) -> None:
    if is_running(folder):
        raise _in_use(folder)


def write_config(config: SkyRLConfig, command: str, folder: Path) -> None:
    storage.write_file(folder / "config.toml", to_toml(config, command))


def _in_use(folder: Path) -> CheckpointError:
    return CheckpointError(f"another process is running in {folder}; wait for it, or {ELSEWHERE}")


def _defining(config: SkyRLConfig, command: str) -> dict[str, Any]:
    """The settings that tell one run from another.

    Those at their defaults are left out, so that a release with new keys finds the same folder.
    """
    ignored = re.compile(r"trainer\.output_dir") if command == "eval" else HOUSEKEEPING
    settings, defaults = flatten(stored_settings(config)), flatten(stored_settings(SkyRLConfig()))
    changed = {key: value for key, value in settings.items() if value != defaults.get(key)}
    if command != "eval" and changed.get("generator.backend") in ("sglang", "vllm"):
        del changed["generator.backend"]
    on_tinker = ("trainer.strategy", "tinker")  # the one strategy whose checkpoints no other can take
    return {key: value for key, value in changed.items() if not ignored.fullmatch(key) or (key, value) == on_tinker}
