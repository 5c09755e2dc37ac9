"""Calls a server over HTTP, with the one retry rule and the limits that all of SkyRL's clients share."""

import asyncio
import functools
import itertools
import ssl
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any

import httpx

from skyrl_gym.error import ServerError

__all__ = ["HttpClient", "NoAnswer", "Response", "TooLong"]

FIRST_PAUSE = 0.5  # seconds; each later one is four times as long
LONGEST_PAUSE = 60.0  # that a server may ask for
CONNECT_SECONDS = 30.0  # for a call without a deadline of its own


class NoAnswer(ServerError):
    """The server could not be reached, broke off, or `timed_out` once it had the request."""

    def __init__(self, message: str, timed_out: bool = False) -> None:
        super().__init__(message)
        self.timed_out = timed_out


class TooLong(ServerError):
    """The answer is over the client's limit."""


@dataclass(frozen=True)
class Response:
    status: int
    content: bytes
    headers: Mapping[str, str]


@dataclass(frozen=True)
class HttpClient:
    """Sends HTTP requests, with retries and with limits on their time and on the answer's size.

    A call gives the last attempt's `Response`, whatever its status, or raises `NoAnswer` or `TooLong`.

    It is tried again after no answer, or a status of 408, 429 or 500 and above. Leave `attempts` at 1 for a call that
    must not be repeated. `timeout` is in seconds, for each attempt. A body is httpx's `json=` or `content=`.
    """

    max_bytes: int
    attempts: int = 1
    headers: Mapping[str, str] = field(default_factory=dict)
    proxies: bool = False  # whether to use those that the environment names

    def call(self, method: str, url: str | httpx.URL, *, timeout: float, **body: Any) -> Response:
        for attempt in itertools.count(1):
            outcome = self._once(method, url, timeout, body)
            if (pause := self._pause_after(attempt, outcome)) is None:
                break
            time.sleep(pause)
        return _answer(outcome)

    async def call_async(self, method: str, url: str | httpx.URL, *, timeout: float | None, **body: Any) -> Response:
        """Sends a request as `call` does, without blocking the event loop.

        Each call has a socket of its own, and cancelling the call closes it, which aborts the request. It avoids
        httpx's pool, which takes time quadratic in its size, and in which an idle connection that a server closed looks
        like the server's death.
        """
        for attempt in itertools.count(1):
            outcome = await self._once_async(method, url, timeout, body)
            if (pause := self._pause_after(attempt, outcome)) is None:
                break
            await asyncio.sleep(pause)
        return _answer(outcome)

    def _pause_after(self, attempt: int, outcome: Response | NoAnswer) -> float | None:
        """Returns the seconds to wait before the next attempt, or None if there is to be no other attempt."""
        passing = isinstance(outcome, NoAnswer) or outcome.status in (408, 429) or outcome.status >= 500
        if not passing or attempt >= self.attempts:
            return None
        asked = "" if isinstance(outcome, NoAnswer) else outcome.headers.get("retry-after", "")
        return max(FIRST_PAUSE * 4 ** (attempt - 1), min(float(asked), LONGEST_PAUSE) if asked.isdecimal() else 0)

    def _once(self, method: str, url: str | httpx.URL, timeout: float, body: dict[str, Any]) -> Response | NoAnswer:
        deadline, content = time.monotonic() + timeout, bytearray()
        try:
            with _pool(self.proxies).stream(method, url, headers=self.headers, timeout=timeout, **body) as response:
                for part in response.iter_bytes():
                    self._add(content, part, response)
                    if time.monotonic() > deadline:
                        raise httpx.ReadTimeout("timed out")
        except httpx.HTTPError as error:
            return _no_answer(error)
        return Response(response.status_code, bytes(content), response.headers)

    async def _once_async(
        self, method: str, url: str | httpx.URL, timeout: float | None, body: dict[str, Any]
    ) -> Response | NoAnswer:
        content, limits = bytearray(), httpx.Timeout(None, connect=timeout or CONNECT_SECONDS)
        client = httpx.AsyncClient(verify=_trusted(), trust_env=self.proxies, timeout=limits, headers=self.headers)
        try:
            async with asyncio.timeout(timeout), client, client.stream(method, url, **body) as response:
                async for part in response.aiter_bytes():
                    self._add(content, part, response)
        except (httpx.HTTPError, OSError) as error:
            return _no_answer(error)
        return Response(response.status_code, bytes(content), response.headers)

    def _add(self, content: bytearray, part: bytes, response: httpx.Response) -> None:
        content += part
        if len(content) > self.max_bytes:
            raise TooLong(f"the answer of {response.url.host} is longer than {self.max_bytes} bytes")


def _no_answer(error: Exception) -> NoAnswer:
    timed_out = isinstance(error, httpx.ReadTimeout | TimeoutError)
    return NoAnswer(f"{type(error).__name__}: {error}".removesuffix(": "), timed_out)


def _answer(outcome: Response | NoAnswer) -> Response:
    if isinstance(outcome, NoAnswer):
        raise outcome
    return outcome


@functools.cache
def _pool(proxies: bool) -> httpx.Client:
    # Every client shares the pool, so it must keep no cookies.
    return httpx.Client(trust_env=proxies, cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])))


@functools.cache
def _trusted() -> ssl.SSLContext:
    return httpx.create_ssl_context()
