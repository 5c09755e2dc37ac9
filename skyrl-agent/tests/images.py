"""Container images made of this machine's programs, so that no registry is needed."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import uuid
from pathlib import Path

PROGRAMS = "bash sh git cat ls rm ln mv cp mkdir mktemp xargs dirname wc sleep chmod id grep env sort cut tail"


def wanted(member):
    return None if re.search(r"/(site-packages|test|idlelib|config-[^/]*)$|\.opt-\d\.pyc$", member.name) else member


@contextlib.contextmanager
def image_of_host(scratch, files=None, python=False, programs=""):
    """`files` maps paths in the image to this machine's. With `python`, it has that as python3."""
    files = {f"usr/bin/{name}": shutil.which(name) for name in f"{PROGRAMS} {programs}".split()} | (files or {})
    interpreter, stdlib = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib")).resolve()
    linked = [path for name, path in files.items() if name.startswith("usr/bin")]
    linked += [interpreter, *stdlib.glob("lib-dynload/*.so")] if python else []
    libraries = re.findall(r"(/\S+) \(0x", subprocess.run(["ldd", *linked], capture_output=True, text=True).stdout)
    (scratch / "tmp").mkdir()
    (scratch / "tmp").chmod(0o1777)
    with tarfile.open(scratch / "image.tar", "w", dereference=True) as tar:
        for path in {*libraries, *([interpreter, stdlib] if python else [])}:
            tar.add(os.path.normpath(path), filter=wanted)
        for name, path in {**files, "tmp": scratch / "tmp"}.items():
            tar.add(path, name)
        for name, target in ({"bin": "usr/bin"} | ({"usr/local/bin/python3": interpreter} if python else {})).items():
            link = tarfile.TarInfo(name)
            link.type, link.linkname = tarfile.SYMTYPE, str(target)
            tar.addfile(link)
    image = f"localhost/skyrl-agent-test-{uuid.uuid4().hex}"
    subprocess.run(["podman", "import", "--quiet", scratch / "image.tar", image], check=True)
    yield image
    subprocess.run(["podman", "rmi", image], check=True)  # it refuses while a container is left
