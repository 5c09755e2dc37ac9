"""R2E-Gym's rows. An image holds the repository and its tests, and a row says how each test must end."""

import re
import shlex
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from skyrl_agent.tasks.swe_bench.instance import Image, Instance, Testing, Verdict, from_json, run_script
from skyrl_agent.tasks.swe_bench.workspace import checked
from skyrl_gym.error import DataError
from skyrl_gym.sandbox import ProcessResult, Session

# Some images have these in the repository too, and several hold the solution.
_HIDDEN = (
    "r2e_tests",
    "run_tests.sh",
    "expected_test_output.json",
    "execution_result.json",
    "parsed_commit.json",
    "modified_files.json",
    "modified_entities.json",
    "syn_issue.json",
)
_COLOURS = re.compile(r"\x1b\[[\d;]*m|\r")


class _File(BaseModel):
    path: str


class _Header(BaseModel):
    file: _File
    misc_line: str | None = None


class _FileDiff(BaseModel):
    header: _Header
    new_file_content: str
    is_binary_file: bool = False


class _Commit(BaseModel):
    file_diffs: list[_FileDiff]


class R2EInstance(Instance):
    data_set: ClassVar[str] = "R2E-Gym"
    prelude: ClassVar[str] = 'export PATH="/testbed/.venv/bin:/root/.local/bin:$PATH"'
    needs_image: ClassVar[bool] = True
    changes_start: ClassVar[bool] = True

    docker_image: Image = Field()
    expected_output_json: Annotated[dict[str, str], Field(min_length=1), BeforeValidator(from_json)]
    parsed_commit_content: Annotated[_Commit | None, BeforeValidator(from_json)] = None

    @model_validator(mode="before")
    @classmethod
    def _named(cls, columns: dict[str, Any]) -> dict[str, Any]:
        name = columns.get("repo_name")
        return {"instance_id": f"{name}__{columns.get('commit_hash')}", **columns, "repo": f"{name}/{name}"}

    @property
    def official_image(self) -> str:
        return self.docker_image

    @property
    def test_files(self) -> list[str]:
        return list(_HIDDEN)

    @property
    def has_solution(self) -> bool:
        return self.parsed_commit_content is not None

    def check(self, testing: Testing) -> None:
        if testing.parser:
            raise DataError("task.log_parser would have no effect, since an R2E-Gym row's log has a format of its own")

    def hide_tests(self, session: Session) -> None:
        checked(session, shlex.join(["rm", "-rf", "/r2e_tests", *self.test_files]), "removing the tests")

    def solve(self, session: Session) -> ProcessResult:
        """Writes each file as the commit left it."""
        result = session.run("true")
        for diff in self.parsed_commit_content.file_diffs if self.parsed_commit_content else ():
            path = shlex.quote(diff.header.file.path)
            is_deleted = (diff.header.misc_line or "").startswith("deleted file")
            command = f"rm -f -- {path}" if is_deleted else f'mkdir -p -- "$(dirname -- {path})" && cat > {path}'
            if not diff.is_binary_file and not (result := session.run(command, stdin=diff.new_file_content)).ok:
                break
        return result

    def test(self, session: Session, testing: Testing, timeout: float, scratch: Path) -> Verdict:
        linking = "[ -d /r2e_tests ] && rm -rf r2e_tests && ln -s /r2e_tests r2e_tests"
        log, too_much = run_script(session, f"{linking}\n{testing.command or 'bash run_tests.sh'}", timeout)
        if too_much:
            return Verdict(False, too_much)
        found = _outcomes(log := _COLOURS.sub("", log))
        expected = {_COLOURS.sub("", name).partition(" - ")[0]: one for name, one in self.expected_output_json.items()}
        missing = sorted(expected.keys() - found.keys())
        failing = sorted(name for name, outcome in found.items() if outcome != expected.get(name))
        right = sum(found.get(name) == outcome for name, outcome in expected.items()) / len(expected)
        return Verdict(
            found == expected, log, missing, failing, 1 - len(missing) / len(expected), {"as_expected": right}
        )


def _outcomes(log: str) -> dict[str, str]:
    """Reads pytest's summary. R2E-Gym names a test without its file, and with a dot after its class."""
    summary = log.partition("short test summary info")[2]
    lines = re.findall(r"^(PASSED|FAILED|ERROR) (.*)$", summary, re.MULTILINE)
    return {".".join(test.split("::")[1:]).partition(" - ")[0]: outcome for outcome, test in lines}
