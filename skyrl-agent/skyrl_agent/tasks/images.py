"""Pulls, builds and inspects container images, through the command line of Docker or podman."""

import contextlib
import hashlib
import io
import json
import os
import subprocess
import tarfile
import tempfile
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import filelock

from skyrl_gym.error import SandboxError

SECONDS = 600.0  # for any command but a pull or a build
MAX_COPY_BYTES = 2**30


@dataclass(frozen=True)
class Engine:
    name: str  # docker or podman

    def pull(self, image: str, timeout: float) -> str:
        """Pulls an image unless it is here already, and returns its name."""
        with self._alone(image):
            if not self._has(image):
                registry, slash, _ = image.partition("/")
                is_full = slash and (registry == "localhost" or "." in registry or ":" in registry)
                self._call("pull", "--quiet", image if is_full else f"docker.io/{image}", timeout=timeout)
        return image

    def build(self, context: Path, timeout: float) -> str:
        """Builds a folder's Dockerfile, and returns the image's name. The image is kept until those files change."""
        digest = hashlib.sha256()
        for path in sorted(path for path in context.rglob("*") if path.is_file()):
            about = path.stat()
            digest.update(repr((str(path), about.st_size, about.st_mode, about.st_mtime_ns)).encode())
        with self._alone(image := f"localhost/skyrl-agent:{digest.hexdigest()[:32]}"):
            if not self._has(image):
                self._call("build", "--force-rm", f"--tag={image}", str(context), timeout=timeout)
        return image

    def config(self, image: str) -> dict[str, Any]:
        """The image's `User`, `WorkingDir`, `Entrypoint` and so on."""
        return json.loads(self._call("image", "inspect", "--format={{json .Config}}", "--", image)) or {}

    @contextlib.contextmanager
    def snapshot(self, container: str) -> Iterator[tuple[str, list[str]]]:
        """An image of a container's files as they are now, and the paths that differ from its own image."""
        image = f"localhost/skyrl-agent-snapshot:{uuid.uuid4().hex}"
        self._call("pause", container)  # or it could change a file between the two looks
        try:
            changes = [line[2:] for line in self._call("diff", container).split("\n") if line]
            self._call("commit", "--pause=false", container, image)
        finally:
            self._call("unpause", container)
        try:
            yield image, changes
        finally:
            self._call("rmi", "--force", image)

    @contextlib.contextmanager
    def unstarted(self, image: str) -> Iterator[str]:
        """A container to copy the image's files from."""
        container = self._call("create", "--pull=never", "--entrypoint=none", "--", image).strip()
        try:
            yield container
        finally:
            self._call("rm", "--force", container)

    def copy_out(self, container: str, path: str, folder: Path) -> Path | None:
        """Copies a file or folder into `folder`, and returns the copy. None if there is none, or it is over 1 GiB.

        Devices, and links that lead out of the copy, are left out.
        """
        command = [self.name, "cp", f"{container}:{path}", "-"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            assert process.stdout is not None
            archive = process.stdout.read(MAX_COPY_BYTES + 1)
            process.kill()
        if not archive or len(archive) > MAX_COPY_BYTES:
            return None
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            tar.extractall(folder, filter=_harmless)
            first = tar.getnames()[:1]  # a link's copy has the name of what it led to
        copy = folder / PurePosixPath(first[0].lstrip("/")).parts[0] if first else folder / "missing"
        return copy if copy.exists() else None

    def _has(self, image: str) -> bool:
        with contextlib.suppress(SandboxError):
            return bool(self._call("image", "inspect", "--format={{.Id}}", "--", image))
        return False

    def _alone(self, image: str) -> filelock.BaseFileLock:
        """A group's episodes all ask for an image at once, from several processes."""
        (folder := Path(tempfile.gettempdir(), f"skyrl-images-{os.getuid()}")).mkdir(mode=0o700, exist_ok=True)
        return filelock.FileLock(folder / hashlib.sha256(image.encode()).hexdigest())

    def _call(self, *arguments: str, timeout: float = SECONDS) -> str:
        doing = f"{self.name} {arguments[0]} {arguments[-1]}"
        try:
            done = subprocess.run(
                [self.name, *arguments],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=timeout,
            )
        except subprocess.TimeoutExpired:
            raise SandboxError(f"{doing} took more than {timeout:g} s") from None
        if done.returncode:
            raise SandboxError(f"{doing} failed: {(done.stdout + done.stderr).strip()[-1500:]}")
        return done.stdout


def _harmless(member: tarfile.TarInfo, folder: str) -> tarfile.TarInfo | None:
    with contextlib.suppress(tarfile.FilterError):
        return tarfile.data_filter(member, folder)
    return None
