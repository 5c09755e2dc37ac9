"""The proxy's routes, and serving them inside a running event loop."""

import asyncio
import contextlib
import hmac
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from skyrl_agent.proxy.api import Api
from skyrl_agent.proxy.messages_api import MessagesApi
from skyrl_agent.proxy.recording import Recording
from skyrl_agent.proxy.responses_api import ResponsesApi
from skyrl_gym.chat import MAX_BODY_BYTES, ApiError, models_body

BODY_SECONDS = 300
type Handler = Callable[[Request, bytes], Awaitable[dict[str, Any] | AsyncIterator[bytes]]]


class _Stream(StreamingResponse):
    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        """Goes on to the end if the client leaves, since it may act on what it has seen, which must be recorded."""
        await self.stream_response(send)


def route(path: str, method: str, handler: Handler, key: str | None, api: type[Api] = Api) -> Route:
    async def endpoint(request: Request) -> Response:
        try:
            _admit(request, key)
            if isinstance(answer := await handler(request, await _body(request)), dict):
                return JSONResponse(answer)
            return _Stream(_after(await anext(answer), answer), media_type="text/event-stream")
        except ApiError as error:
            return JSONResponse(api.error(error), error.status)

    return Route(path, endpoint, methods=[method])


def chat_routes(prefix: str, model: str, find: Callable[[Request], Recording], key: str | None) -> list[Route]:
    def completing(api: type[Api]) -> Route:
        return route(f"{prefix}/v1/{api.path}", "POST", lambda request, body: find(request).answer(body, api), key, api)

    async def count_tokens(request: Request, body: bytes) -> dict[str, Any]:
        return {"input_tokens": find(request).count_tokens(body, MessagesApi)}

    async def models(request: Request, body: bytes) -> dict[str, Any]:
        return models_body(model)

    return [
        *map(completing, (Api, MessagesApi, ResponsesApi)),
        route(f"{prefix}/v1/messages/count_tokens", "POST", count_tokens, key, MessagesApi),
        route(f"{prefix}/v1/models", "GET", models, key),
    ]


async def _after(first: bytes, rest: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    yield first
    async for events in rest:
        yield events


def _admit(request: Request, key: str | None) -> None:
    if key is None and "origin" in request.headers:
        raise ApiError("without a key, the proxy takes no requests from web pages", 403)
    given = request.headers.get("authorization", ""), f"Bearer {request.headers.get('x-api-key', '')}"
    if key is not None and not any(hmac.compare_digest(one.encode(), f"Bearer {key}".encode()) for one in given):
        raise ApiError("the API key is wrong", 401, code="invalid_api_key")


async def _body(request: Request) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > MAX_BODY_BYTES:
                    raise ApiError(f"a request may have at most {MAX_BODY_BYTES // 2**20} MiB", 413)
    except (TimeoutError, ClientDisconnect):
        raise ApiError("the request's body did not arrive", 408) from None
    return bytes(body)


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Installs no signal handlers, leaving signals to whoever runs the event loop."""
        yield


@contextlib.asynccontextmanager
async def serving(routes: list[Route], listener: socket.socket) -> AsyncIterator[None]:
    """Serves `routes` on `listener` for the length of the block.

    It takes over the socket, and drops the requests that are still under way at the end.
    """
    handlers: set[asyncio.Task[Any]] = set()
    app = Starlette(routes=routes)

    async def cancellable(scope: Any, receive: Any, send: Any) -> None:
        answering = False

        async def noting(message: Any) -> None:
            nonlocal answering
            answering = True
            await send(message)

        handlers.add(task := asyncio.ensure_future(app(scope, receive, noting)))
        try:
            await asyncio.wait([task])
        finally:
            handlers.discard(task)
        if not task.cancelled():
            task.result()
        elif answering:
            await send({"type": "http.response.body"})
        else:
            await JSONResponse(ApiError("the episode has ended", 403).body(), 403)(scope, receive, send)

    options: dict[str, Any] = {"lifespan": "off", "ws": "none", "log_config": None, "access_log": False}
    server = _Server(uvicorn.Config(cancellable, interface="asgi3", timeout_graceful_shutdown=2, **options))
    with listener:
        running = asyncio.create_task(server.serve([listener]))
        try:
            yield
        finally:
            server.should_exit = True
            for task in handlers:
                task.cancel()
            await asyncio.shield(running)
