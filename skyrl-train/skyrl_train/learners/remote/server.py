"""Serves the learners: rank 0 takes each call over HTTP, and every rank carries it out."""

import asyncio
import gc
import queue
import socket
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

import torch
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from skyrl_train.error import ConfigError, TrainingError
from skyrl_train.learners.base import ForwardOutput
from skyrl_train.learners.passes import Replicas
from skyrl_train.learners.remote import wire
from skyrl_train.learners.remote.ranks import HEARTBEAT_SECONDS, Relay
from skyrl_train.learners.remote.share_files import Handout, read_share, write_scores
from skyrl_train.models.cost import peak_memory_gb
from skyrl_train.models.distributed import Ranks
from skyrl_train.serving import is_authorized
from skyrl_train.weight_sync.sender import Sender

type Build = Callable[[list[str]], dict[str, Any]]  # from roles to their learners

type Waiting = queue.SimpleQueue[tuple[bytes, Future[bytes | dict[str, str]]]]


class Calls:
    """Carries out each call on this rank's learners.

    `open` starts a run on fresh learners and ends the one before, so no run can inherit another's weights.
    """

    def __init__(self, build: Build, settings: Mapping[str, Any], device: torch.device, *, first: bool) -> None:
        self._build, self._settings, self._device, self._first = build, settings, device, first
        self._run: str | None = None
        self._learners: dict[str, Any] = {}
        self._sender: Sender | None = None
        self._writes: dict[str, Future[None]] = {}  # of each role's last checkpoint

    def __call__(self, data: bytes) -> bytes:
        call = wire.decode(data).fields
        if call["method"] == "open":
            self._open(call)
            return wire.encode({"replicas": {role: each.replicas.count for role, each in self._learners.items()}})
        if call["run"] != self._run:
            raise TrainingError("the trainer was restarted, or another run has taken it over")
        learner = self._learners[call["role"]]
        answer = self._carry_out(learner, call)
        state = {"updates": getattr(learner, "updates", 0), "peak_memory_gb": peak_memory_gb(self._device)}
        return wire.encode({"answer": answer, **state})

    def _open(self, call: dict[str, Any]) -> None:
        if not Path(call["marker"]).exists():
            folder = Path(call["marker"]).parent
            raise ConfigError(f"the learners cannot see {folder}; put trainer.output_dir where every node can")
        theirs = call["settings"]
        for key in sorted(theirs.keys() | self._settings.keys()):
            if theirs.get(key) != self._settings.get(key):
                raise ConfigError(
                    f"{key} is {theirs.get(key)!r} here, and {self._settings.get(key)!r} on the trainer; "
                    "give both commands the same settings"
                )
        wait(self._writes.values(), call["timeout"])  # this run may write a checkpoint of the same name
        self._run, self._learners, self._sender, self._writes = None, {}, None, {}
        gc.collect()
        self._learners, self._run = self._build(call["roles"]), call["run"]

    def _carry_out(self, learner: Any, call: dict[str, Any]) -> Any:
        match call["method"]:
            case "forward":
                return _run_pass(learner.forward, call["temperature"], learner.replicas, call["handout"])
            case "forward_backward":
                objective = wire.OBJECTIVE.validate_python(call["objective"])
                return _run_pass(learner.forward_backward, objective, learner.replicas, call["handout"])
            case "optim_step":
                return learner.optim_step(call["lr"])
            case "save":
                self._writes[call["role"]] = learner.save(Path(call["folder"]), background=call["background"])
                return None
            case "saved":
                return _all_done(self._writes[call["role"]])
            case "load" | "export" as method:
                return getattr(learner, method)(Path(call["folder"]))
            case "send":
                self._sender = self._sender or Sender(learner, self._first)
                return self._sender(call["order"])
            case unknown:
                raise TrainingError(f"a learner has no method '{unknown}'")


def _run_pass(method: Callable[..., ForwardOutput], setting: Any, replicas: Replicas, handout: Handout) -> Any:
    """Runs this replica's share, leaves its scores beside it, and returns the mini-batch's totals."""
    with replicas.ranks.together():
        share = read_share(handout, replicas.index)
    totals, scores = wire.pack_pass(method(share, setting))
    if replicas.leads:
        write_scores(handout, replicas.index, scores)
    return totals


def _all_done(write: Future[None]) -> bool:
    """Whether every rank has written its shards. A failure is raised only once none is writing any more."""
    if (ranks := Ranks.world()).most(not write.done())[0]:
        return False
    with ranks.together():
        write.result()
    return True


def serve(relay: Relay, listening: socket.socket, key: str | None, about: dict[str, Any]) -> None:
    """Serves the learners from rank 0, for ever.

    Calls run on this thread, one at a time. The HTTP server has its own, so `/health` answers during one.
    """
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
            return _refusal(413, "a call needs a Content-Length of at most 256 MiB")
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
