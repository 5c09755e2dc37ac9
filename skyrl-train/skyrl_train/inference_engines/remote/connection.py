"""JSON over HTTP to one engine."""

import asyncio
import contextlib
import functools
import json
import resource
import ssl
from typing import Any

import httpx

from skyrl_train.error import Error
from skyrl_train.serving import KEY_VARIABLE, authorization

MAX_ANSWER_BYTES = 2**28
MAX_OPEN_FILES = 2**18


class EngineFault(Error):
    """The engine did not answer, or failed. Another may do better."""


class EngineBusy(EngineFault):
    """It takes no requests just now."""


class Refusal(Error):
    """The engine finds fault with the request."""


class Connection:
    """Each call has a socket of its own, and cancelling the call closes it, which aborts the request.

    httpx's pool takes time quadratic in its connections, and an idle one that the server closed looks like its death.
    """

    def __init__(self, url: str, key: str | None) -> None:
        self.url, self._key = url, key

    async def get(self, path: str, timeout: float) -> Any:
        return await self._call("GET", path, None, timeout)

    async def post(self, path: str, body: Any, timeout: float | None) -> Any:
        """Returns the answer's JSON, or its text."""
        return await self._call("POST", path, body, timeout)

    async def _call(self, method: str, path: str, body: Any, timeout: float | None) -> Any:
        try:
            async with asyncio.timeout(timeout):
                status, content = await self._exchange(method, path, body)
        except TimeoutError:
            raise EngineFault(f"did not answer {path} in {timeout:g} s") from None
        except (httpx.HTTPError, OSError) as error:
            raise EngineFault(f"did not answer {path}: {str(error) or type(error).__name__}") from None
        try:
            answer = json.loads(content)
        except (ValueError, RecursionError):
            answer = content.decode(errors="replace")
        if status == 200:
            return answer
        if status in (401, 403):
            raise Refusal(f"refuses our key; set {KEY_VARIABLE} to the one that it was started with")
        kind = EngineBusy if status in (429, 503) else EngineFault if status >= 500 else Refusal
        raise kind(f"answered {path} with {status}: {_message(answer)[:500]}")

    async def _exchange(self, method: str, path: str, body: Any) -> tuple[int, bytes]:
        headers, content = {**authorization(self._key), "Connection": "close"}, bytearray()
        async with httpx.AsyncHTTPTransport(verify=_trusted()) as transport:
            request = httpx.Request(method, self.url + path, json=body, headers=headers)
            response = await transport.handle_async_request(request)
            async for part in response.aiter_raw():
                content += part
                if len(content) > MAX_ANSWER_BYTES:
                    raise EngineFault(f"answered {path} with more than {MAX_ANSWER_BYTES // 2**20} MiB")
        return response.status_code, bytes(content)


def allow_many_connections() -> int:
    """Raises this process's limit on open files as far as it may go, and returns it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, MAX_OPEN_FILES)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return wanted
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


@functools.cache
def _trusted() -> ssl.SSLContext:
    return httpx.create_ssl_context()


def _message(answer: Any) -> str:
    while isinstance(answer, dict) and (
        keys := [key for key in ("error", "message", "error_message") if key in answer]
    ):
        answer = answer[keys[0]]
    return str(answer)
