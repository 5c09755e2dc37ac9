"""The SWE task class: gives the agent an issue and a repository, and grades the patch that it leaves."""

import collections
import fnmatch
import importlib.util
import json
import logging
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from skyrl_agent.config.section import Location, Seconds, Several
from skyrl_agent.runtime import Runtime
from skyrl_agent.tasks.base import Assignment, Grade, Task
from skyrl_agent.tasks.images import Engine
from skyrl_agent.tasks.swe_bench import workspace
from skyrl_agent.tasks.swe_bench.instance import Instance, Testing, Verdict, apply, changed_files
from skyrl_agent.tasks.swe_bench.metadata import add_metadata
from skyrl_gym.data import Row
from skyrl_gym.error import ConfigError, DataError
from skyrl_gym.records import fold, read_records
from skyrl_gym.sandbox import Session, SessionSettings

logger = logging.getLogger(__name__)

PULL_SECONDS = 3600.0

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

    checkout: Location | None = None  # unset: the instance's image. It may hold {instance_id}, {repo} and the like
    pull: bool = False  # an image that is not here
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
        if self.checkout is not None and self.pull:
            raise ConfigError("task.pull would have no effect, since task.checkout takes the place of the images")
        if self.checkout is None and sandbox.image is not None:
            raise ConfigError("sandbox.image would have no effect: without task.checkout, each instance has its own")

    def read_source(self, source: str) -> Iterator[tuple[str, dict[str, Any]]] | None:
        return None if source.startswith("generated:") else _with_issues(source)

    def check(self, row: Row) -> None:
        (instance := instance_of(row)).check(self._testing)
        if self.checkout is not None:
            if instance.needs_image:
                raise DataError(f"the tests of {instance.data_set} are in its images; unset task.checkout")
            workspace.check_checkout(_filled(self.checkout, instance), instance.base_commit)

    def runtime_key(self, row: Row) -> Hashable:
        return instance_of(row).instance_id

    def open(self, runtime: Runtime, row: Row) -> None:
        """Exports the clean copy of the repository that each episode's workspace is made from.

        No sandbox ever sees it.
        """
        if self.checkout is not None:
            runtime.state["pristine"] = pristine = self._exported(runtime, instance_of(row))
            runtime.state["commit"] = workspace.start_history(pristine)

    def set_up(self, runtime: Runtime, row: Row) -> Assignment:
        instance, folder = instance_of(row), None
        if self.checkout is not None:
            workspace.copy(runtime.state["pristine"], folder := runtime.new_folder())
        instance.hide_tests(session := self._opened(runtime, instance, folder))
        if folder is None or instance.changes_start:
            runtime.state["commit"] = workspace.replace_history(session)
        return Assignment(row.prompt, instruction=self.instruction)

    def collect(self, runtime: Runtime, row: Row, reply: str) -> str:
        return workspace.patch_since(runtime.workspace(), runtime.state["commit"])

    def grade(self, runtime: Runtime, row: Row, submission: str) -> Grade:
        if not submission:
            return Grade(0.0, False, {"changed_files": 0})
        instance, changed = instance_of(row), changed_files(submission)
        verdict = self._test(runtime, instance, submission)
        others = set(changed) - set(instance.test_files)
        if verdict.resolved and any(fnmatch.filter(others, pattern) for pattern in self.protected):
            verdict = self._test(runtime, instance, submission, self.protected)
        if verdict.resolved:
            self._faults[instance.instance_id] = None
        elif control := self._fault(runtime, instance):
            fault = f"{instance.instance_id} cannot be solved in this environment: {control}"
            return Grade(0.0, False, log=control.whole_log, fault=fault)
        metrics = {"changed_files": len(changed), **verdict.metrics}
        return Grade(float(verdict.resolved), verdict.resolved, metrics, verdict.whole_log)

    def try_out(self, runtime: Runtime, row: Row, solved: bool) -> Grade:
        """The gold patch is made in the agent's workspace and collected from there, as the agent's would be."""
        instance, patch = instance_of(row), ""
        if solved:
            if not instance.has_solution:
                raise DataError("the row has no gold patch to try")
            self.open(runtime, row)
            self.set_up(runtime, row)
            if not (applied := instance.solve(runtime.workspace())).ok:
                return Grade(0.0, False, fault=f"the gold patch does not apply: {applied.stderr[-500:]}")
            patch = self.collect(runtime, row, "")
        verdict = self._test(runtime, instance, patch)
        fault = f"the gold patch fails: {verdict}" if solved and not verdict.resolved else None
        return Grade(float(verdict.resolved), verdict.resolved, verdict.metrics, verdict.whole_log, fault)

    def reports(self, model: str, episodes: Sequence[tuple[Row, int, str | None]]) -> Mapping[str, str]:
        """Returns the patches as SWE-bench prediction files.

        The official format has one line for each instance, so each further sample has a file of its own.
        """
        files: dict[str, str] = collections.defaultdict(str)
        for row, sample, patch in episodes:
            line = {
                "instance_id": instance_of(row).instance_id,
                "model_name_or_path": model,
                "model_patch": patch or "",
            }
            files[f"predictions-{sample}.jsonl" if sample else "predictions.jsonl"] += json.dumps(line) + "\n"
        return files

    @property
    def _testing(self) -> Testing:
        return Testing(self.test_command, self.log_parser, in_image=self.checkout is None)

    @cached_property
    def _faults(self) -> dict[str, Verdict | None]:
        """For each instance that has been tried, the verdict that shows its environment to be broken, if one does."""
        return {}

    def _fault(self, runtime: Runtime, instance: Instance) -> Verdict | None:
        """A required test that did not pass is the patch's fault only if the gold patch can pass here."""
        if instance.instance_id not in self._faults:
            control = self._test(runtime, instance, None if instance.has_solution else "")
            broken = not control.resolved and (instance.has_solution or not control.seen)
            self._faults.setdefault(instance.instance_id, control if broken else None)
        return self._faults[instance.instance_id]

    def _test(self, runtime: Runtime, instance: Instance, patch: str | None, leave_out: Sequence[str] = ()) -> Verdict:
        """Runs the tests on a patch, or on the gold one for None, in a new sandbox.

        The patch's changes to the tests' own files are never applied, nor those that match a pattern in `leave_out`.
        """
        own = [re.sub(r"[][*?\\]", r"\\\g<0>", name) + end for name in instance.test_files for end in ("", "/*")]
        folder = None if self.checkout is None else self._exported(runtime, instance)
        with self._opened(runtime, instance, folder) as session:
            if patch != "":
                excluded = [f"--exclude={pattern}" for pattern in (*own, *leave_out)]
                applied = instance.solve(session) if patch is None else apply(session, patch, *excluded)
                if not applied.ok:
                    return Verdict(False, f"the patch does not apply: {applied.stderr}")
            return instance.test(session, self._testing, self.test_timeout, runtime.new_folder())

    def _opened(self, runtime: Runtime, instance: Instance, folder: Path | None) -> Session:
        environments = tuple(str(_filled(one, instance)) for one in runtime.sandbox.environments)
        if folder is not None:
            session = workspace.open_folder(runtime, folder, environments)
        else:
            if self.pull:
                Engine(runtime.sandbox.backend).pull(instance.official_image, PULL_SECONDS)
            session = workspace.open_image(runtime, instance.official_image, instance.prelude, environments)
        instance.prepare(session)
        return session

    def _exported(self, runtime: Runtime, instance: Instance) -> Path:
        checkout = _filled(str(self.checkout), instance)
        workspace.export(checkout, instance.base_commit, folder := runtime.new_folder())
        of_row = instance.version if re.fullmatch(r"\d+(\.\d+)*", instance.version) else "0.0.0"
        tagged = workspace.tagged_version(checkout, instance.base_commit) or ""
        add_metadata(folder, tagged if of_row == "0.0.0" and tagged or tagged.startswith(f"{of_row}.") else of_row)
        return folder


def instance_of(row: Row) -> Instance:
    """Reads a row as that of the data set whose columns it has."""
    from skyrl_agent.tasks.swe_bench import bench, r2e, smith  # they need the extra `swe`

    columns = {fold(name): value for name, value in row.extras.items() if value is not None}
    repo = str(columns.get("repo")).lower()
    if "expected_output_json" in columns:
        return r2e.R2EInstance.read(columns)
    if repo.startswith("swesmith/"):
        return smith.SmithInstance.read(columns)
    return (bench.GymInstance if repo in bench.GYM_COMMANDS else bench.BenchInstance).read(columns)


def _with_issues(source: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """The records that have an issue. Many of SWE-smith's have none, and R2E-Gym's are inside a tag."""
    left_out = 0
    for origin, record in read_records(source, ["problem_statement", "instance_id"]):
        if (text := record.get("problem_statement", "?")) is None or isinstance(text, str) and not text.strip():
            left_out += 1
            continue
        if "expected_output_json" in record and isinstance(text, str) and "[ISSUE]" in text:
            record["problem_statement"] = text.split("[ISSUE]", 1)[-1].rsplit("[/ISSUE]", 1)[0].strip()
        yield origin, record
    if left_out:
        logger.warning("%s: %d rows have no problem_statement, and are left out", source, left_out)


def _filled(place: str, instance: Instance) -> Path:
    names = {"instance_id": instance.instance_id, "repo": instance.repo, "name": instance.repo.partition("/")[2]}
    for name, value in (names | {"version": instance.version.replace("/", "_")}).items():
        place = place.replace(f"{{{name}}}", value)
    return Path(place).expanduser().absolute()
