"""Serves the page of some runs, and answers its questions. It only reads."""

import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

from fastapi import FastAPI, HTTPException, Query, Request
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import HTMLResponse, Response
from pydantic_core import to_json

from skyrl_train.error import Error
from skyrl_train.tracking import summary
from skyrl_train.tracking.report import overview, page
from skyrl_train.tracking.runs import Run
from skyrl_train.tracking.search import MAX_STEP, MAX_TEXT, Search, find, whole_episode, with_parts

MAX_POINTS, MAX_CURVES = 20_000, 64  # of a curve; in a request

Number = Annotated[int, Query(ge=0, le=MAX_STEP)]


def make_app(runs: Sequence[Run], is_running: Callable[[Path], bool]) -> FastAPI:
    app = FastAPI(openapi_url=None)
    # Or a web site could point its own name at this address, and read the episodes.
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])
    reading = threading.Lock()  # a record's curves change as it reads on
    searching = threading.Semaphore(2)  # bounds the memory

    def run_at(index: int) -> Run:
        if not 0 <= index < len(runs):
            raise HTTPException(404, f"there is no run {index}; reload the page")
        return runs[index]

    @app.exception_handler(Error)
    def refuse(request: Request, error: Error) -> Response:
        return _json({"detail": str(error)}, 409)

    @app.get("/")
    def show() -> Response:
        return HTMLResponse(page(), headers={"X-Frame-Options": "DENY"})

    @app.get("/api/runs")
    def describe(seen: Annotated[str, Query(max_length=MAX_TEXT)] = "") -> Response:
        """The overview, or null if it is still the one whose stamp was `seen`."""
        with reading:
            running = [is_running(run.folder) for run in runs]
            for run in runs:
                run.refresh()
            stamp = str(hash(repr([running, *((run.record.last, len(run.damaged)) for run in runs)])))
            return _json(None if stamp == seen else overview(runs) | {"stamp": stamp, "running": running})

    @app.get("/api/curves")
    def curves(key: Annotated[list[str], Query(max_length=MAX_CURVES)]) -> Response:
        with reading:
            return _json(summary.curves([run.record for run in runs], key, MAX_POINTS))

    @app.get("/api/runs/{index}/episodes")
    def episodes(index: int, search: Annotated[Search, Query()]) -> Response:
        with searching:
            return _json(find(run_at(index), search))

    @app.get("/api/runs/{index}/episode")
    def episode(index: int, step: Number, number: Number, tokens: bool = False) -> Response:
        if (found := whole_episode(run_at(index), step, number, tokens=tokens)) is None:
            raise HTTPException(404, f"step {step} has no episode {number}; the run may have thinned or repeated it")
        return _json(with_parts(found))

    return app


def _json(content: Any, status: int = 200) -> Response:
    return Response(to_json(content, inf_nan_mode="null"), status, media_type="application/json")
