"""Parses a SWE-bench row, and supplies defaults for the columns that older versions of the data set lack."""

import json
import re
from typing import Annotated, Any

import pydantic
from pydantic import BeforeValidator, Field

from skyrl_gym.data import Row
from skyrl_gym.error import DataError
from skyrl_gym.records import fold

_COMMANDS = {
    "django/django": "python tests/runtests.py --verbosity 2 --settings=test_sqlite --parallel 1",
    "sympy/sympy": "PYTHONWARNINGS='ignore::UserWarning,ignore::SyntaxWarning' bin/test -C --verbose",
}
_PYTEST = "python -m pytest -rA"


def _listed(given: Any) -> Any:
    return json.loads(given) if isinstance(given, str) else given  # the hub's rows hold JSON text


type _Tests = Annotated[list[str], BeforeValidator(_listed)]


class Instance(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, coerce_numbers_to_str=True)

    # These three become parts of paths and commands.
    instance_id: Annotated[str, Field(pattern=r"^\w[\w.-]*$")]
    repo: Annotated[str, Field(pattern=r"^\w[\w.-]*/\w[\w.-]*$")]
    base_commit: Annotated[str, Field(pattern=r"^[0-9a-f]{7,64}$")]
    test_patch: str
    fail_to_pass: Annotated[_Tests, Field(min_length=1)]
    pass_to_pass: _Tests
    patch: str | None = None
    version: str = ""
    image: Annotated[str, Field(pattern=r"^\w\S*$")] | None = None
    eval_script: str | None = None
    log_parser: str | None = None
    eval_type: str = "pass_and_fail"

    @classmethod
    def of(cls, row: Row) -> "Instance":
        try:
            return cls.model_validate({fold(name): value for name, value in row.extras.items() if value is not None})
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            raise DataError(f"the SWE-bench column '{problem['loc'][0]}': {problem['msg']}") from None

    @property
    def official_image(self) -> str:
        return (
            self.image
            or f"docker.io/swebench/sweb.eval.x86_64.{self.instance_id.replace('__', '_1776_').lower()}:latest"
        )

    @property
    def usual_parser(self) -> str:
        return self.log_parser or f"parse_log_{self.repo.partition('/')[2].partition('-')[0]}"

    @property
    def usual_command(self) -> str:
        return _COMMANDS.get(self.repo, _PYTEST)

    @property
    def test_files(self) -> list[str]:
        """The files that the test patch adds, changes or removes."""
        names = re.findall(r"^diff --git a/(.*) b/(.*)$", self.test_patch, re.MULTILINE)
        return list(dict.fromkeys(name for pair in names for name in pair))

    @property
    def test_arguments(self) -> list[str]:
        """The test patch's Python files, as the repository's test command takes them."""
        kept = re.findall(r"^\+\+\+ b/(.*\.py)\t?$", self.test_patch, re.MULTILINE)
        if self.repo == "django/django":
            return [name.removeprefix("tests/").removesuffix(".py").replace("/", ".") for name in kept]
        return kept
