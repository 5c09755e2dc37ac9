"""The SWE-bench task class: gives the agent an issue and a repository, and grades the patch that it leaves."""

import collections
import fnmatch
import importlib.util
import json
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from skyrl_agent.config.section import Location, Seconds, Several
from skyrl_agent.runtime import Runtime
from skyrl_agent.tasks.base import Assignment, Grade, Task
from skyrl_agent.tasks.swe_bench import workspace
from skyrl_agent.tasks.swe_bench.instance import Instance
from skyrl_gym.data import Row
from skyrl_gym.error import ConfigError, GradingError
from skyrl_gym.sandbox import Session, SessionSettings

if TYPE_CHECKING:
    from skyrl_agent.tasks.swe_bench.testing import Verdict

_TEST_MACHINERY = (
    "tests/*",
    "testing/*",
    "*/tests/*",
    "*conftest.py",
    "*customize.py",
    "*pytest.ini",
    "tox.ini",
    "bin/test",
    "test/*",
    "pyproject.toml",
    "setup.cfg",
    *(f"{module}{end}" for module in ("pytest", "unittest", "src/unittest") for end in (".py", "/*")),
    "*customize/*",
    "*-info/entry_points.txt",
)


class SweBench(Task):
    usual_agent: ClassVar[str] = "coding"
    usual_columns: ClassVar[Mapping[str, str]] = {"prompt": "problem_statement"}

    checkout: Location | None = None  # unset: the instance's image. It may hold {instance_id}, {repo} and {name}
    test_command: str | None = None  # the test patch's files are added to it
    log_parser: str | None = None
    test_timeout: Seconds = 1800.0
    protected: Several[str] = _TEST_MACHINERY  # a patch must also pass without its changes to these
    instruction: str = "Resolve the issue by changing the repository in the current folder. Leave its tests alone."

    @property
    def reads_workspace(self) -> bool:
        return True

    def require(self, sandbox: SessionSettings) -> None:
        if importlib.util.find_spec("swebench") is None:
            raise ConfigError("to use the task 'swe_bench', install skyrl-agent's extra 'swe'")
        if self.checkout is None and not sandbox.in_container:
            raise ConfigError(
                "swe_bench needs task.checkout, or sandbox.backend docker or podman for the official images"
            )
        if self.checkout is None and sandbox.image is not None:
            raise ConfigError("sandbox.image would have no effect: without task.checkout, each instance has its own")

    def check(self, row: Row) -> None:
        from skyrl_agent.tasks.swe_bench.testing import parser_for

        parser_for(instance := Instance.of(row), self.log_parser)
        if self.checkout is not None:
            workspace.check_checkout(self._checkout(instance), instance.base_commit)

    def runtime_key(self, row: Row) -> Hashable:
        return Instance.of(row).instance_id

    def open(self, runtime: Runtime, row: Row) -> None:
        """Exports the clean copy of the repository that each episode's workspace is made from.

        No sandbox ever sees it.
        """
        if self.checkout is not None:
            runtime.state["pristine"] = pristine = self._exported(runtime, Instance.of(row))
            runtime.state["commit"] = workspace.start_history(pristine)

    def set_up(self, runtime: Runtime, row: Row) -> Assignment:
        if self.checkout is None:
            session = workspace.open_image(runtime, Instance.of(row).official_image)
            runtime.state["commit"] = workspace.replace_history(session)
        else:
            workspace.copy(runtime.state["pristine"], folder := runtime.new_folder())
            workspace.open_folder(runtime, folder)
        return Assignment(row.prompt, instruction=self.instruction)

    def collect(self, runtime: Runtime, row: Row, reply: str) -> str:
        return workspace.patch_since(runtime.workspace(), runtime.state["commit"])

    def grade(self, runtime: Runtime, row: Row, submission: str) -> Grade:
        from skyrl_agent.tasks.swe_bench.testing import changed_files

        if not submission:
            return Grade(0.0, False, {"changed_files": 0})
        instance, changed = Instance.of(row), changed_files(submission)
        verdict = self._test(runtime, instance, submission)
        others = set(changed) - set(instance.test_files)
        if verdict.resolved and any(fnmatch.filter(others, pattern) for pattern in self.protected):
            verdict = self._test(runtime, instance, submission, self.protected)
        if verdict.resolved:
            self._faults[instance.instance_id] = None
        else:
            self._check_environment(runtime, instance)
        return Grade(float(verdict.resolved), verdict.resolved, {"changed_files": len(changed), **verdict.metrics})

    def reports(self, model: str, episodes: Sequence[tuple[Row, int, str | None]]) -> Mapping[str, str]:
        """Returns the patches as SWE-bench prediction files.

        The official format has one line for each instance, so each further sample has a file of its own.
        """
        files: dict[str, str] = collections.defaultdict(str)
        for row, sample, patch in episodes:
            line = {
                "instance_id": Instance.of(row).instance_id,
                "model_name_or_path": model,
                "model_patch": patch or "",
            }
            files[f"predictions-{sample}.jsonl" if sample else "predictions.jsonl"] += json.dumps(line) + "\n"
        return files

    @cached_property
    def _faults(self) -> dict[str, str | None]:
        """Caches what is wrong with each instance's environment that has been tried; None if it works."""
        return {}

    def _check_environment(self, runtime: Runtime, instance: Instance) -> None:
        """Raises `GradingError` if the instance cannot be solved in this environment.

        It is called when a required test did not pass, which is the patch's fault only if the gold patch can pass here.
        """
        if instance.instance_id not in self._faults:
            control = self._test(runtime, instance, instance.patch or "")
            found = f"the log shows {control.seen:.0%} of its required tests, and ends: {control.log[-500:]}"
            broken = not control.resolved and (instance.patch or not control.seen)
            self._faults.setdefault(instance.instance_id, found if broken else None)
        if fault := self._faults[instance.instance_id]:
            raise GradingError(f"{instance.instance_id} cannot be solved in this environment: {fault}")

    def _test(self, runtime: Runtime, instance: Instance, patch: str, leave_out: Sequence[str] = ()) -> "Verdict":
        from skyrl_agent.tasks.swe_bench.testing import Trial, parser_for

        official = self.checkout is None and self.test_command is None and instance.eval_script
        command = None if official else self.test_command or instance.usual_command
        trial = Trial(instance, parser_for(instance, self.log_parser), command, self.test_timeout)
        with self._fresh(runtime, instance) as session:
            return trial.run(session, patch, leave_out, runtime.new_folder())

    def _fresh(self, runtime: Runtime, instance: Instance) -> Session:
        if self.checkout is None:
            return workspace.open_image(runtime, instance.official_image)
        return workspace.open_folder(runtime, self._exported(runtime, instance))

    def _exported(self, runtime: Runtime, instance: Instance) -> Path:
        workspace.export(self._checkout(instance), instance.base_commit, folder := runtime.new_folder())
        return folder

    def _checkout(self, instance: Instance) -> Path:
        names = {"instance_id": instance.instance_id, "repo": instance.repo, "name": instance.repo.partition("/")[2]}
        place = str(self.checkout)
        for name, value in names.items():
            place = place.replace(f"{{{name}}}", value)
        return Path(place).expanduser().absolute()
