"""One session with an MCP server, through the official SDK, behind blocking calls that each have a deadline."""

import asyncio
import concurrent.futures
import contextlib
import functools
import os
import sys
import threading
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import anyio
import httpx2
from mcp import Client, MCPError, StdioServerParameters, stdio_client, types
from mcp.client.streamable_http import streamable_http_client

from skyrl_gym.endpoint import MAX_RESPONSE_BYTES, check_url, is_loopback
from skyrl_gym.error import ServerError
from skyrl_gym.tools.clipping import clip
from skyrl_gym.tools.mcp_settings import MCPSettings

MAX_TOOLS = 1000  # and as many pages of them

_SUPERVISOR = str(Path(__file__).with_name("mcp_supervisor.py"))
_CLOSE_SECONDS = 30.0  # the SDK's own waits add up to less
_STDERR_BYTES = 2**16  # kept; far more than is shown, so that a secret that was cut in two is not among that
_SHOWN_CHARACTERS = 2000

_ssl_context = functools.cache(httpx2.create_ssl_context)  # making one costs more than a whole session


class Connection:
    """Starts connecting at once, on a thread with its own event loop. Any thread may call it.

    Whatever goes wrong with the server ends the session and its processes, and is raised as a `ServerError`.
    """

    def __init__(self, settings: MCPSettings) -> None:
        self._settings, self._stderr = settings, bytearray()
        self._refusal = ""  # the status of the last request over HTTP, if that was refused
        self._ending = ""  # why the session was ended from our side
        self._listed = concurrent.futures.Future[list[types.Tool]]()
        self._ended = concurrent.futures.Future[str]()  # with its error, if any
        self._loop, self._stopping = asyncio.new_event_loop(), asyncio.Event()
        self._calls = asyncio.Queue[tuple[Any, ...]]()  # anyio can start a task only from inside another
        threading.Thread(target=self._run, name="skyrl-gym MCP client", daemon=True).start()

    def tools(self) -> list[types.Tool]:
        return self._wait(self._listed, self._settings.start_timeout, "starting")

    def call(self, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        self.tools()
        answer = concurrent.futures.Future[types.CallToolResult]()
        with contextlib.suppress(RuntimeError):  # the loop has closed, which the wait then reports
            self._loop.call_soon_threadsafe(self._calls.put_nowait, (name, arguments, answer))
        return self._wait(answer, self._settings.timeout, f"running '{name}'")

    def stop(self, reason: str = "was closed") -> None:
        """Starts to end the session, without waiting."""
        self._ending = self._ending or reason
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._stopping.set)

    def close(self, reason: str = "was closed") -> None:
        self.stop(reason)
        concurrent.futures.wait([self._ended], _CLOSE_SECONDS)

    def _wait[Result](self, answer: concurrent.futures.Future[Result], seconds: float, doing: str) -> Result:
        either: list[concurrent.futures.Future[Any]] = [answer, self._ended]
        if not concurrent.futures.wait(either, seconds, concurrent.futures.FIRST_COMPLETED).done:
            self.close(f"did not answer within {seconds:g} s")
        elif answer.done():
            return answer.result()
        error = self._ended.result() if self._ended.done() else ""
        message = f"{self._settings.label} {self._ending or 'failed'} while {doing}"
        if error and not self._ending:
            message += f": {clip(self._settings.redacted(error), _SHOWN_CHARACTERS)}{self._refusal}"
        if tail := self._settings.redacted(self._stderr.decode(errors="replace")).strip()[-_SHOWN_CHARACTERS:]:
            message += f". Its standard error ends with:\n{tail}"
        raise ServerError("".join(one if one.isprintable() or one == "\n" else " " for one in message))

    def _run(self) -> None:
        problem = ""
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._serve())
        except Exception as error:
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            problem = str(error) if isinstance(error, MCPError | ServerError) else f"{type(error).__name__}: {error}"
        finally:
            self._ended.set_result(problem)

    async def _serve(self) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._hold_session)
            await self._stopping.wait()
            tasks.cancel_scope.cancel()

    async def _hold_session(self) -> None:
        transport = self._over_stdio() if self._settings.url is None else self._over_http(self._settings.url)
        # The model reads a result as text, so whether it fits the tool's output schema does not matter.
        client = Client(transport, cache=None, validate_tool_results=False)
        async with client as self._client, anyio.create_task_group() as running:
            self._listed.set_result(await self._list_tools())
            while True:
                running.start_soon(self._call, *await self._calls.get())

    async def _list_tools(self) -> list[types.Tool]:
        tools: list[types.Tool] = []
        cursor = None
        for _ in range(MAX_TOOLS):
            page = await self._client.list_tools(cursor=cursor)
            tools += page.tools
            if len(tools) > MAX_TOOLS:
                break
            if not (cursor := page.next_cursor):
                return tools
        raise ServerError(f"its list of tools has over {MAX_TOOLS} entries or pages")

    async def _call(
        self, name: str, arguments: dict[str, Any], answer: concurrent.futures.Future[types.CallToolResult]
    ) -> None:
        try:
            answer.set_result(await self._client.call_tool(name, arguments))
        except MCPError as error:
            if error.code != types.INVALID_PARAMS:  # which is how many servers refuse the model's arguments
                raise
            answer.set_result(types.CallToolResult(content=[types.TextContent(text=error.message)], is_error=True))

    @contextlib.asynccontextmanager
    async def _over_stdio(self) -> AsyncIterator[Any]:
        settings = self._settings
        arguments = ["-I", "-S", _SUPERVISOR, str(MAX_RESPONSE_BYTES), str(settings.command), *settings.args]
        server = StdioServerParameters(command=sys.executable, args=arguments, env=settings.env, cwd=settings.cwd)
        reading, writing = os.pipe()
        os.set_blocking(reading, False)
        self._loop.add_reader(reading, self._read_stderr, reading)
        # A start that is cancelled halfway would kill only the supervisor, which may have started the server by then.
        with open(writing, "w") as errlog, anyio.CancelScope(shield=True) as starting:
            try:
                async with stdio_client(server, errlog) as streams:
                    starting.shield = False
                    yield streams
            finally:
                self._read_stderr(reading)
                self._loop.remove_reader(reading)
                os.close(reading)

    def _read_stderr(self, descriptor: int) -> None:
        with contextlib.suppress(BlockingIOError):
            self._stderr = (self._stderr + os.read(descriptor, _STDERR_BYTES))[-_STDERR_BYTES:]

    @contextlib.asynccontextmanager
    async def _over_http(self, url: str) -> AsyncIterator[Any]:
        client = httpx2.AsyncClient(
            headers={"Accept-Encoding": "identity", **self._settings.headers},  # so that a body's size is its true one
            verify=_ssl_context(),
            timeout=None,  # `_wait` keeps the deadlines
            trust_env=not is_loopback(check_url(url)),  # a proxy cannot reach this machine's loopback
            event_hooks={"response": [self._inspect]},
        )
        async with client, streamable_http_client(url, http_client=client, max_sse_event_size=MAX_RESPONSE_BYTES) as io:
            yield io

    async def _inspect(self, response: httpx2.Response) -> None:
        """Notes the status, which the SDK's errors leave out, and limits a body that is not a stream of events."""
        if response.request.method == "POST":
            self._refusal = f" (HTTP {response.status_code})" if response.is_error else ""
        if not response.headers.get("content-type", "").lower().startswith("text/event-stream"):
            response.stream = _LimitedBody(response.stream)


class _LimitedBody(httpx2.AsyncByteStream):
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._stream:
            if (size := size + len(chunk)) > MAX_RESPONSE_BYTES:
                raise ServerError(f"it sent a message of over {MAX_RESPONSE_BYTES >> 20} MiB")
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()
