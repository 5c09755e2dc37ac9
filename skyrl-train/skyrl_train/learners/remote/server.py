"""Rank 0's HTTP server."""

import asyncio
import queue
import socket
import threading
from concurrent.futures import Future
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from skyrl_train.learners.remote import wire
from skyrl_train.learners.remote.ranks import HEARTBEAT_SECONDS, Relay
from skyrl_train.serving import is_authorized

type Waiting = queue.SimpleQueue[tuple[bytes, Future[bytes | dict[str, str]]]]


def serve(relay: Relay, listening: socket.socket, key: str | None, about: dict[str, Any]) -> None:
    """Calls run on this thread, one at a time. The server has its own, so `/health` answers during one."""
    waiting: Waiting = queue.SimpleQueue()
    server = uvicorn.Server(uvicorn.Config(_app(waiting, key, about), log_level="warning"))
    threading.Thread(target=server.run, args=([listening],), daemon=True).start()
    while True:
        try:
            call, outcome = waiting.get(timeout=HEARTBEAT_SECONDS)
        except queue.Empty:
            relay.run(b"")
        else:
            if outcome.set_running_or_notify_cancel():
                outcome.set_result(relay.run(call))


def _app(waiting: Waiting, key: str | None, about: dict[str, Any]) -> FastAPI:
    app = FastAPI(openapi_url=None)

    @app.get("/health")
    async def health(request: Request) -> Response:
        return _unauthorized(request, key) or JSONResponse({"protocol": wire.PROTOCOL_VERSION, **about})

    @app.post("/call")
    async def call(request: Request) -> Response:
        if refusal := _unauthorized(request, key):
            return refusal
        if request.headers.get("content-type") != "application/octet-stream":  # which no web page can send unasked
            return _refusal(415, "a call's content type is application/octet-stream")
        if not 0 < int(request.headers.get("content-length", 0)) <= wire.MAX_MESSAGE_BYTES:
            return _refusal(413, "a call needs a Content-Length of at most 16 GiB; lower trainer.train_batch_size")
        outcome: Future[bytes | dict[str, str]] = Future()
        waiting.put((await request.body(), outcome))
        result = await asyncio.wrap_future(outcome)
        return Response(result) if isinstance(result, bytes) else JSONResponse(result, 422)

    return app


def _unauthorized(request: Request, key: str | None) -> Response | None:
    if is_authorized(request.headers.get("authorization"), key):
        return None
    return _refusal(401, "the trainer wants another key; set SKYRL_API_KEY as it is there")


def _refusal(status: int, message: str) -> Response:
    return JSONResponse({"kind": "ConfigError", "message": message}, status)
