"""An MCP server, written with the official SDK. As a program it speaks over stdio."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import anyio
from mcp import MCPError, types
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("trial", log_level="CRITICAL")


@server.tool()
def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


@server.tool()
def repeat(text: str, times: int = 1) -> str:
    return text * times


@server.tool()
def refuse(reason: str) -> str:
    raise ToolError(reason)


@server.tool()
def protocol_error(code: int) -> str:
    raise MCPError(code, "no such thing")


@server.tool()
def picture() -> types.CallToolResult:
    note = types.TextResourceContents(uri="file:///note", text="A note.")
    parts = [
        types.ImageContent(data="AAAA", mime_type="image/png"),
        types.EmbeddedResource(resource=note),
        types.EmbeddedResource(resource=types.BlobResourceContents(uri="file:///blob", blob="AAAA")),
        types.ResourceLink(name="more", uri="file:///more"),
    ]
    return types.CallToolResult(content=parts, structured_content={"width": 1})


@server.tool()
async def hang(file: str) -> str:
    Path(file).touch()
    await anyio.sleep_forever()
    return ""


@server.tool()
def die() -> str:
    print(f"the key {os.environ['KEY']} has expired", file=sys.stderr, flush=True)
    os._exit(3)


if __name__ == "__main__":
    # A hard case: it prints what is no message, ignores SIGTERM, and has a child in another session.
    print("Welcome!", flush=True)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)", sys.argv[1]], start_new_session=True)
    server.run()
