"""Prepares the agent's sandbox with the repository at the base commit and no history, and collects its patch."""

import contextlib
import os
import re
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

from skyrl_agent.runtime import Runtime
from skyrl_gym.error import DataError, SandboxError
from skyrl_gym.sandbox import Session

WORKDIR = "/testbed"
GIT_SECONDS = 600
_NO_USER_SETTINGS = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
# A clone on a shared disk, or a folder in a container, may belong to another user.
_ANY_OWNER = {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "safe.directory", "GIT_CONFIG_VALUE_0": "*"}
_COMMIT = (
    "git config user.name agent && git config user.email agent@localhost && git config gc.auto 0"
    " && git commit -q --allow-empty --no-verify -m 'Base commit' && git rev-parse HEAD"
)
# Every file counts as big, so that git writes one pack and not a file for each.
_ADD = "git -c core.bigFileThreshold=1 -c pack.compression=1 add"
_NEW_HISTORY = f"git init -q && {_ADD} -A -f && {_COMMIT}"
_REPLACED_HISTORY = (
    "git ls-files -z -i -c --exclude-standard > /dev/shm/tracked && rm -rf .git && git init -q"
    f" && {_ADD} -A && xargs -0r git add -f -- < /dev/shm/tracked && rm /dev/shm/tracked && {_COMMIT}"
)


def export(checkout: Path, commit: str, to: Path) -> None:
    """Copies the files of a clone at `commit` into `to`. A folder that is not a clone is copied as it is."""
    if not (checkout / ".git").exists():
        copy(checkout, to)
        _on_host("find . -name .git -prune -exec rm -rf {} +", to)
        return
    # With an index of its own, so that the clone is not touched.
    index, git = to / ".git-index", f"git -c core.sparseCheckout=false -C {shlex.quote(str(checkout))}"
    prefix = shlex.quote(f"--prefix={to}/")
    _on_host(f"{git} read-tree {commit} && {git} checkout-index -a -f {prefix}", to, GIT_INDEX_FILE=str(index))
    index.unlink()


def tagged_version(checkout: Path, commit: str) -> str | None:
    """The version in the last tag before a clone's commit."""
    if (checkout / ".git").exists():
        with contextlib.suppress(SandboxError):
            found = re.search(r"\d+(\.\d+)+", _on_host(f"git describe --tags --abbrev=0 {commit}", checkout))
            return found and found[0]
    return None


def copy(folder: Path, to: Path) -> None:
    _on_host(f"cp -RP {shlex.quote(str(folder))}/. .", to)


def check_checkout(checkout: Path, commit: str) -> None:
    if not checkout.is_dir():
        raise DataError(f"task.checkout: there is no folder {checkout}")
    if (checkout / ".git").exists():
        try:
            _on_host(f"git cat-file -e {commit}^{{commit}}", checkout)
        except SandboxError as error:
            raise DataError(
                f"the clone {checkout} does not have the base commit {commit}; fetch it ({error})"
            ) from None


def start_history(folder: Path) -> str:
    """Makes `folder` a git repository with one commit, and returns that commit.

    It runs on the host, since no model has touched these files.
    """
    return _on_host(_NEW_HISTORY, folder).strip()


def replace_history(session: Session) -> str:
    """Replaces the git history in an image with one commit, and returns that commit.

    The image's own clone may hold commits later than the base commit.
    """
    return checked(session, _REPLACED_HISTORY, "replacing the image's git history").split()[-1]


def open_folder(runtime: Runtime, folder: Path, environments: Sequence[str]) -> Session:
    top = str(folder) if runtime.sandbox.backend == "none" else WORKDIR
    variables = {"PYTHONPATH": f"{top}:{top}/src", "PYTHONDONTWRITEBYTECODE": "1", **_ANY_OWNER}
    variables |= runtime.sandbox.variables
    return runtime.open_workspace(folder, WORKDIR, variables=variables, environments=environments)


def open_image(runtime: Runtime, image: str, prelude: str, environments: Sequence[str]) -> Session:
    prelude = f"{prelude}\n{runtime.sandbox.prelude}"
    return runtime.open_workspace(None, WORKDIR, image=image, prelude=prelude, environments=environments)


def patch_since(session: Session, commit: str) -> str:
    """Returns the agent's changes since `commit` as a patch.

    New files are included, unless they make it too large. An agent that has wrecked its repository submits nothing.
    """
    options = "--binary --no-color --no-ext-diff --no-textconv --no-renames --src-prefix=a/ --dst-prefix=b/"
    add = "git add -u; git add -A --ignore-errors -- . ':(exclude,glob)**/__pycache__/**'"
    result = session.run(f"rm -f .git/index.lock; {add}; git diff --cached {options} {commit}", timeout=GIT_SECONDS / 2)
    if result.limit:
        result = session.run(f"git diff --cached --diff-filter=a {options} {commit}", timeout=GIT_SECONDS / 2)
    if result.limit == "time":
        raise SandboxError(f"git took over {GIT_SECONDS / 2:g} s to collect the patch")
    return result.stdout if result.ok else ""


def checked(session: Session, command: str, what: str, stdin: str = "") -> str:
    if not (result := session.run(command, stdin=stdin, timeout=GIT_SECONDS)).ok:
        raise SandboxError(f"{what} failed: {result.limit or result.stderr.strip()[-500:]}")
    return result.stdout


def _on_host(command: str, folder: Path, **variables: str) -> str:
    environment = {"PATH": os.environ["PATH"], **_NO_USER_SETTINGS, **_ANY_OWNER, **variables}
    done = subprocess.run(
        ["bash", "-c", command],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=GIT_SECONDS,
    )
    if done.returncode:
        raise SandboxError(f"preparing the repository failed: {done.stderr.strip()[-500:]}")
    return done.stdout
