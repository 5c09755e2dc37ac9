"""The rows of SWE-bench and of SWE-Gym, which have the same columns. The `swebench` package reads their tests' log."""

import re
import shlex
from pathlib import Path
from typing import Annotated, ClassVar

from pydantic import Field
from swebench.harness import constants, grading
from swebench.harness.log_parsers import PARSER_REGISTRY
from swebench.harness.utils import make_test_spec

from skyrl_agent.tasks.swe_bench.instance import Image, Instance, Testing, Tests, Verdict, apply, judged, run_script
from skyrl_gym.error import DataError, GradingError
from skyrl_gym.sandbox import ProcessResult, Session

# The official images keep the repository's environment in conda.
CONDA = "if [ -d /opt/miniconda3/envs/testbed ]; then source /opt/miniconda3/bin/activate testbed; fi"

_PYTEST = "python -m pytest -rA"
# For older versions of SWE-bench, whose rows have no `eval_script`.
_COMMANDS = {
    "django/django": "python tests/runtests.py --verbosity 2 --settings=test_sqlite --parallel 1",
    "sympy/sympy": "PYTHONWARNINGS='ignore::UserWarning,ignore::SyntaxWarning' bin/test -C --verbose",
}
# SWE-Gym's repositories, with the commands of its makers' harness.
GYM_COMMANDS = {
    "bokeh/bokeh": "pytest -rA -n0",
    "conan-io/conan": 'PYTHONPATH="${PYTHONPATH:-}:$PWD" pytest -n0 -rA',
    "dask/dask": "pytest -n0 -rA --color=no",
    "facebookresearch/hydra": "pytest -rA --tb=long",
    "getmoto/moto": "pytest -n0 -rA",
    "iterative/dvc": "pytest -rA",
    "modin-project/modin": "pytest -n0 -rA",
    "pandas-dev/pandas": "pytest -rA --tb=long",
    "project-monai/monai": "pytest -rA",
    "pydantic/pydantic": "pytest -rA --tb=short -vv -o console_output_style=classic --no-header",
    "python/mypy": "pytest -n0 -rA",
}
# Since Python 3.11, unittest writes `test_a (module.Class.test_a)` for `test_a (module.Class)`.
_REPEATED_NAME = re.compile(r"\b(\w{1,200}) \(([\w.]{1,500})\.\1\)")


class BenchInstance(Instance):
    data_set: ClassVar[str] = "SWE-bench"
    prelude: ClassVar[str] = CONDA

    base_commit: Annotated[str, Field(pattern=r"^[0-9a-f]{7,64}$")] = Field()
    test_patch: str
    fail_to_pass: Annotated[Tests, Field(min_length=1)]
    pass_to_pass: Tests
    patch: str | None = None
    image: Image | None = None
    eval_script: str | None = None
    log_parser: str | None = None
    eval_type: str = "pass_and_fail"

    @property
    def official_image(self) -> str:
        return self.docker_image or self.image or self._usual_image()

    @property
    def test_files(self) -> list[str]:
        """The files that the test patch adds, changes or removes."""
        names = re.findall(r"^diff --git a/(.*) b/(.*)$", self.test_patch, re.MULTILINE)
        return list(dict.fromkeys(name for pair in names for name in pair))

    @property
    def has_solution(self) -> bool:
        return bool(self.patch)

    def check(self, testing: Testing) -> None:
        if (name := testing.parser or self.log_parser) and name not in PARSER_REGISTRY:
            raise DataError(f"swebench has no log parser '{name}'")

    def solve(self, session: Session) -> ProcessResult:
        return apply(session, self.patch or "")

    def test(self, session: Session, testing: Testing, timeout: float, scratch: Path) -> Verdict:
        script = self.eval_script if testing.in_image and testing.command is None else None
        if script is None:
            if self.test_patch.strip() and not (applied := apply(session, self.test_patch)).ok:
                return Verdict(False, f"the test patch does not apply: {applied.stderr}")
            command = f"{testing.command or self._usual_command(testing)} {shlex.join(self._test_arguments())}"
            script = f": '{constants.START_TEST_OUTPUT}'\n{command}\n: '{constants.END_TEST_OUTPUT}'"
        required = {"FAIL_TO_PASS": [*map(_same_names, self.fail_to_pass)]}
        required["PASS_TO_PASS"] = [*map(_same_names, self.pass_to_pass)]
        parser = testing.parser or self.log_parser or self._usual_parser()
        same = self.model_dump(include={"instance_id", "repo", "version", "image", "eval_type"})
        spec = make_test_spec({**same, **required, "log_parser": parser, "eval_script": script})
        log, too_much = run_script(session, spec.eval_script, timeout)
        if too_much:
            return Verdict(False, too_much)
        (path := scratch / "test_output.txt").write_text(log := _same_names(log), encoding="utf-8")
        try:
            prediction = {"instance_id": spec.instance_id, "model_patch": ""}
            report = grading.get_eval_report(spec, prediction, str(path), True)[spec.instance_id]
            shown = grading.get_logs_eval(spec, str(path))[0]
        except Exception as error:
            raise GradingError(f"swebench's {parser} cannot read the tests' log: {error!r}") from error
        if "tests_status" not in report:
            return Verdict(False, log, [name for names in required.values() for name in names])
        return judged(log, report["resolved"], report["tests_status"], shown)

    def _usual_image(self) -> str:
        return f"docker.io/swebench/sweb.eval.x86_64.{self.instance_id.replace('__', '_1776_').lower()}:latest"

    def _usual_command(self, testing: Testing) -> str:
        return _COMMANDS.get(self.repo, _PYTEST)

    def _usual_parser(self) -> str:
        name = f"parse_log_{self.repo.partition('/')[2].partition('-')[0]}"
        return name if name in PARSER_REGISTRY else "parse_log_pytest"

    def _test_arguments(self) -> list[str]:
        """The test patch's Python files, as the repository's test command takes them."""
        kept = re.findall(r"^\+\+\+ b/(.*\.py)\t?$", self.test_patch, re.MULTILINE)
        if self.repo == "django/django":
            return [name.removeprefix("tests/").removesuffix(".py").replace("/", ".") for name in kept]
        return kept


class GymInstance(BenchInstance):
    data_set: ClassVar[str] = "SWE-Gym"

    def _usual_image(self) -> str:
        return f"docker.io/xingyaoww/sweb.eval.x86_64.{self.instance_id.replace('__', '_s_').lower()}:latest"

    def _usual_command(self, testing: Testing) -> str:
        command = GYM_COMMANDS[self.repo.lower()]
        # The images have pytest-xdist, which that option is for. A checkout's environment need not.
        return command if testing.in_image else command.replace(" -n0", "").replace("pytest", "python -m pytest", 1)

    def _usual_parser(self) -> str:
        return "parse_log_pytest_v2" if self.repo == "pydantic/pydantic" else "parse_log_pytest"

    def _test_arguments(self) -> list[str]:
        """Most of mypy's tests are cases in data files, which are chosen by name."""
        cases = re.findall(r"\[case ([^\]]+)\]", self.test_patch) if self.repo == "python/mypy" else []
        return ["-k", " or ".join(cases)] if cases else super()._test_arguments()


def _same_names(text: str) -> str:
    return _REPEATED_NAME.sub(r"\1 (\2)", text)
