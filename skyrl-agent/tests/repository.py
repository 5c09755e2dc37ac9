"""A small repository with a fault, its later fix, and the SWE-bench row between the two."""

import json
import subprocess

from scripted import call

FIX = call("replace", path="sums.py", old="a - b", new="a + b")
TESTS = """import unittest
from sums import add

class Sums(unittest.TestCase):
    def test_zero(self):
        assert add(1, 0) == 1
"""


def git(folder, *arguments):
    who = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgSign=false"]
    return subprocess.run(["git", *who, *arguments], cwd=folder, check=True, capture_output=True, text=True).stdout


def commit(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    git(folder, "add", "-A")
    git(folder, "commit", "-m", "change")
    return git(folder, "rev-parse", "HEAD").strip()


def make_instance(folder):
    folder.mkdir()
    git(folder, "init")
    base = commit(
        folder, {"sums.py": "def add(a, b):\n    return a - b\n", "tests/__init__.py": "", "tests/test_sums.py": TESTS}
    )
    more = "\n    def test_add(self):\n        assert add(2, 3) == 5\n"
    commit(folder, {"sums.py": "def add(a, b):\n    return a + b\n", "tests/test_sums.py": TESTS + more})
    return {
        "instance_id": "us__sums-1",
        "repo": "us/sums",
        "base_commit": base,
        "problem_statement": "add subtracts.",
        "patch": git(folder, "diff", base, "--", "sums.py"),
        "test_patch": git(folder, "diff", base, "--", "tests"),
        "FAIL_TO_PASS": json.dumps(["test_add (tests.test_sums.Sums)"]),
        "PASS_TO_PASS": json.dumps(["test_zero (tests.test_sums.Sums)"]),
    }
