"""Middleware that checks a request's key before any route, and only then reads its body, up to a size limit."""

import ipaddress

import zstandard
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tx.error import TooLarge, TxError
from tx.tinker.api.service import Service
from tx.tinker.store.keys import PREFIX, tenant_of

KEYLESS = ("/api/v1/healthz", "/openapi.json")
METRICS = "/metrics"
DOWNLOADS = "/api/v1/downloads/"  # a signature stands for the key


class Gate:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service, self._limit = app, service, service.settings.max_request_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in KEYLESS or scope["path"].startswith(DOWNLOADS):
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        try:
            request.state.tenant = await run_in_threadpool(self._authenticate, request)
            unread: list[Message] = [{"type": "http.request", "body": await self._body(request)}]
        except TxError as error:
            return await refusal(request, error)(scope, receive, send)
        except ClientDisconnect:
            return

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        await self._app(scope, replay, send)

    def _authenticate(self, request: Request) -> str:
        key = request.headers.get("x-api-key") or request.headers.get("authorization", "").removeprefix("Bearer ")
        if not key and request.scope["path"] == METRICS:  # on a server without keys, a scraper needs none
            key = PREFIX
        # By the name that was asked for too: a web page can point its own name at this machine.
        host = request.headers.get("host", "").rsplit(":", 1)[0].strip("[]")
        with self._service.database.read() as session:
            return tenant_of(session, key, local=is_loopback(self._service.settings.host) and is_loopback(host))

    async def _body(self, request: Request) -> bytes:
        body, size = bytearray(), 0
        async for chunk in request.stream():
            size += len(chunk)
            if size <= self._limit:
                body += chunk
            elif size > 8 * self._limit:  # up to here it is read and dropped, or the client would see only a reset
                break
        encoding = request.headers.get("content-encoding", "identity")
        if encoding not in ("identity", "zstd"):
            raise TxError(f"the content encoding {encoding!r} is not offered; use zstd")
        if encoding == "zstd" and size <= self._limit:
            body = await run_in_threadpool(self._decompress, bytes(body))
            size = len(body)
        if size > self._limit:
            raise TooLarge(f"the request's body is over {self._limit:,} bytes, the server's max_request_bytes")
        return bytes(body)

    def _decompress(self, data: bytes) -> bytearray:
        body = bytearray()
        try:
            with zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True) as reader:
                while len(body) <= self._limit and (chunk := reader.read(2**20)):
                    body += chunk
            if len(body) <= self._limit and zstandard.frame_content_size(data) > len(body):
                raise zstandard.ZstdError("it is cut short")
        except zstandard.ZstdError as error:
            raise TxError(f"the body is not valid zstd: {error}") from error
        return body


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def refusal(request: Request, error: TxError) -> JSONResponse:
    message = str(error).encode(errors="replace").decode()[:2000]
    if request.scope["path"].startswith("/oai/"):
        return JSONResponse({"error": {"message": message, "type": "invalid_request_error"}}, error.status)
    return JSONResponse({"detail": message}, error.status)
