"""The guard that keeps the tests on this machine. Nothing here opens a socket to another: the attempts are only the
audit events that Python raises before it would."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

OFFLINE = Path(__file__).parents[1] / "scripts/offline"
HIDING = """
import contextlib, socket, sys
with contextlib.suppress(OSError):
    {}
    print("allowed".upper())
"""
EVENTS = {
    'sys.audit("socket.getaddrinfo", "prices.invalid", 443, 0, 0, 0)': "prices.invalid",
    'sys.audit("socket.getaddrinfo", "nothuggingface.co", 443, 0, 0, 0)': "nothuggingface.co",
    'sys.audit("socket.connect", socket.socket(), ("192.0.2.1", 80))': "192.0.2.1",
    'sys.audit("socket.sendto", socket.socket(type=socket.SOCK_DGRAM), ("192.0.2.1", 53))': "192.0.2.1",
    'sys.audit("socket.getaddrinfo", "huggingface.co", 443, 0, 0, 0)': None,
    'with socket.create_server(("127.0.0.1", 0)) as ours: socket.create_connection(ours.getsockname())': None,
}


@pytest.mark.parametrize("in_a_child", [False, True])
@pytest.mark.parametrize(("event", "host"), EVENTS.items())
def test_an_attempt_fails_its_test_even_if_the_error_is_hidden(tmp_path, event, host, in_a_child):
    code = HIDING.format(event)
    call = f"subprocess.run([sys.executable, '-c', {code!r}])" if in_a_child else f"exec({code!r})"
    (tmp_path / "test_it.py").write_text(f"import subprocess, sys\ndef test_it(): {call}")
    (tmp_path / "pytest.ini").write_text(f"[pytest]\npythonpath = {OFFLINE}\naddopts = -s -p pytest_offline")
    variables = {**os.environ, "PYTHONPATH": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert (done.returncode == 0) == ("ALLOWED" in done.stdout) == (host is None), done.stdout
    assert host is None or f"tried to reach {host}" in done.stdout
