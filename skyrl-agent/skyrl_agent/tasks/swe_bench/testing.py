"""Running an instance's tests on a patch, and reading their log with the `swebench` package."""

import dataclasses
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from swebench.harness import constants, grading
from swebench.harness.log_parsers import PARSER_REGISTRY
from swebench.harness.utils import make_test_spec

from skyrl_agent.tasks.swe_bench.instance import Instance
from skyrl_gym.error import DataError, GradingError
from skyrl_gym.sandbox import Session

# Since Python 3.11, unittest writes `test_a (module.Class.test_a)` for `test_a (module.Class)`.
_REPEATED_NAME = re.compile(r"\b(\w{1,200}) \(([\w.]{1,500})\.\1\)")


@dataclass(frozen=True)
class Verdict:
    resolved: bool
    seen: float  # the share of the required tests that the log shows
    log: str
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)


def parser_for(instance: Instance, chosen: str | None) -> str:
    if (name := chosen or instance.log_parser) and name not in PARSER_REGISTRY:
        raise DataError(f"swebench has no log parser '{name}'")
    return name or (instance.usual_parser if instance.usual_parser in PARSER_REGISTRY else "parse_log_pytest")


def changed_files(patch: str) -> list[str]:
    return re.findall(r'^diff --git "?a/(.*?)"? "?b/\1"?$', patch, re.MULTILINE)


@dataclass(frozen=True)
class Trial:
    instance: Instance
    parser: str
    command: str | None  # None: the row's own `eval_script`
    timeout: float

    def run(self, session: Session, patch: str, leave_out: Sequence[str], scratch: Path) -> Verdict:
        """Applies the patch, runs the instance's tests, and reads the verdict from their log.

        The patch's changes to the test patch's files are never applied. Nor are those to files that match a pattern in
        `leave_out`.
        """
        own = [re.sub(r"[][*?\\]", r"\\\g<0>", name) for name in self.instance.test_files]
        apply = ["git", "apply", "--whitespace=nowarn", *(f"--exclude={pattern}" for pattern in (*own, *leave_out))]
        if patch and not (applied := session.run(shlex.join(apply), stdin=patch, timeout=self.timeout)).ok:
            return Verdict(False, 0, f"the patch does not apply: {applied.stderr}")
        if self.command is not None and self.instance.test_patch.strip():
            applied = session.run("git apply --whitespace=nowarn", stdin=self.instance.test_patch, timeout=self.timeout)
            if not applied.ok:
                return Verdict(False, 0, f"the test patch does not apply: {applied.stderr}")
        spec = make_test_spec(self._as_swebench())
        script = 'script=$(mktemp) && cat > "$script" && bash "$script" 2>&1 </dev/null'
        result = session.run(script, stdin=spec.eval_script, timeout=self.timeout)
        log = _same_names(result.stdout.encode(errors="replace").decode())
        if result.limit:
            return Verdict(False, 0, f"{log}\nthe tests passed their limit on {result.limit}")
        (path := scratch / "test_output.txt").write_text(log, encoding="utf-8")
        try:
            prediction = {"instance_id": spec.instance_id, "model_patch": patch}
            report = grading.get_eval_report(spec, prediction, str(path), True)[spec.instance_id]
            seen = grading.get_logs_eval(spec, str(path))[0]
        except Exception as error:
            raise GradingError(f"swebench's {self.parser} cannot read the tests' log: {error!r}") from error
        metrics = {}
        if statuses := report.get("tests_status"):
            metrics = {
                "fail_to_pass": grading.compute_fail_to_pass(statuses),
                "pass_to_pass": grading.compute_pass_to_pass(statuses),
            }
        required = {*spec.FAIL_TO_PASS, *spec.PASS_TO_PASS}
        return Verdict(report["resolved"], len(required & seen.keys()) / len(required), log, metrics)

    def _as_swebench(self) -> dict[str, object]:
        instance = self.instance
        command = f"{self.command} {shlex.join(instance.test_arguments)}"
        script = f": '{constants.START_TEST_OUTPUT}'\n{command}\n: '{constants.END_TEST_OUTPUT}'"
        return {
            **instance.model_dump(include={"instance_id", "repo", "version", "image", "eval_type"}),
            "FAIL_TO_PASS": [*map(_same_names, instance.fail_to_pass)],
            "PASS_TO_PASS": [*map(_same_names, instance.pass_to_pass)],
            "log_parser": self.parser,
            "eval_script": instance.eval_script if self.command is None else script,
        }


def _same_names(text: str) -> str:
    return _REPEATED_NAME.sub(r"\1 (\2)", text)
