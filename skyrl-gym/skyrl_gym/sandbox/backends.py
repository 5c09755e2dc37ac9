"""Builds the command that starts Python in each kind of sandbox."""

import functools
import itertools
import os
import re
import subprocess
import sys
import sysconfig
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from skyrl_gym.sandbox.seccomp import system_call_filter

WORKSPACE_BYTES = 64 * 2**20
SESSION_SCRATCH_BYTES = 512 * 2**20
VARIABLES = {
    "PATH": "/usr/local/bin:/usr/bin:/bin",
    "HOME": "/tmp",
    "PYTHONHASHSEED": "0",  # the order of a set is the same in every run
    "PYTHONUTF8": "1",
    "MALLOC_ARENA_MAX": "1",  # each arena would take 64 MiB of the address space
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
}
# The kernel counts processes by user, so runs at the same time take different ids, from a range no system assigns.
_FIRST_USER, _USERS = 60600, 500
_runs = itertools.count(os.getpid() * 97)

_OURS = "/.skyrl"  # in a session's container; an image may have any ordinary name in use
_FILE_RIGHTS = ("CHOWN", "DAC_OVERRIDE", "FOWNER")
_SYSTEM_RIGHTS = ("FSETID", "KILL", "NET_BIND_SERVICE", "SETGID", "SETUID", "SYS_CHROOT", "AUDIT_WRITE")


@dataclass(frozen=True)
class Machine:
    """Makes a session's container a system to administer: it may change users, install packages and run services."""

    user: str = "root"  # that commands run as: a name or an id, and if you like a colon and a group
    network: bool | str = False  # or the name of another session's container, whose network it joins
    cpus: float | None = None
    files: Mapping[str, Path | None] = field(default_factory=dict)  # as for `Session.put`, before any command runs


@dataclass
class Launch:
    python: list[str]  # the command, up to the interpreter's own arguments
    code_folder: str = "/code"  # as the sandbox sees it
    uid: int = 0  # for the supervisor to give the code; 0 leaves it as it is
    variables: dict[str, str] | None = None  # of the command; None: ours
    descriptors: list[int] = field(default_factory=list)
    removal: list[str] | None = None  # ends a sandbox that outlives its command
    container: str | None = None  # its name


def _user() -> int:
    return _FIRST_USER + next(_runs) % _USERS


def _interpreter() -> str:
    return os.path.realpath(sys.executable)


def _library() -> str:
    """The folder of the standard library and of libpython, which a Python that was moved finds only if told."""
    return os.path.dirname(os.path.realpath(sysconfig.get_path("stdlib")))


def bubblewrap(
    folder: Path, packages: Sequence[str], mounts: Sequence[str] = (), scratch_bytes: int = WORKSPACE_BYTES
) -> Launch:
    (folder / "filter").write_bytes(system_call_filter())
    seccomp = os.open(folder / "filter", os.O_RDONLY)
    command = ["bwrap", "--die-with-parent", "--new-session", "--as-pid-1", "--seccomp", str(seccomp), "--clearenv"]
    command += ["--unshare-ipc", "--unshare-pid", "--unshare-net", "--unshare-uts", "--unshare-cgroup-try"]
    command += ["--hostname", "sandbox", "--cap-drop", "ALL"]
    is_root = os.getuid() == 0
    if is_root:  # a user namespace would map root alone, and leave the code no other user to become
        command += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID", "--cap-add", "CAP_KILL"]
    else:
        command += ["--unshare-user"]
    command += ["--proc", "/proc", "--dev", "/dev"]
    for scratch in ("/tmp", "/dev/shm"):
        command += ["--perms", "1777", "--size", str(scratch_bytes), "--tmpfs", scratch]
    # Not all of /usr or of Python's prefix: /usr/src/app or a conda folder may hold the user's files.
    shown = ["/usr/bin", "/usr/lib", "/usr/lib64", "/bin", "/lib", "/lib64", "/etc/ld.so.cache"]
    for path in dict.fromkeys([*shown, _library(), _interpreter(), *packages]):
        if os.path.exists(path):
            for parent in reversed(Path(path).parents[:-1]):
                command += ["--dir", str(parent)]  # readable, whatever it is outside
            command += ["--ro-bind", path, path]
    command += [*mounts, "--ro-bind", str(folder / "code"), "/code", "--remount-ro", "/dev", "--remount-ro", "/"]
    for name, value in {**VARIABLES, "LD_LIBRARY_PATH": _library()}.items():
        command += ["--setenv", name, value]
    command += ["--chdir", "/tmp", _interpreter()]
    return Launch(command, uid=_user() if is_root else 0, variables={"PATH": os.environ["PATH"]}, descriptors=[seccomp])


def lasting_bubblewrap(folder: Path, shown: Sequence[str], workspace: Path, workdir: str) -> Launch:
    """Builds a session's bubblewrap command, with a folder to write in and what shell programs need beyond Python."""
    system = ["/etc/alternatives", "/usr/libexec", "/usr/share/git-core", "/usr/share/zoneinfo"]
    launch = bubblewrap(folder, [*system, *shown], ["--bind", str(workspace), workdir], SESSION_SCRATCH_BYTES)
    if launch.uid:
        os.chown(workspace, launch.uid, launch.uid)
        for parent, folders, files in os.walk(workspace):
            for name in (*folders, *files):
                os.lchown(os.path.join(parent, name), launch.uid, launch.uid)
    return launch


def container(engine: str, folder: Path, packages: Sequence[str], image: str, memory: int, processes: int) -> Launch:
    options = ["--read-only", f"--user={_user()}", f"--tmpfs=/tmp:size={WORKSPACE_BYTES},mode=1777", "--workdir=/tmp"]
    options += ["--network=none", "--security-opt=no-new-privileges", f"--volume={folder / 'code'}:/code:ro,z"]
    options += [f"--volume={path}:{path}:ro" for path in packages]
    options += [f"--env={name}={value}" for name, value in VARIABLES.items()]
    return _container(engine, options, image, ["python3"], memory, processes + 8)


def lasting_container(
    engine: str, folder: Path, volumes: Sequence[str], image: str, memory: int, processes: int, machine: Machine | None
) -> Launch:
    """Builds a session's container command, which keeps the image's variables and lets its files change."""
    python, mounts = _lent_python()
    options = [f"--volume={volume}" for volume in (*volumes, *mounts, f"{folder / 'code'}:{_OURS}/code:ro,z")]
    options += [f"--cap-add={name}" for name in (*_FILE_RIGHTS, *(_SYSTEM_RIGHTS if machine else ()))]
    if machine is None:
        options += ["--network=none", "--security-opt=no-new-privileges"]
    else:
        network = f"container:{machine.network}" if isinstance(machine.network, str) else "none"
        options += ["--user=0:0", *([] if machine.network is True else [f"--network={network}"])]
        options += [f"--cpus={machine.cpus}"] if machine.cpus else []
    launch = _container(engine, options, image, python, memory, processes + 32)
    launch.code_folder = f"{_OURS}/code"
    return launch


@functools.cache
def _lent_python() -> tuple[list[str], list[str]]:
    """The command and the volumes that run this machine's Python in any image, with its own loader and libraries.

    Only a Linux machine has one to lend. Elsewhere the image needs its own.
    """
    if sys.platform != "linux":
        return ["python3"], []
    stdlib, python = Path(sysconfig.get_path("stdlib")).resolve(), f"{_OURS}/python/bin/python"
    linked = ["ldd", _interpreter(), *map(str, stdlib.glob("lib-dynload/*.so"))]
    variables = {"PATH": os.environ["PATH"], "LD_LIBRARY_PATH": _library()}
    listed = subprocess.run(linked, capture_output=True, text=True, env=variables, timeout=60).stdout
    libraries = {os.path.basename(path): path for path in re.findall(r"(/\S+) \(0x", listed)}
    mounts = [f"{os.path.realpath(path)}:{_OURS}/libraries/{name}:ro" for name, path in libraries.items()]
    mounts += [f"{_interpreter()}:{python}:ro", f"{stdlib}:{_OURS}/python/{sys.platlibdir}/{stdlib.name}:ro"]
    loaders = [f"{_OURS}/libraries/{name}" for name in libraries if name.startswith(("ld-", "ld64"))]
    loading = [loaders[0], "--library-path", f"{_OURS}/libraries"] if loaders else []
    return [*loading, python, "-E", "-X", "utf8"], mounts


def _container(
    engine: str, options: Sequence[str], image: str, python: Sequence[str], memory: int, processes: int
) -> Launch:
    name = f"skyrl-gym-{uuid.uuid4().hex}"
    total = memory + 4 * WORKSPACE_BYTES  # the supervisor, which can say what happened, acts before the kernel
    command = [engine, "run", "--rm", "--interactive", "--name", name, "--pull=never", "--log-driver=none"]
    command += ["--cap-drop=ALL", *options, f"--shm-size={WORKSPACE_BYTES}"]
    command += [f"--memory={total}", f"--memory-swap={total}", f"--pids-limit={processes}"]
    command += ["--ulimit=nofile=1024:1024", "--ulimit=nproc=4096:4096"]  # their defaults exceed some hosts' limits
    # Both engines would pass on the user's proxy settings, which can hold a password.
    if engine == "podman":
        command += ["--http-proxy=false", "--read-only-tmpfs=false"]
    else:
        proxies = [f"{kind}_proxy" for kind in ("http", "https", "ftp", "all", "no")]
        command += [f"--env={spelling}=" for proxy in proxies for spelling in (proxy, proxy.upper())]
    command += [f"--entrypoint={python[0]}", image, *python[1:]]
    return Launch(command, removal=[engine, "rm", "--force", name], container=name)


def unconfined(folder: Path) -> Launch:
    variables = {**VARIABLES, "HOME": str(folder), "LD_LIBRARY_PATH": _library()}
    return Launch([_interpreter()], code_folder=str(folder / "code"), variables=variables)
