"""SWE-smith's rows. The `swesmith` package knows each repository's image, test command and log.

An image holds the healthy repository. A row's `patch` is the bug, and the gold patch is its reverse.
"""

import functools
import os
import shlex
import sys
import types
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import Field, field_validator
from swebench.harness import constants

from skyrl_agent.tasks.swe_bench.bench import CONDA
from skyrl_agent.tasks.swe_bench.instance import Image, Instance, Testing, Tests, Verdict, apply, judged, run_script
from skyrl_agent.tasks.swe_bench.workspace import checked
from skyrl_gym.error import DataError, GradingError, SandboxError
from skyrl_gym.sandbox import ProcessResult, Session


@functools.cache
def _swesmith() -> Any:
    """Imports swesmith, which was written for swebench 4, after giving swebench 5 the names that it has dropped."""
    dropped = {"DOCKER_USER": "root", "DOCKER_WORKDIR": "/testbed"}
    for name, value in (dropped | {"KEY_INSTANCE_ID": "instance_id", "KEY_PREDICTION": "model_patch"}).items():
        vars(constants).setdefault(name, value)
    dockerfiles = sys.modules.setdefault("swebench.harness.dockerfiles", types.ModuleType("dockerfiles"))
    vars(dockerfiles).setdefault("get_dockerfile_env", None)  # only building an image calls it
    before = dict(os.environ)
    import swesmith.harness.grading
    import swesmith.profiles

    for name in os.environ.keys() - before.keys():  # it reads any .env file above it
        del os.environ[name]
    return swesmith


class SmithInstance(Instance):
    data_set: ClassVar[str] = "SWE-smith"
    prelude: ClassVar[str] = CONDA
    changes_start: ClassVar[bool] = True

    patch: Annotated[str, Field(min_length=1)]
    fail_to_pass: Annotated[Tests, Field(min_length=1)]
    pass_to_pass: Tests
    image_name: Image | None = None

    @field_validator("base_commit", mode="before")
    @classmethod
    def _healthy_commit(cls, given: Any) -> str:
        """Older rows name the commit with the bug, which is in no image."""
        return "HEAD"

    @property
    def official_image(self) -> str:
        return self.docker_image or self.image_name or self._profile.image_name

    @property
    def test_files(self) -> list[str]:
        return sorted({name for names in self._files_of_tests() for name in names})

    def check(self, testing: Testing) -> None:
        if self.repo not in _swesmith().profiles.registry.keys():  # noqa: SIM118
            raise DataError(f"swesmith knows no repository '{self.repo}'")
        if self.instance_id.rpartition(".")[0] != self._profile.repo_name:
            raise DataError(f"a SWE-smith instance_id starts with its repository's name, {self._profile.repo_name}")
        if testing.parser:
            raise DataError("task.log_parser would have no effect, since swesmith reads this row's log")

    def prepare(self, session: Session) -> None:
        if not (applied := apply(session, self.patch)).ok:
            raise SandboxError(f"the bug's patch does not apply: {applied.stderr[-500:]}")

    def hide_tests(self, session: Session) -> None:
        """As on the instance's own branch, the files of the failing tests are gone."""
        checked(session, shlex.join(["rm", "-f", "--", *self._files_of_tests()[0]]), "removing the failing tests")

    def solve(self, session: Session) -> ProcessResult:
        return apply(session, self.patch, "--reverse")

    def test(self, session: Session, testing: Testing, timeout: float, scratch: Path) -> Verdict:
        grading = _swesmith().harness.grading
        command = testing.command or self._profile.get_test_cmd(self._row)[0]
        script = f"set -xo pipefail\n: '{grading.TEST_OUTPUT_START}'\n{command}\n: '{grading.TEST_OUTPUT_END}'\n"
        log, too_much = run_script(session, script, timeout)
        if too_much:
            return Verdict(False, too_much)
        (path := scratch / "test_output.txt").write_text(log, encoding="utf-8")
        try:
            report = grading.get_eval_report({"model_patch": ""}, self._row, str(path))
            shown = self._profile.log_parser(grading.read_test_output(str(path))[0] or "")
        except Exception as error:
            raise GradingError(f"swesmith cannot read the tests' log: {error!r}") from error
        if (statuses := report.get("tests_status")) is None:
            return Verdict(False, log, self.fail_to_pass + self.pass_to_pass)
        # swesmith leaves a skipped test out of the count, so a patch that skipped them all would pass.
        skipped = sorted({*self.fail_to_pass} - {name for names in statuses["FAIL_TO_PASS"].values() for name in names})
        statuses["FAIL_TO_PASS"]["failure"] += skipped
        return judged(log, report["resolved"] and not skipped, statuses, shown)

    @property
    def _profile(self) -> Any:
        return _swesmith().profiles.registry.get(self.repo)

    @property
    def _row(self) -> dict[str, Any]:
        tests = {"FAIL_TO_PASS": self.fail_to_pass, "PASS_TO_PASS": self.pass_to_pass}
        return self.model_dump(include={"instance_id", "repo", "patch"}) | tests

    def _files_of_tests(self) -> tuple[list[str], list[str]]:
        """Those of the failing and of the passing tests. To find Go's, swesmith would clone the repository."""
        is_python = isinstance(self._profile, _swesmith().profiles.python.PythonProfile)
        return self._profile.get_test_files(self._row) if is_python else ([], [])
