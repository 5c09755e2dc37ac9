import socket
import subprocess
import sys

import psutil
import pytest
from processes import alive, until

from skyrl_train.placement.launcher import Child, Command, free_port

STUBBORN = ["sh", "-c", "trap '' TERM; sleep 600 & sleep 600"]


def sleepers(pid):
    family = psutil.Process(pid).children(recursive=True)
    return family if sum(each.name() == "sleep" for each in family) == 2 else None


def test_a_child_gets_its_files_and_its_end_is_told(tmp_path):
    script = "import os, sys; print(open(sys.argv[1]).read(), os.environ['AT'], {1: 2}); sys.exit(3)"
    command = Command(["{python}", "-c", script, "{folder}/a/b"], {"AT": "http://{host}:{port}"}, {"a/b": "{port}"})
    (tmp_path / "engine-0.log").write_text("of an earlier run\n")
    child = Child("engine 0", command, "127.0.0.1", tmp_path, {})
    told = until(child.ended)
    child.stop()
    assert told.startswith("engine 0 exited with status 3") and told.endswith(f":\n{{port}} {child.url} {{1: 2}}")


def test_a_child_finds_the_programs_of_its_own_environment(tmp_path):
    (tmp_path / "python").symlink_to(sys.executable)
    (tmp_path / "ninja").symlink_to(sys.executable)
    words = [str(tmp_path / "python"), "-c", "import shutil; print(shutil.which('ninja'), bool(shutil.which('sh')))"]
    child = Child("engine 0", Command(words), "127.0.0.1", None, {})
    told = until(child.ended)
    child.stop()
    assert told.endswith(f"{tmp_path / 'ninja'} True")


def test_a_free_port_is_none_that_the_kernel_hands_out_and_none_in_use(monkeypatch):
    assert all(free_port("127.0.0.1") < 32_768 for _ in range(50))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setattr("skyrl_train.placement.launcher.PORTS", [port := taken.getsockname()[1]])
        assert free_port("127.0.0.1") != port


def test_stopping_ends_all_that_it_started(monkeypatch):
    monkeypatch.setattr("skyrl_train.placement.launcher.GRACE_SECONDS", 0.2)
    child = Child("a", Command(STUBBORN), "127.0.0.1", None, {})
    family = until(lambda: sleepers(child.pid))
    child.stop()
    assert until(lambda: not alive(family), 30) and "killed by SIGKILL" in child.ended()


@pytest.mark.parametrize("signal", [9, 15])
def test_it_does_not_outlive_a_killed_parent(signal, tmp_path):
    script = "from skyrl_train.placement.launcher import *; "
    script += f"child = Child('a', Command({STUBBORN}), '127.0.0.1', None, {{}}); input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, env={"TMPDIR": tmp_path}) as parent:
        family = until(lambda: sleepers(parent.pid))
        parent.send_signal(signal)
    assert until(lambda: not alive(family), 30)
