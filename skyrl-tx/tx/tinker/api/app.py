"""The application: its routes, and how errors become answers."""

from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError

from tx.error import NotFound, TxError
from tx.tinker.api import checkpoint_routes, openai_routes, sampling_routes, session_routes, training_routes
from tx.tinker.api.gate import Gate, refusal
from tx.tinker.api.monitoring import RecordRequests
from tx.tinker.api.service import Service


def create_app(service: Service) -> FastAPI:
    app = FastAPI(title="skyrl-tx", docs_url=None, redoc_url=None)
    app.state.service = service
    for module in (session_routes, training_routes, sampling_routes, checkpoint_routes, openai_routes):
        app.include_router(module.router)
    app.include_router(session_routes.unprefixed)
    app.add_middleware(Gate, service=service)
    app.add_middleware(RecordRequests)
    app.add_exception_handler(TxError, _refused)
    app.add_exception_handler(RequestValidationError, _invalid)
    for status in (404, 405):
        app.add_exception_handler(status, _not_offered)
    return app


async def _refused(request: Request, error: Any) -> Response:
    return refusal(request, error)


async def _not_offered(request: Request, error: Any) -> Response:
    return refusal(request, NotFound(f"tx does not offer {request.method} {request.scope['path']}"))


async def _invalid(request: Request, error: Any) -> Response:
    problems = []
    for each in error.errors()[:5]:
        place = ".".join(map(str, each["loc"][1:])) or "the body"
        given = f", not {each['input']!r:.100}" if each["type"] == "literal_error" else ""
        problem = "tx does not offer it" if each["type"] == "extra_forbidden" else each["msg"] + given
        problems.append(f"{place}: {problem}")
    return refusal(request, TxError("; ".join(problems)))
