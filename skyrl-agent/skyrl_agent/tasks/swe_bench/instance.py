"""The base class of a row of any SWE data set: where its repository starts, its solution, and its tests."""

import json
import re
import shlex
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import pydantic
from pydantic import BeforeValidator, Field

from skyrl_gym.error import DataError
from skyrl_gym.sandbox import ProcessResult, Session

APPLY_SECONDS = 600
_SHOWN_TESTS = 10


def from_json(given: Any) -> Any:
    return json.loads(given) if isinstance(given, str) else given  # the hub's rows hold JSON text


type Tests = Annotated[list[str], BeforeValidator(from_json)]
# These become parts of paths and commands.
type Name = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]
type Repo = Annotated[str, Field(pattern=r"^\w[\w.-]*/\w[\w.-]*$")]
type Image = Annotated[str, Field(pattern=r"^\w\S*$")]


@dataclass(frozen=True)
class Verdict:
    resolved: bool
    log: str
    missing: Sequence[str] = ()  # the required tests that the log does not show
    failing: Sequence[str] = ()  # and those that it shows with the wrong outcome
    seen: float = 0.0  # the share of the required tests that the log shows
    metrics: dict[str, float] = field(default_factory=dict)

    def __str__(self) -> str:
        found = [f"the log shows {self.seen:.0%} of its required tests"]
        for kind, names in {"missing": self.missing, "failing": self.failing}.items():
            more = f" and {len(names) - _SHOWN_TESTS} more" if len(names) > _SHOWN_TESTS else ""
            found += [f"{kind}: {', '.join(names[:_SHOWN_TESTS])}{more}"] if names else []
        return f"{'; '.join(found)}. It ends: {self.log[-500:]}"

    @property
    def whole_log(self) -> str:
        named = [f"missing: {name}" for name in self.missing] + [f"failing: {name}" for name in self.failing]
        return "\n".join([self.log, *named])


@dataclass(frozen=True)
class Testing:
    """What the task file says about the tests."""

    command: str | None
    parser: str | None
    in_image: bool


class Instance(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, coerce_numbers_to_str=True)

    data_set: ClassVar[str]
    prelude: ClassVar[str] = ""  # shell text that finds the image's environment
    needs_image: ClassVar[bool] = False
    changes_start: ClassVar[bool] = False  # whether `prepare` and `hide_tests` do anything

    instance_id: Name
    repo: Repo
    base_commit: str = "HEAD"
    version: str = ""
    docker_image: Image | None = None

    @classmethod
    def read(cls, columns: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(columns)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            raise DataError(f"the {cls.data_set} column '{problem['loc'][0]}': {problem['msg']}") from None

    @property
    @abstractmethod
    def official_image(self) -> str: ...

    @property
    @abstractmethod
    def test_files(self) -> list[str]:
        """The files and folders to which a patch's changes are never applied."""

    @property
    def has_solution(self) -> bool:
        return True

    def check(self, testing: Testing) -> None:
        """Raises `DataError` if the row cannot be graded so."""

    def prepare(self, session: Session) -> None:
        """Brings a fresh image or checkout to the state that the issue is about."""

    def hide_tests(self, session: Session) -> None:
        """Removes what the agent must not see."""

    @abstractmethod
    def solve(self, session: Session) -> ProcessResult:
        """Applies the gold patch."""

    @abstractmethod
    def test(self, session: Session, testing: Testing, timeout: float, scratch: Path) -> Verdict: ...


def apply(session: Session, patch: str, *options: str) -> ProcessResult:
    return session.run(
        shlex.join(["git", "apply", "--whitespace=nowarn", *options]), stdin=patch, timeout=APPLY_SECONDS
    )


def run_script(session: Session, script: str, timeout: float) -> tuple[str, str | None]:
    """Returns the script's log, and what is wrong with that if the script passed a limit."""
    result = session.run(
        'script=$(mktemp) && cat > "$script" && bash "$script" 2>&1 </dev/null', stdin=script, timeout=timeout
    )
    log = result.stdout.encode(errors="replace").decode()
    return log, result.limit and f"{log}\nthe tests passed their limit on {result.limit}"


def changed_files(patch: str) -> list[str]:
    return re.findall(r'^diff --git "?a/(.*?)"? "?b/\1"?$', patch, re.MULTILINE)


def judged(log: str, resolved: bool, statuses: dict[str, dict[str, list[str]]], shown: Sequence[str]) -> Verdict:
    """The verdict from a report in SWE-bench's form, which has the successes and failures of each kind of test."""
    kinds, shown_tests = [statuses[kind] for kind in ("FAIL_TO_PASS", "PASS_TO_PASS")], set(shown)
    failed = [name for kind in kinds for name in kind["failure"]]
    missing, failing = [one for one in failed if one not in shown_tests], [one for one in failed if one in shown_tests]
    counts = [(len(kind["success"]), len(kind["success"]) + len(kind["failure"])) for kind in kinds]
    shares = [passed / total if total else 1.0 for passed, total in counts]
    seen = 1 - len(missing) / max(sum(total for _, total in counts), 1)
    return Verdict(
        resolved, log, missing, failing, seen, dict(zip(("fail_to_pass", "pass_to_pass"), shares, strict=True))
    )
