"""SWE-bench in an image, under podman. The image is made from this machine's programs, so no registry is needed."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

import pytest
from repository import FIX, git, make_instance
from scripted import call, observations, play

pytestmark = pytest.mark.integrations

PROGRAMS = "bash git cat ls rm mkdir mktemp xargs dirname wc"


def wanted(member):
    return None if re.search(r"/(site-packages|test|idlelib|config-[^/]*)$|\.opt-\d\.pyc$", member.name) else member


@pytest.fixture(scope="module")
def row(tmp_path_factory):
    """In the form of the hub's newer rows. The image's clone has the later commit too."""
    folder = tmp_path_factory.mktemp("image")
    row = make_instance(clone := folder / "testbed")
    git(clone, "checkout", "--detach", row["base_commit"])
    python, stdlib = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib")).resolve()
    programs = {f"usr/bin/{name}": shutil.which(name) for name in PROGRAMS.split()}
    ldd = ["ldd", python, *programs.values(), *stdlib.glob("lib-dynload/*.so")]
    libraries = re.findall(r"(/\S+) \(0x", subprocess.run(ldd, capture_output=True, text=True).stdout)
    (folder / "tmp").mkdir()
    with tarfile.open(folder / "image.tar", "w", dereference=True) as tar:
        for path in {python, stdlib, *libraries}:
            tar.add(os.path.normpath(path), filter=wanted)
        for name, path in {**programs, "testbed": clone, "tmp": folder / "tmp"}.items():
            tar.add(path, name)
        link = tarfile.TarInfo("usr/local/bin/python3")
        link.type, link.linkname = tarfile.SYMTYPE, str(python)
        tar.addfile(link)
    image = f"localhost/skyrl-agent-test-{os.getpid()}"
    subprocess.run(["podman", "import", "--quiet", folder / "image.tar", image], check=True)
    script = [
        "#!/bin/bash\nset -uxo pipefail\ncd /testbed",
        f"git checkout {row['base_commit']} tests/test_sums.py",
        f"git apply -v - <<'END'\n{row['test_patch']}END",
        ": '>>>>> Start Test Output'\npython3 -m unittest -v tests.test_sums\n: '>>>>> End Test Output'",
    ]
    yield {**row, "image": image, "log_parser": "parse_log_django", "eval_script": "\n".join(script)}
    subprocess.run(["podman", "rmi", image], check=True)  # it refuses while a container is left


TASK = {"task": "swe_bench", "sandbox": {"backend": "podman"}}


async def test_the_fix_scores_1_and_the_later_history_is_gone(row):
    result = await play(TASK, call("bash", command="git log --all --oneline | wc -l"), FIX, "Done.", row=row)
    assert result.reward == 1, result.trajectory.failure
    assert (observations(result)[0], result.submission) == ("1", row["patch"])


async def test_a_wrong_edit_scores_0(row):
    result = await play(TASK, call("replace", path="sums.py", old="a - b", new="a"), "Done.", row=row)
    assert (result.reward, result.trajectory.metrics["pass_to_pass"]) == (0, 1)


async def test_a_missing_image_is_a_failure(row):
    result = await play(TASK, "Done.", row={**row, "image": "localhost/not-pulled"})
    assert result.reward is None and "not-pulled" in result.trajectory.failure.message
