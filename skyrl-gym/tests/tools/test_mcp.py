"""Episodes call real MCP servers, and leave no process behind."""

import asyncio
import contextlib
import json
import os
import runpy
import signal
import socket
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import uvicorn
from doc_blocks import code
from mcp import types
from mcp.server import Server
from processes import eventually, running
from scripted import WITH_TOOLS, play, truth

from skyrl_gym.data import to_row
from skyrl_gym.envs import EnvSpec
from skyrl_gym.envs.tool_env import ToolEnv, ToolSettings
from skyrl_gym.error import ConfigError, DataError, ServerError
from skyrl_gym.isolation import Workers
from skyrl_gym.rollout import env_thread
from skyrl_gym.tools import MCPToolGroup
from skyrl_gym.tools.core import ToolFailure

pytestmark = pytest.mark.timeout(180)

SERVER = str(Path(__file__).with_name("mcp_server.py"))
SECRET = "sk-7c1f9e"  # pragma: allowlist secret

# Only `step` gets the short deadline, since a loaded machine may take any time to start a server.
IMPATIENT = """
from skyrl_gym.rollout import env_thread

watched = env_thread.watched
env_thread.watched = lambda complaint, seconds: watched(complaint, 0.5 if ".step" in complaint else seconds)
"""


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


@pytest.fixture
def assistant(tmp_path):
    """The docs' environment."""
    (file := tmp_path / "assistant.py").write_text(code("docs/writing-environments.md#mcp-servers", "python"))
    return f"{file}:Assistant"


@pytest.fixture
def mark():
    """A word in the command line of each of a server's processes."""
    yield (word := uuid.uuid4().hex)
    for pid in running(word, "cmdline"):
        os.kill(pid, signal.SIGKILL)


def stdio(mark, **settings):
    return {"command": sys.executable, "args": [SERVER, mark], "start_timeout": 150, "timeout": 150, **settings}


@contextlib.contextmanager
def serving(app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
        (thread := threading.Thread(target=server.run, args=([listener],), daemon=True)).start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def url():
    with serving(runpy.run_path(SERVER)["server"].streamable_http_app()) as address:
        yield address


@pytest.fixture
def group(url):
    with contextlib.closing(MCPToolGroup(url=url)) as made:
        yield made


@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_an_episode_calls_a_server(transport, assistant, mark, url):
    server = (stdio(mark) if transport == "stdio" else {"url": url}) | {"tools": ["add", "refuse"]}
    replies = [call("add", a=20, b=22), "<refuse>not today</refuse>", call("die"), "42"]
    arguments = {"env_config": {"server": server}, "extras": truth(42), "template": WITH_TOOLS}
    trajectory = await play(assistant, *replies, **arguments)
    assert (trajectory.failure, trajectory.reward) == (None, 1)
    assert [message["content"] for message in trajectory.messages[2::2]] == [
        "42",
        "<result>Error executing tool refuse: not today</result>",
        "Error: there is no tool 'die'; there are ['add', 'refuse']",
    ]
    assert trajectory.metrics == {"tool_calls": 3, "tool_errors": 2}
    add = trajectory.tools[0]["function"]
    assert (add["description"], add["parameters"]["required"]) == ("Adds two numbers.", ["a", "b"])
    assert not running(mark, "cmdline")


@pytest.mark.parametrize("in_worker", [False, True])
async def test_an_episode_that_times_out_leaves_no_process(in_worker, assistant, mark, tmp_path, monkeypatch):
    monkeypatch.setattr(env_thread, "watched", env_thread.watched)  # to have it put back
    with open(assistant.rpartition(":")[0], "a") as file:
        file.write(IMPATIENT)
    arguments = {"env_config": {"server": stdio(mark)}, "extras": truth(1)}
    with Workers() if in_worker else contextlib.nullcontext():
        trajectory = await play(assistant, call("hang", file=str(tmp_path / "called")), **arguments)
        assert trajectory.failure.kind == "timeout" and "step did not return" in trajectory.failure.message
        assert not running(mark, "cmdline")


async def test_a_killed_worker_leaves_no_process(assistant, mark, tmp_path):
    called = tmp_path / "called"
    with Workers():
        arguments = {"env_config": {"server": stdio(mark)}, "extras": truth(1)}
        episode = asyncio.create_task(play(assistant, call("hang", file=str(called)), **arguments))
        assert await asyncio.to_thread(eventually, called.exists)
        pids = running(mark, "cmdline")
        parents = {int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1]) for pid in pids}
        (worker,) = parents - {*pids}
        assert len(pids) == 3 and worker != os.getpid()
        os.kill(worker, signal.SIGKILL)
        assert "killed by SIGKILL" in (await episode).failure.message
    assert eventually(lambda: not running(mark, "cmdline"))


async def test_a_dead_server_fails_the_episode_with_its_last_words(assistant, mark, monkeypatch):
    monkeypatch.setenv("TRIAL_KEY", SECRET)
    settings = {"server": stdio(mark, env={"KEY": "${TRIAL_KEY}"})}
    failure = (await play(assistant, call("die"), env_config=settings, extras=truth(1))).failure
    assert failure.kind == "environment" and "failed while running 'die'" in failure.message
    assert failure.message.endswith("the key *** has expired\n[exit status 3]")
    assert not running(mark, "cmdline")


@pytest.mark.parametrize(
    ("script", "seconds", "words"),
    [
        ("trap '' TERM; sh -c 'sleep 600; :' $0; :", 0.2, "did not answer within 0.2 s while starting"),
        ("sleep 600; :", 1e-6, "did not answer within 1e-06 s while starting"),
        ("echo no such module >&2; exit 1", 150, "no such module\n[exit status 1]"),
        ("head -c 17000000 /dev/zero", 150, "a message of over 16 MiB"),
    ],
)
def test_a_program_that_is_no_server(script, seconds, words, mark):
    with pytest.raises(ServerError) as raised:
        MCPToolGroup(command="sh", args=["-c", script, mark], start_timeout=seconds).get_tool_names()
    assert words in str(raised.value) and not running(mark, "cmdline")


def test_checking_rows_starts_no_server(tmp_path):
    class Touching(ToolEnv):
        settings_class = ToolSettings

        @classmethod
        def make_tools(cls, settings, truth):
            return [MCPToolGroup(command="touch", args=["started"], cwd=tmp_path)]

    EnvSpec("touching", Touching).check_row({}, truth(1))
    assert not (tmp_path / "started").exists()
    with pytest.raises(ServerError):
        Touching({}, truth(1)).get_tool_schemas()
    assert (tmp_path / "started").exists()


async def test_a_row_cannot_name_a_command(assistant, url, tmp_path):
    server = {"command": "touch", "args": [str(tmp_path / "started")]}
    with pytest.raises(DataError, match="Data cannot name code"):
        to_row({"prompt": "Go.", "env_class": "skyrl_gym.tools:MCPToolGroup", **server}, {}, "row 1")
    extras = truth(1, **server, server=server, env_config={"server": server})
    assert (await play(assistant, "1", env_config={"server": {"url": url}}, extras=extras)).reward == 1
    assert not (tmp_path / "started").exists()


def test_results_are_text(group):
    assert group.execute_tool("add", 1, b=2) == "3"
    assert group.call_as_model("repeat", {"text": 7, "times": "3"}) == "777"
    assert group.call_as_model("repeat", {"text": ""}) == "(The tool returned nothing.)"
    assert "[10000 characters left out]" in group.call_as_model("repeat", {"text": "x", "times": 20_000})
    assert group.call_as_model("picture", {}).splitlines() == [
        "[image/png, not shown]",
        "A note.",
        "[binary resource file:///blob, not shown]",
        "[resource more: file:///more]",
        '{"width": 1}',
    ]


def test_the_models_mistakes_are_tool_failures(group):
    for name, arguments, words in [
        ("absent", {}, "there is no tool 'absent'"),
        ("add", {"a": 1}, "b: Field required"),
        ("add", {"a": 1, "b": "two"}, "valid integer"),
        ("add", {"a": 1, "b": "NaN"}, "finite numbers"),
        ("add", {"a": 1, "b": "[" * 300 + "]" * 300}, "nested more than 50"),
        ("repeat", {"text": "\ud800"}, "valid Unicode"),
        ("repeat", {"text": "x" * 2**20}, "over 1048576 bytes"),
        ("protocol_error", {"code": types.INVALID_PARAMS}, "no such thing"),
    ]:
        result = group.call_as_model(name, arguments)
        assert isinstance(result, ToolFailure) and words in result


def test_a_group_connects_anew_after_a_servers_fault(group):
    with pytest.raises(ServerError, match="failed while running 'protocol_error': no such thing"):
        group.call_as_model("protocol_error", {"code": types.INTERNAL_ERROR})
    with pytest.raises(ServerError, match="over 16 MiB"):
        group.call_as_model("repeat", {"text": "x", "times": 2**23 + 1})
    assert group.execute_tool("add", 1, 2) == "3"


def test_a_call_has_a_timeout(url, tmp_path):
    with pytest.raises(ServerError, match="did not answer within 0.1 s while running 'hang'"):
        MCPToolGroup(url=url, timeout=0.1).execute_tool("hang", str(tmp_path / "called"))


def test_closing_ends_a_running_call(url, tmp_path):
    group, called = MCPToolGroup(url=url, timeout=1000), tmp_path / "called"
    with ThreadPoolExecutor() as pool:
        hanging = pool.submit(group.execute_tool, "hang", str(called))
        assert eventually(called.exists)
        group.close()
        assert "was closed while running 'hang'" in str(hanging.exception())
    group.close()
    with pytest.raises(ServerError, match="was closed"):
        group.execute_tool("add", 1, 2)


@pytest.mark.parametrize("pages", [3, 10**9])
def test_a_list_of_tools_in_pages(pages):
    async def list_tools(context, params):
        page = int(params.cursor or 0)
        tools = [types.Tool(name=f"tool_{page}_{one}", input_schema={"type": "object"}) for one in range(200)]
        return types.ListToolsResult(tools=tools, next_cursor=str(page + 1) if page + 1 < pages else None)

    app = Server("pages", on_list_tools=list_tools).streamable_http_app()
    with serving(app) as address, contextlib.closing(MCPToolGroup(url=address)) as group:
        if pages == 3:
            assert group.get_tool_names()[::200] == ["tool_0_0", "tool_1_0", "tool_2_0"]
        else:
            with pytest.raises(ServerError, match="over 1000 entries"):
                group.get_tool_names()


def test_headers_are_sent_and_never_shown(serve):
    def refuse(path, headers, body):
        error = {"code": -32000, "message": f"{headers['Authorization'].split()[1]} is no key for {path}"}
        return 401, {"jsonrpc": "2.0", "id": body["id"], "error": error}

    group = MCPToolGroup(url=f"{serve(refuse)}/mcp?key=hunter2", headers={"Authorization": f"Bearer {SECRET}"})
    with pytest.raises(ServerError, match="HTTP 401") as raised:
        group.get_tool_names()
    assert SECRET not in str(raised.value) and "hunter2" not in str(raised.value)


def test_a_tools_failure_hides_secrets(url):
    with contextlib.closing(MCPToolGroup(url=url, headers={"Authorization": f"Bearer {SECRET}"})) as group:
        assert group.execute_tool("refuse", f"{SECRET} is old").endswith("*** is old")


def test_an_allowed_tool_must_exist(url):
    group = MCPToolGroup(url=url, tools=["ad"])
    with contextlib.closing(group), pytest.raises(ConfigError, match=r"has no tool 'ad'; it has \['add'"):
        group.get_tool_schemas()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({}, "one of 'command'"),
        ({"command": "sh", "url": "http://127.0.0.1"}, "not both"),
        ({"command": f"sh --key {SECRET}"}, "its arguments go in 'args'"),
        ({"command": "sh", "args": "-c"}, "'args'"),
        ({"command": "sh", "cwd": "/no/such/folder"}, "no folder /no/such/folder"),
        ({"command": "sh", "env": {"KEY": [SECRET]}}, "'env.KEY'"),
        ({"command": "sh", "env": {"KEY": "${NEVER_SET}"}}, "NEVER_SET, which is not set"),
        ({"command": "sh", "headers": {"Key": SECRET}}, "takes no 'headers'"),
        ({"command": "sh", "timeout": 0}, "'timeout'"),
        ({"url": f"127.0.0.1?key={SECRET}"}, "http://host:port/path"),
        ({"url": "http://127.0.0.1", "headers": {"Key": f"{SECRET}\n"}}, "printable ASCII"),
    ],
)
def test_bad_settings(settings, words):
    with pytest.raises(ConfigError, match=words) as raised:
        MCPToolGroup(**settings)
    assert SECRET not in str(raised.value)
