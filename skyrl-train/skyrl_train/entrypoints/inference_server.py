"""`inference`: the native engine as a server."""

import logging
import socket

import uvicorn
from fastapi import FastAPI

from skyrl_train import serving
from skyrl_train.assembly.parts import Parts
from skyrl_train.assembly.plan import require_model
from skyrl_train.blocking import run_blocking
from skyrl_train.config import SkyRLConfig
from skyrl_train.error import ConfigError
from skyrl_train.inference_engines.remote.connection import allow_many_connections
from skyrl_train.inference_engines.server.app import make_app
from skyrl_train.inference_engines.server.held_weights import HeldWeights

logger = logging.getLogger(__name__)

GRACE_SECONDS = 2  # for the requests in flight, once it is told to stop


def run_inference(config: SkyRLConfig, host: str, port: int) -> None:
    require_model(config)
    if config.generator.backend != "native":
        raise ConfigError(f"inference serves the native engine, and generator.backend is {config.generator.backend}")
    key = serving.api_key()
    allow_many_connections()
    with serving.listen(host, port, key) as listener:
        run_blocking(_serve(Parts(config), listener, key))


async def open_app(parts: Parts, key: str | None) -> FastAPI:
    engine = parts.engine()
    weights = HeldWeights(engine, parts.model, parts.engine_dtype)
    context = parts.playing_config.generator.max_sequence_length or 0
    await weights.start()
    return make_app(engine, weights, parts.chat, model=parts.model.path, context=context, key=key)


async def _serve(parts: Parts, listener: socket.socket, key: str | None) -> None:
    app = await open_app(parts, key)
    host, port = listener.getsockname()[:2]
    logger.info("serving %s at http://%s:%d/v1", parts.model.path, f"[{host}]" if ":" in host else host, port)
    options = uvicorn.Config(
        app, log_config=None, access_log=False, lifespan="off", backlog=4096, timeout_graceful_shutdown=GRACE_SECONDS
    )
    await uvicorn.Server(options).serve([listener])
