"""Joining a Ray cluster, or starting one on this machine."""

import contextlib
import importlib.util
import logging
import os
import secrets
import signal
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import skyrl_gym
from skyrl_train.error import ConfigError

_FORWARDED = ("GLOO_", "HF_", "NCCL_", "PYTORCH_", "TORCH_", "TRANSFORMERS_")  # from this process to the workers


@contextlib.contextmanager
def ray_cluster(address: str | None) -> Iterator[None]:
    """Joins or starts a Ray cluster for the length of a block.

    A connection that the program has made already is used, and left open.
    """
    if importlib.util.find_spec("ray") is None:
        raise ConfigError("trainer.placement needs Ray; install skyrl-train's extra 'ray'")
    address = address or os.environ.get("RAY_ADDRESS")
    if address is None:  # Ray reads these on import. Our cluster is on loopback, and its workers run our Python.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
        if "RAY_AUTH_TOKEN_PATH" not in os.environ:
            os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    import ray

    if ray.is_initialized():
        yield
        return
    variables = {name: value for name, value in os.environ.items() if name.startswith(_FORWARDED)}
    with contextlib.ExitStack() as held:
        held.callback(ray.shutdown)
        on_sigterm = signal.getsignal(signal.SIGTERM)
        if address is None:
            variables["HOME"] = str(Path.home())
            with _variables(offline_variables(Path(held.enter_context(tempfile.TemporaryDirectory())))):
                ray.init(
                    "local", include_dashboard=False, logging_level=logging.ERROR, runtime_env={"env_vars": variables}
                )
        else:
            _check_uv_project()
            try:
                ray.init(address, logging_level=logging.ERROR, runtime_env={"env_vars": variables})
            except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
                raise ConfigError(f"cannot join the Ray cluster at {address}: {error}") from error
        if on_sigterm is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own would exit without a save
        yield


def offline_variables(home: Path) -> dict[str, str]:
    """Writes a bootstrap file in `home`, and returns the variables that keep Ray offline.

    Without this file a Ray head asks the clouds' metadata services where it is, even with usage reports off.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    # With its statistics off, a head from `ray start` would still send one report to say so.
    return {"HOME": str(home), "RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": ""}


@contextlib.contextmanager
def _variables(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)


def _check_uv_project() -> None:
    """Refuses a working folder that would reach the nodes without skyrl-gym.

    Under `uv run`, Ray sends the working folder to the nodes and repeats the `uv run` there.
    """
    gym = Path(skyrl_gym.__file__).parents[1]
    under_uv = "UV_RUN_RECURSION_DEPTH" in os.environ and os.environ.get("RAY_ENABLE_UV_RUN_RUNTIME_ENV") != "0"
    if under_uv and (gym / "pyproject.toml").exists() and not gym.is_relative_to(Path.cwd()):
        raise ConfigError(
            f"Ray would send {Path.cwd()} to the nodes, which lacks skyrl-gym. Start in {gym.parent} with `uv run "
            "--project skyrl-train --extra ray`, or set RAY_ENABLE_UV_RUN_RUNTIME_ENV=0 to use the nodes' own Python"
        )
