"""Starts a Harbor task's containers: the agent's, and the one in which the tests run."""

import contextlib
import fnmatch
import shlex
import shutil
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

from harbor.environments.definition import should_upload_environment_dir
from harbor.models.task.artifacts import with_convention_entry
from harbor.models.task.config import HealthcheckConfig
from harbor.models.task.verifier_mode import VerifierEnvironmentDefinition
from harbor.utils.file_staging import selected_directory

from skyrl_agent.runtime import Runtime
from skyrl_agent.tasks.harbor.folder import Folder
from skyrl_agent.tasks.images import Engine
from skyrl_gym.error import SandboxError
from skyrl_gym.sandbox import Machine, Session

type Files = dict[str, Path | None]  # as `Machine` takes them


@dataclass(frozen=True)
class Containers:
    folder: Folder
    runtime: Runtime
    timeout_multiplier: float

    @property
    def engine(self) -> Engine:
        return Engine(self.runtime.sandbox.backend)

    def image(self, definition: VerifierEnvironmentDefinition) -> str:
        seconds = definition.config.build_timeout_sec * self.timeout_multiplier
        if definition.config.docker_image:
            return self.engine.pull(definition.config.docker_image, seconds)
        return self.engine.build(definition.directory, seconds)

    def for_agent(self, network: bool) -> Session:
        """Opens the runtime's workspace. It has neither the tests nor the solution."""
        return self._started(self.folder.for_agent, self.folder.config.agent.user, network, {})

    def separate(self, workspace: Session, network: bool) -> Session:
        """The verifier's own container, which gets only the artifacts of the agent's."""
        config, definition = self.folder.config, self.folder.separate
        assert definition is not None and workspace.container is not None
        for hook in config.verifier.collect:
            workspace.run(hook.command, timeout=hook.timeout_sec, user=_user(hook.user))
        files: Files = {}
        for artifact in with_convention_entry(config.artifacts, convention_source="/logs/artifacts"):
            path = str(PurePosixPath(workspace.workdir, artifact.source))
            if copy := self.engine.copy_out(workspace.container, path, self.runtime.new_folder()):
                for left_out in (one for pattern in artifact.exclude for one in list(copy.rglob(pattern))):
                    shutil.rmtree(left_out) if left_out.is_dir() else left_out.unlink(missing_ok=True)
                files[path] = copy
        return self._started(definition, config.verifier.user, network, files | self.test_files())

    @contextlib.contextmanager
    def beside(self, workspace: Session, network: bool, protected: Sequence[str]) -> Iterator[Session]:
        """A second container with a snapshot of the agent's files, out of the sight of what it left running.

        Unless it has a network of its own, it shares the agent's, so that the tests reach the servers there.
        """
        assert workspace.container is not None and workspace.settings.image is not None
        with self.engine.snapshot(workspace.container) as (image, changes):
            restored = self._restored(changes, workspace.settings.image, protected)
            joins = workspace.container if self.runtime.state["network"] or not network else True
            machine = Machine(self.tester(workspace), joins, self.folder.config.environment.cpus)
            settings = workspace.settings.model_copy(update={"image": image})
            with Session(
                settings, None, workspace.workdir, replace(machine, files=restored | self.test_files())
            ) as own:
                yield own

    def tester(self, workspace: Session) -> str:
        """The user who runs the tests, if they have no container of their own."""
        image_user = self.engine.config(str(workspace.settings.image)).get("User")
        return _user(self.folder.config.verifier.user) or image_user or "root"

    def test_files(self) -> Files:
        has_them = self.folder.separate and self.folder.separate.bundled_tests
        tests = {} if has_them else {"/tests": self.selected(self.folder.paths.tests_dir)}
        return {**tests, "/logs/verifier": self._open_folder()}

    def selected(self, folder: Path) -> Path:
        """A copy of the task's tests or solution, without what its .gitignore leaves out."""
        with selected_directory(self.folder.task.file_filter.select(folder)) as source:
            shutil.copytree(source, copy := self.runtime.new_folder() / folder.name)
        for script in copy.glob("*.sh"):
            script.chmod(0o755)
        return copy

    def _restored(self, changes: Sequence[str], image: str, protected: Sequence[str]) -> Files:
        """The image's own version of each protected path that has changed, or None where it has none."""
        paths = sorted({path for pattern in protected for path in fnmatch.filter(changes, pattern)})
        paths = [path for path in paths if not any(str(parent) in paths for parent in PurePosixPath(path).parents)]
        if not paths:
            return {}
        with self.engine.unstarted(image) as original:
            return {path: self.engine.copy_out(original, path, self.runtime.new_folder()) for path in paths}

    def _started(self, definition: VerifierEnvironmentDefinition, user: Any, network: bool, files: Files) -> Session:
        config, sandbox, image = definition.config, self.runtime.sandbox, self.image(definition)
        of_image = self.engine.config(image)
        workdir = config.workdir or of_image.get("WorkingDir") or "/"
        logs: Files = {f"/logs/{name}": self._open_folder() for name in ("agent", "artifacts", "verifier")}
        uploads = should_upload_environment_dir(definition.directory, docker_image=config.docker_image)
        if uploads and not definition.bundled_tests:
            files = {str(PurePosixPath(workdir, path.name)): path for path in definition.directory.iterdir()} | files
        machine = Machine(_user(user) or of_image.get("User") or "root", network, config.cpus, logs | files)
        memory = sandbox.memory_mb if "memory_mb" in sandbox.model_fields_set else config.memory_mb or sandbox.memory_mb
        variables = self.folder.variables(config.env) | sandbox.variables
        session = self.runtime.open_workspace(
            None, workdir, image=image, machine=machine, memory_mb=memory, variables=variables
        )
        if entrypoint := of_image.get("Entrypoint"):  # Harbor gives it this command, and it may start services
            command = shlex.join([*entrypoint, "sh", "-c", "sleep infinity"])
            session.run(f"set -m; {command} >/dev/null 2>&1 </dev/null &", user=of_image.get("User") or "root")
        if config.healthcheck:
            _wait_until_healthy(session, config.healthcheck)
        return session

    def _open_folder(self) -> Path:
        (folder := self.runtime.new_folder()).chmod(0o777)
        return folder


def _user(given: str | int | None) -> str | None:
    return None if given is None else str(given)


def _wait_until_healthy(session: Session, check: HealthcheckConfig) -> None:
    grace_ends, failures = time.monotonic() + check.start_period_sec, 0
    while not (result := session.run(check.command, timeout=check.timeout_sec)).ok:
        is_starting = time.monotonic() < grace_ends
        failures += not is_starting
        if failures >= check.retries:
            raise SandboxError(
                f"the task's health check fails: {result.limit or (result.stdout + result.stderr)[-500:]}"
            )
        time.sleep(check.start_interval_sec if is_starting else check.interval_sec)
