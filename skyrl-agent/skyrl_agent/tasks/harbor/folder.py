"""Reads Harbor's task folders with the `harbor` package, and refuses what cannot be run as it asks."""

import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from harbor.models.task.config import NetworkMode, TaskOS
from harbor.models.task.task import Task, strip_canary
from harbor.models.task.verifier_mode import VerifierEnvironmentDefinition, resolve_verifier_environment_definition
from harbor.utils.env import is_env_template, resolve_embedded_env_vars

from skyrl_gym.data import Row
from skyrl_gym.error import DataError


def records_under(folder: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """A row for each task in or below a folder."""
    for parent, folders, files in os.walk(folder.absolute()):
        folders[:] = [] if "task.toml" in files else sorted(name for name in folders if not name.startswith("."))
        if "task.toml" in files:
            path = Path(parent, "instruction.md")
            text = strip_canary(path.read_text("utf-8-sig", "replace")) if path.is_file() else ""
            # A task without an instruction is refused with its row, so that `check` can go on with the others.
            yield parent, {"prompt": text.strip() or "(no instruction)", "task_dir": parent}


class Folder:
    def __init__(self, row: Row, host_variables: Collection[str]) -> None:
        if not isinstance(path := row.extras.get("task_dir"), str):
            raise DataError("a Harbor row needs the column 'task_dir'; or give a folder of tasks as the data")
        try:
            self.task = Task(Path(path).expanduser())
            self.config, self.paths = self.task.config, self.task.paths
            self.separate = resolve_verifier_environment_definition(self.config, self.paths)
        except (OSError, ValueError, RuntimeError) as error:
            raise DataError(f"harbor cannot read the task: {error}") from None
        self._host_variables = host_variables

    @property
    def for_agent(self) -> VerifierEnvironmentDefinition:
        """The agent's environment, in the form that Harbor has for a separate verifier's."""
        return VerifierEnvironmentDefinition(self.config.environment, self.paths.environment_dir, False)

    def check(self) -> None:
        if self.task.has_steps:
            raise DataError("tasks with several steps are not supported")
        if not self.task.instruction.strip():
            raise DataError("instruction.md is empty")
        for definition in filter(None, (self.for_agent, self.separate)):
            config, folder = definition.config, definition.directory
            needs = {
                "several containers (docker-compose.yaml)": (folder / "docker-compose.yaml").exists(),
                "Windows": config.os != TaskOS.LINUX,
                "a GPU or TPU": config.gpus or config.tpu,
                "MCP servers of its own": config.mcp_servers,
            }
            if lacking := next(filter(needs.get, needs), None):
                raise DataError(f"the task needs {lacking}, which is not supported")
            if not config.docker_image and not (folder / "Dockerfile").is_file():
                raise DataError(f"the task has no docker_image, and there is no {folder / 'Dockerfile'}")
            self.variables(config.env)
        self.variables(self.config.verifier.env)

    def wants_network(self, *, for_tests: bool) -> bool:
        """Whether the task itself lets its agent, or its tests, use the network."""
        phase = self.config.verifier if for_tests else self.config.agent
        environment = self.separate.config if for_tests and self.separate else self.config.environment
        if (mode := phase.network_mode or environment.network_mode) == NetworkMode.ALLOWLIST:
            raise DataError("the task allows only some hosts, which cannot be enforced; unset task.allow_network")
        return mode == NetworkMode.PUBLIC

    def variables(self, written: Mapping[str, str]) -> dict[str, str]:
        """Fills in each `${NAME}`. A task gets only those of this machine's variables that the user has listed."""

        def value_of(name: str) -> str | None:
            return os.environ.get(name) if name in self._host_variables else None

        try:
            return {
                key: resolve_embedded_env_vars(text, value_of) if is_env_template(text) else text
                for key, text in written.items()
            }
        except ValueError as error:
            raise DataError(f"{error} for the task; set it, and list it in task.host_variables") from None
