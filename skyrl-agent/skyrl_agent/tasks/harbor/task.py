"""The Harbor task class: the agent works in the task's image, and then its tests write the reward."""

import contextlib
import importlib.util
import json
import math
import shlex
import shutil
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field

from skyrl_agent.config.section import Several
from skyrl_agent.runtime import Runtime
from skyrl_agent.tasks.base import Assignment, Grade, Task
from skyrl_gym.data import Row
from skyrl_gym.error import ConfigError, DataError, SandboxError
from skyrl_gym.sandbox import ProcessResult, Session, SessionSettings

if TYPE_CHECKING:
    from skyrl_agent.tasks.harbor.containers import Containers
    from skyrl_agent.tasks.harbor.folder import Folder

SOLUTION_SECONDS = 3600.0  # for a task that sets no limit on its agent

_PROGRAMS = ("bash", "sh", "dash", "env", "pytest", "uv", "uvx")
_TEST_MACHINERY = (
    *(f"*/bin/{name}" for name in _PROGRAMS),
    *(f"*/sbin/{name}" for name in _PROGRAMS),
    *(f"*/{module}.py" for module in ("pytest", "sitecustomize", "usercustomize")),
    *(f"*-packages/{package}" for package in ("pytest", "_pytest", "pluggy")),
    *(f"/{name}" for name in ("conftest.py", "pytest.ini", "etc/ld.so.preload")),
)


class Harbor(Task):
    usual_agent: ClassVar[str] = "coding"
    grades_on_same_runtime: ClassVar[bool] = True

    allow_network: Literal["none", "tests", "all"] = "none"
    host_variables: Several[str] = ()  # that a task may read
    reward_key: str = "reward"  # in reward.json
    timeout_multiplier: Annotated[float, Field(gt=0)] = 1.0
    protected: Several[str] = _TEST_MACHINERY  # the tests get the image's own versions of these
    isolate_tests: bool = True  # without it they run among the agent's processes, as in Harbor's own runner

    @property
    def reads_workspace(self) -> bool:
        return True

    def require(self, sandbox: SessionSettings) -> None:
        if importlib.util.find_spec("harbor") is None:
            raise ConfigError("to use the task 'harbor', install skyrl-agent's extra 'harbor'")
        if not sandbox.in_container:
            raise ConfigError("Harbor tasks run in images; set sandbox.backend to docker or podman")
        if sandbox.image is not None:
            raise ConfigError("sandbox.image would have no effect, since each Harbor task has its own")

    def read_source(self, source: str) -> Iterable[tuple[str, dict[str, Any]]] | None:
        from skyrl_agent.tasks.harbor.folder import records_under

        return records_under(folder) if (folder := Path(source).expanduser()).is_dir() else None

    def check(self, row: Row) -> None:
        (folder := self._folder(row)).check()
        self._has_network(folder, for_tests=False)
        self._has_network(folder, for_tests=True)

    def set_up(self, runtime: Runtime, row: Row) -> Assignment:
        if not shutil.which(runtime.sandbox.backend):
            raise SandboxError(f"{runtime.sandbox.backend} is not installed")
        containers = self._containers(runtime, row)
        folder, runtime.state["network"] = containers.folder, self._has_network(containers.folder, for_tests=False)
        if folder.separate:  # a build that fails should not cost an episode
            containers.image(folder.separate)
        containers.for_agent(runtime.state["network"])
        seconds = folder.config.agent.timeout_sec
        return Assignment(row.prompt, max_seconds=seconds and seconds * self.timeout_multiplier)

    def grade(self, runtime: Runtime, row: Row, submission: str) -> Grade:
        """Tests that give no reward are the agent's fault, and a 0, if they do give one when it has done nothing."""
        if not (grade := self._verify(runtime, row)).fault:
            return grade
        if (name := row.extras["task_dir"]) not in self._gives_reward:
            self.set_up(runtime, row)
            self._gives_reward[name] = not self._verify(runtime, row).fault
        return Grade(0.0, False, log=f"{grade.log}\n{grade.fault}") if self._gives_reward[name] else grade

    def try_out(self, runtime: Runtime, row: Row, solved: bool) -> Grade:
        assignment, log = self.set_up(runtime, row), ""
        if solved:
            folder, workspace = self._folder(row), runtime.workspace()
            if not folder.paths.solve_path.is_file():
                raise DataError("the task has no solution/solve.sh to try")
            workspace.put("/solution", self._containers(runtime, row).selected(folder.paths.solution_dir))
            variables = {"DEBIAN_FRONTEND": "noninteractive", **folder.variables(folder.config.solution.env)}
            seconds = assignment.max_seconds or SOLUTION_SECONDS
            # In the persistent shell, so that the servers which it starts stay up.
            log = workspace.shell(_with(variables, "/solution/solve.sh"), timeout=seconds).stdout
        grade = self._verify(runtime, row)
        return Grade(grade.reward, grade.success, grade.metrics, log + grade.log, grade.fault)

    @cached_property
    def _gives_reward(self) -> dict[str, bool]:
        """For each task that has been tried untouched, whether its tests wrote a reward."""
        return {}

    def _verify(self, runtime: Runtime, row: Row) -> Grade:
        containers = self._containers(runtime, row)
        verifier = containers.folder.config.verifier
        command = _with(containers.folder.variables(verifier.env), "/tests/test.sh")
        with contextlib.ExitStack() as held:
            try:
                session, user = held.enter_context(self._for_tests(containers))
            except SandboxError as error:
                return Grade(0.0, False, fault=f"the tests cannot start: {error}")
            ran = session.run(f"{command} 2>&1", timeout=verifier.timeout_sec * self.timeout_multiplier, user=user)
            return self._graded(session, ran)

    @contextlib.contextmanager
    def _for_tests(self, containers: "Containers") -> Iterator[tuple[Session, str | None]]:
        """The session to run the tests in, and their user if that is not the session's own."""
        workspace, network = containers.runtime.workspace(), self._has_network(containers.folder, for_tests=True)
        if containers.folder.separate:
            yield containers.separate(workspace, network), None
        elif self.isolate_tests:
            with containers.beside(workspace, network, self.protected) as session:
                yield session, None
        else:
            for path, source in containers.test_files().items():
                workspace.put(path, source)
            yield workspace, containers.tester(workspace)

    def _graded(self, session: Session, ran: ProcessResult) -> Grade:
        log = ran.stdout.encode(errors="replace").decode()
        if ran.limit:
            return Grade(0.0, False, log=log, fault=f"the tests passed their limit on {ran.limit}")
        read = (
            'for name in json txt; do file=/logs/verifier/reward.$name; [ -e $file ] && echo "$(<$file)" && exit; done'
        )
        if not (written := session.run(read, user="root")).ok:
            return Grade(0.0, False, log=log, fault=f"the tests wrote no reward. Their log ends: {log[-500:]}")
        if (rewards := _rewards(written.stdout, self.reward_key)) is None:
            problem = f"the reward file holds no number for '{self.reward_key}': {written.stdout.strip()[:200]!r}"
            return Grade(0.0, False, log=log, fault=problem)
        reward = rewards.pop(self.reward_key)
        return Grade(reward, reward >= 1, {f"reward_{name}": value for name, value in rewards.items()}, log)

    def _has_network(self, folder: "Folder", *, for_tests: bool) -> bool:
        allowed = self.allow_network == "all" or for_tests and self.allow_network == "tests"
        if allowed and for_tests and self.allow_network == "tests" and not (self.isolate_tests or folder.separate):
            raise DataError("tests that are not isolated have the agent's network; set task.allow_network to all")
        return allowed and folder.wants_network(for_tests=for_tests)

    def _folder(self, row: Row) -> "Folder":
        from skyrl_agent.tasks.harbor.folder import Folder

        return Folder(row, self.host_variables)

    def _containers(self, runtime: Runtime, row: Row) -> "Containers":
        from skyrl_agent.tasks.harbor.containers import Containers

        return Containers(self._folder(row), runtime, self.timeout_multiplier)


def _with(variables: Mapping[str, str], script: str) -> str:
    exports = "".join(f"export {shlex.quote(f'{name}={value}')}; " for name, value in variables.items())
    return f"({exports}[ -x {script} ] || chmod +x {script}; {script})"


def _rewards(text: str, key: str) -> dict[str, float] | None:
    """Reads reward.txt or reward.json. A lone number, named or not, is the reward."""
    try:
        given = json.loads(text) if text.lstrip().startswith("{") else {key: text}
        rewards = {name: float(value) for name, value in given.items()}
    except (ValueError, TypeError, OverflowError, RecursionError):
        return None
    if len(rewards) == 1 and key == Harbor.model_fields["reward_key"].default:
        rewards = {key: rewards.popitem()[1]}
    return rewards if key in rewards and all(map(math.isfinite, rewards.values())) else None
