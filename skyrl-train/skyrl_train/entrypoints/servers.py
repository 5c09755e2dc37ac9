"""Runs the two servers: `inference`, the native engine, and `trainer`, one rank of the learners."""

import functools
import logging
import os
import signal
import socket
import sys
from typing import Any

import torch.distributed as dist
import uvicorn
from fastapi import FastAPI

from skyrl_gym.envs import load_module
from skyrl_train import serving
from skyrl_train.cancellation import run_blocking
from skyrl_train.config import SkyRLConfig
from skyrl_train.error import ConfigError, LearnerLost
from skyrl_train.inference_engines.remote.client import allow_many_connections
from skyrl_train.inference_engines.server.app import make_app
from skyrl_train.inference_engines.server.held_weights import HeldWeights
from skyrl_train.learners.remote.ranks import Relay, join_ranks
from skyrl_train.learners.remote.server import Calls, serve
from skyrl_train.serving import api_key, listen
from skyrl_train.setup.context import RunContext, make_context, open_context, open_models
from skyrl_train.setup.engines import build_native_engine
from skyrl_train.setup.learners import build_learners, check_ranks, learner_settings, prepare_process
from skyrl_train.setup.plan import require_model
from skyrl_train.weight_sync.layout import dtype_name

logger = logging.getLogger(__name__)

GRACE_SECONDS = 2  # for the requests in flight, once it is told to stop


def run_inference(config: SkyRLConfig, host: str, port: int) -> None:
    require_model(config)
    if config.generator.backend != "native":
        raise ConfigError(f"inference serves the native engine, and generator.backend is {config.generator.backend}")
    key = serving.api_key()
    _outlast_a_notice()
    allow_many_connections()
    with serving.listen(host, port, key) as listener:
        run_blocking(_serve(open_context(config), listener, key))


async def open_app(context: RunContext, key: str | None) -> FastAPI:
    engine = build_native_engine(context)
    weights = HeldWeights(engine, context.model, context.engine_dtype)
    await weights.start()
    return make_app(
        engine, weights, context.chat, model=context.model.path, context=context.max_sequence_length, key=key
    )


async def _serve(context: RunContext, listener: socket.socket, key: str | None) -> None:
    app = await open_app(context, key)
    host, port = listener.getsockname()[:2]
    logger.info("serving %s at http://%s:%d/v1", context.model.path, f"[{host}]" if ":" in host else host, port)
    options = uvicorn.Config(
        app, log_config=None, access_log=False, lifespan="off", backlog=4096, timeout_graceful_shutdown=GRACE_SECONDS
    )
    await uvicorn.Server(options).serve([listener])


def run_trainer(config: SkyRLConfig, host: str, port: int) -> None:
    """Runs one rank of `skyrl-train trainer`. It serves one run after another, until it is stopped."""
    trainer, first = config.trainer, os.environ.get("RANK", "0") == "0"
    require_model(config)
    if trainer.strategy == "tinker":
        raise ConfigError("with trainer.strategy=tinker the Tinker server is the trainer; run `skyrl-train rl`")
    listening = listen(host, port, api_key()) if first else None
    _outlast_a_notice()
    prepare_process(config)
    for plugin in trainer.plugins:
        load_module(plugin)
    context = open_context(config)
    join_ranks(context.device, trainer.placement.call_timeout)
    calls = Calls(functools.partial(_build, context), learner_settings(config), context.device, first=first)
    relay = Relay(calls, trainer.placement.call_timeout)
    try:
        if listening is None:
            relay.follow()
        else:
            logger.info("%d ranks wait for a run at http://%s:%d", dist.get_world_size(), *listening.getsockname()[:2])
            dtype = dtype_name(context.execution.dtype)
            serve(relay, listening, api_key(), {"device": context.device.type, "dtype": dtype})
    except LearnerLost as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        os._exit(1)  # a clean exit would wait on collectives that can never end


def _outlast_a_notice() -> None:
    """Slurm may send its notice of preemption to all of a job's tasks, and the run needs its servers to save."""
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)


def _build(context: RunContext, roles: list[Any]) -> dict[Any, Any]:
    """Builds the learners for the roles that a run asks for. Only a run knows which models it has."""
    config, ranks = context.config, dist.get_world_size()
    context = make_context(config, open_models(config, roles), context.hardware)
    for role in roles:
        check_ranks(config, context.models, role, ranks)
    return build_learners(context, roles, ranks)
