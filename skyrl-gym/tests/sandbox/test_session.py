import socket
import sys
import threading
import uuid

import pytest
from processes import eventually, running

from skyrl_gym.error import SandboxError
from skyrl_gym.sandbox import Session, SessionSettings


@pytest.fixture
def session(tmp_path):
    (folder := tmp_path / "work").mkdir()
    (folder / "given").write_bytes(b"caf\xe9\r\n")
    with Session(SessionSettings(memory_mb=200, max_processes=16, max_output_bytes=10_000), folder) as opened:
        yield opened


def test_the_shell_keeps_its_state_and_files_keep_their_bytes(session, tmp_path):
    assert session.shell("mkdir sub && cd sub && x=7; f() { echo f$1; }").ok
    assert session.shell("f $x; pwd; echo e >&2").stdout == "f7\n/workspace/sub\ne\n"
    assert session.run("cat > copy", stdin=session.run("cat given").stdout).ok
    assert (tmp_path / "work/copy").read_bytes() == b"caf\xe9\r\n"


@pytest.mark.parametrize("command", ["echo 'open", "cat", "if then", "exec >/dev/null; exit 3", "set -e; false", "\0"])
def test_no_command_wedges_the_shell(session, command):
    session.shell("cd /tmp")
    assert session.shell(command).limit is None
    assert session.shell("pwd").stdout == "/tmp\n"


@pytest.mark.parametrize("how", ["run", "shell"])
@pytest.mark.parametrize(
    "command, seconds, limit",
    [
        ("sleep 1000", 0.2, "time"),
        ("yes", 60, "output"),
        ("for i in $(seq 20); do sleep 1000 & done; wait", 60, "processes"),
        ("head -c 300M /dev/zero | (tail -c 290M; sleep 1000) | sleep 1000", 60, "memory"),
    ],
)
def test_a_limit_ends_the_command_and_not_the_session(session, how, command, seconds, limit):
    assert getattr(session, how)(command, timeout=seconds).limit == limit
    assert getattr(session, how)("echo alive").stdout == "alive\n"


def test_a_limit_that_a_job_passes_between_commands_is_reported_once(session):
    assert session.limit_passed() is None
    session.shell("(sleep 0.2; for i in $(seq 20); do sleep 1000 & done) &")
    seen = []
    assert eventually(lambda: seen.append(session.limit_passed()) or any(seen))
    assert [limit for limit in seen if limit] == ["processes"] and session.limit_passed() is None


def test_only_the_folder_and_the_environments_are_there(tmp_path):
    (tmp_path / "secret").write_text("x")
    (tmp_path / "work").mkdir()
    with Session(SessionSettings(environments=[sys.prefix], variables={"A": "b"}), tmp_path / "work") as session:
        assert session.run("python -c 'import pytest, sys; print(sys.prefix)'; echo $A").stdout == f"{sys.prefix}\nb\n"
        assert not session.run(f"cat {tmp_path}/secret").ok
        assert not session.run(f"touch {sys.prefix}/new").ok


def test_only_a_forwarded_socket_can_be_reached(session):
    path, port = session.forward()
    with socket.socket(socket.AF_UNIX) as served, socket.create_server(("127.0.0.1", 0)) as other:
        served.bind(str(path))
        served.listen()

        def greet():
            with served.accept()[0] as connection:
                connection.sendall(b"hello")

        threading.Thread(target=greet, daemon=True).start()
        assert session.run(f"cat </dev/tcp/127.0.0.1/{port}").stdout == "hello"
        assert not session.run(f"cat </dev/tcp/127.0.0.1/{other.getsockname()[1]}").ok


def test_closing_ends_a_command_under_way_and_what_was_left_running(session):
    mark = f"86400.{uuid.uuid4().int % 10**12}"
    session.shell(f"setsid sleep {mark} &")
    assert eventually(lambda: running(mark, "cmdline"))
    threading.Timer(0.2, session.close).start()
    with pytest.raises(SandboxError, match="has ended"):
        while True:
            session.shell(f"sleep {mark}", timeout=1000)
    session.close()
    assert not running(mark, "cmdline")


def test_a_session_outlives_the_thread_that_made_it(tmp_path):
    made = []
    (thread := threading.Thread(target=lambda: made.append(Session(SessionSettings(), tmp_path)))).start()
    thread.join()
    with made[0] as session:
        assert session.run("sleep 0.2; echo here").stdout == "here\n"


def test_what_is_missing_is_named(tmp_path):
    with pytest.raises(SandboxError, match="there is no folder /no/such"):
        Session(SessionSettings(environments=["/no/such"]), tmp_path)
    with pytest.raises(SandboxError, match="needs a folder"):
        Session(SessionSettings(), None)
