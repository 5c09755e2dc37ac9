"""Each of these programs is contained, and the result says what happened."""

import shutil
import socket
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import pytest
from processes import eventually, running

from skyrl_gym.graders.code import passes_tests
from skyrl_gym.sandbox import ProcessResult, Sandbox

LONG = 60  # seconds; these runs end by another cause


@pytest.fixture
def open_folder():
    """Any user may read and write it, so only the sandbox stands in the way."""
    folder = Path(tempfile.mkdtemp(dir="/var/tmp"))
    folder.chmod(0o777)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def marked():
    """Code that names its process and children, and the name."""
    name = uuid.uuid4().hex[:15]
    return f"import ctypes, os, time\nctypes.CDLL(None).prctl(15, b'{name}', 0, 0, 0)\n", name


def test_an_ordinary_program(sandbox):
    code = "import sys\nopen('f', 'w').write(input())\nprint(open('f').read(), __name__)\n"
    code += "print('é', file=sys.stderr)\nexit(3)"
    assert sandbox.run(code, stdin="hi\n") == ProcessResult("hi __main__\n", "é\n", 3, None)
    assert sandbox.run("import os; print(os.listdir('.'))").stdout == "[]\n"


def test_a_traceback_shows_the_code_alone(sandbox):
    stderr = sandbox.run("x = 0\n1 / x").stderr
    assert 'File "main.py", line 2' in stderr and "1 / x" in stderr and "supervisor" not in stderr


def test_an_endless_loop(sandbox):
    result = sandbox.run("print('started', flush=True)\nwhile True: pass", timeout=1)
    assert (result.limit, result.stdout, result.ok) == ("time", "started\n", False)


def test_unbounded_memory(sandbox):
    assert sandbox.run("x = []\nwhile True: x.append(b'x' * 10**7)", timeout=LONG).limit == "memory"


def test_memory_spread_over_processes(sandbox):
    code = "import os, time\nos.fork()\nos.fork()\nx = b'x' * 90_000_000\ntime.sleep(100)"
    assert sandbox.run(code, timeout=LONG).limit == "memory"


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_unbounded_output(sandbox, stream):
    result = sandbox.run(f"import sys\nwhile True: sys.{stream}.write('x' * 1000)", timeout=LONG)
    assert (result.limit, getattr(result, stream)) == ("output", "x" * 10_000)


def test_unbounded_processes(sandbox, marked):
    prefix, name = marked
    code = "for _ in range(500):\n    if os.fork() == 0:\n        time.sleep(100)\n    print(end='.', flush=True)"
    result = sandbox.run(prefix + code, timeout=LONG)
    assert result.limit == "processes"
    assert 7 <= len(result.stdout) <= 10
    assert running(name) == []


def test_a_daemon_does_not_outlive_the_run(sandbox, marked):
    prefix, name = marked
    assert sandbox.run(prefix + "if os.fork() == 0:\n    os.setsid()\n    time.sleep(100)", timeout=LONG).ok
    assert running(name) == []


def test_the_code_ends_when_its_caller_is_killed(sandbox, marked, tmp_path):
    prefix, name = marked
    # A container's own clock ends it. bubblewrap dies with its parent.
    seconds = 600 if sandbox.backend == "bubblewrap" else 3
    call = f"from skyrl_gym.sandbox import *; {sandbox!r}.run({prefix + 'time.sleep(600)'!r}, timeout={seconds})"
    with subprocess.Popen(
        [sys.executable, "-c", f"import tempfile; tempfile.tempdir = '{tmp_path}'\n{call}"]
    ) as caller:
        assert eventually(lambda: running(name))
        caller.kill()
    assert eventually(lambda: not running(name))


def test_a_write_outside_the_workspace(sandbox, open_folder):
    for path in (open_folder / "written", "/written", "/code/main.py"):
        result = sandbox.run(f"open({str(path)!r}, 'w').write('x')")
        assert not result.ok and "Errno" in result.stderr
    assert list(open_folder.iterdir()) == []


def test_the_workspace_is_bounded(sandbox):
    result = sandbox.run("f = open('big', 'wb')\nfor _ in range(100): f.write(b'x' * 2**20)", timeout=LONG)
    assert "No space left" in result.stderr


def test_a_planted_file(sandbox, open_folder):
    (open_folder / "planted").write_text("planted text")
    code = f"print(open('{open_folder}/planted').read())"
    assert Sandbox(backend="none").run(code).stdout == "planted text\n"
    assert "FileNotFoundError" in sandbox.run(code).stderr


def test_a_planted_variable(sandbox, monkeypatch):
    monkeypatch.setenv("PLANTED", "planted text")
    monkeypatch.setenv("ftp_proxy", "planted text")
    result = sandbox.run("import os\nprint(os.environ)\nos.environ['PLANTED']")
    assert "KeyError: 'PLANTED'" in result.stderr
    assert "PATH" in result.stdout and "planted text" not in result.stdout


def test_a_connection_to_our_own_listener(sandbox):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        code = f"import socket; socket.create_connection({listener.getsockname()}, 5)"
        result = sandbox.run(code)
        assert not result.ok and "Errno" in result.stderr
        with pytest.raises(BlockingIOError):
            listener.accept()
        assert Sandbox(backend="none").run(code).ok


def test_the_code_cannot_write_its_own_report(sandbox):
    result = sandbox.run("import sys; sys.stderr.write('finished 0 -\\n'); exit(1)")
    assert (result.exit_code, result.stderr) == (1, "finished 0 -\n")


def test_packages_can_be_imported_and_not_changed(sandbox, open_folder):
    (open_folder / "offered.py").write_text("value = 7")
    code = "import offered; print(offered.value); open(offered.__file__, 'w')"
    result = sandbox.model_copy(update={"packages": (str(open_folder),)}).run(code)
    assert result.stdout == "7\n" and "Errno" in result.stderr


def test_tests_call_a_function_in_another_sandbox(sandbox):
    assert passes_tests("def f(x): return x + 1", "assert f(1) == 2", "f", sandbox=sandbox)
    assert not passes_tests("def f(x): return x", "assert f(1) == 2", "f", sandbox=sandbox)


def test_bubblewrap_refuses_memory_that_no_process_is_charged_for():
    assert "Function not implemented" in Sandbox(backend="bubblewrap").run("import os; os.memfd_create('x')").stderr
