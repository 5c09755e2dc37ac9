"""The server's application: its routes, its key and its errors."""

from typing import Any

from fastapi import Depends, FastAPI, Request
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from skyrl_gym.chat import ApiError
from skyrl_gym.rollout import ChatFormat
from skyrl_train.error import Error
from skyrl_train.inference_engines.native.engine import NativeEngine
from skyrl_train.inference_engines.server.held_weights import HeldWeights
from skyrl_train.inference_engines.server.sampling_routes import SamplingRoutes
from skyrl_train.inference_engines.server.weight_routes import WeightRoutes
from skyrl_train.serving import KEY_VARIABLE, is_authorized


def make_app(
    engine: NativeEngine, weights: HeldWeights, chat: ChatFormat, *, model: str, context: int, key: str | None
) -> FastAPI:
    async def guard(request: Request) -> None:
        if not is_authorized(request.headers.get("authorization"), key):
            raise ApiError(f"send the server's {KEY_VARIABLE} as a bearer token", 401, code="invalid_api_key")
        if key is None and "origin" in request.headers:  # any page that a browser on this machine shows could ask
            raise ApiError(f"a server without {KEY_VARIABLE} takes no requests from web pages", 403)

    async def health() -> dict[str, Any]:
        return {"version": weights.version, "asleep": weights.asleep, "requests": engine.requests}

    app = FastAPI(openapi_url=None)
    app.get("/health")(health)
    app.include_router(SamplingRoutes(engine, weights, chat, model, context).router, dependencies=[Depends(guard)])
    app.include_router(WeightRoutes(engine, weights).router, dependencies=[Depends(guard)])
    for kind in (Error, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _refusal)
    return app


async def _refusal(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, HTTPException):
        error = ApiError(f"{error.detail}: {request.method} {request.url.path[:200]}", error.status_code)
    refusal = error if isinstance(error, ApiError) else ApiError(str(error))
    return JSONResponse(refusal.body(), refusal.status)
