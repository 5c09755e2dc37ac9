"""Runs each GPU check in a process of its own, goes on past a failure, and ends with a table.

Start it by `bash scripts/check-gpu.sh`, which sets up the paths.
"""

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "skyrl-train"
# On a real GPU the tests run side by side, and then each benchmark alone. Together these come to under ten minutes.
DEVICE_SECONDS, TEST_SECONDS, BENCHMARK_SECONDS = 30, 220, 100
PRETEND_SECONDS = 900
TAIL_LINES = 40
PYTEST_SUMMARY = r"^(?:reward: .*|\d+ (?:passed|failed|error).*(?= in \d))"
DEVICE = """
import torch, transformers
from skyrl_train.models.hardware import choose_device
choose_device("cuda")
print(f"device: {torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}")
"""


@dataclass(frozen=True)
class Check:
    name: str
    words: Sequence[str]  # for Python
    shows: str  # a pattern for what goes into the table; a check that prints none of it has failed
    seconds: float
    for_tx: bool = False


@dataclass(frozen=True)
class Result:
    name: str
    verdict: str
    seconds: float
    found: str


def tests(name: str, *words: str, marks: str = "gpu") -> Check:
    options = ["-q", "--tb=short", "-rfE", "--capture=tee-sys", "-p", "no:cacheprovider", "-m", marks]
    return Check(name, ["-m", "pytest", *options, *words], PYTEST_SUMMARY, TEST_SECONDS)


def checks(pretend: bool) -> tuple[list[Check], list[Check]]:
    """The tests and the benchmarks."""
    commands, marks = "tests/gpu/test_commands.py", "gpu and not real_gpu" if pretend else "gpu"
    suites = {
        "rl, full: KL, critic, resume, export": [commands, "-k", "kl_term and full"],
        "rl, LoRA: KL, critic, resume, export": [commands, "-k", "kl_term and lora"],
        "rl: the reward rises": [commands, "-k", "reward_rises"],
        "sft, dpo and other runs": [commands, "-k", "not kl_term and not reward_rises and not each_family"],
        "rl: flat and forked families": [commands, "-k", "each_family"],
        "attention and the learner": ["tests/gpu", f"--ignore={commands}", "--ignore=tests/gpu/test_memory.py"],
        "the dry run's memory": ["tests/gpu/test_memory.py"],
        "no kernels from the hub": ["tests/models/test_no_hub_code.py"],
        "gradients over trees": ["tests/learners/test_tree_gradients.py"],
        "the engine and weight sync": ["tests/inference_engines/test_native.py", "tests/weight_sync/test_methods.py"],
    }
    if pretend:  # where each operator is slow, one family's random trees must do
        suites["gradients over trees"] += ["-k", "moe or not random_trees"]
    else:
        suites["attention and the learner"] += ["-k", "not sharded"]
        suites["rl: each family learns"] = ["tests/commands/test_rl.py"]
        suites["FSDP2"] = ["tests/gpu/test_learners.py", "-k", "sharded"]
    small = ["--model=tiny", "--prompts=1", "--group=2", "--prompt=20", "--reply=10"] if pretend else []
    sampling = r"^sampled tokens a second|^peak memory"
    learning = r"^tokens computed a second|^peak memory|^MFU"
    benchmarks = [
        ("sampling", "benchmarks/sampling_speed.py", sampling),
        ("the learner's step", "benchmarks/mfu.py", learning),
    ]
    return [tests(name, *words, marks=marks) for name, words in suites.items()], [
        # The pretend device's speed means nothing, so there the table only says that they ran.
        Check(name, [script, *small], r"^setup: .*" if pretend else f"(?:{shows}).*", BENCHMARK_SECONDS)
        for name, script, shows in benchmarks
    ]


def tx_checks(pretend: bool) -> tuple[list[Check], list[Check]]:
    """JAX has no pretend device, so there one check runs on the CPU. tx's own tests lower its programs for CUDA."""
    script = str(PACKAGE.with_name("skyrl-tx") / "benchmarks" / "device.py")
    cases = [("qwen3", "bfloat16")]
    cases += [] if pretend else [("qwen3_5", "bfloat16"), ("qwen3_5_moe", "float32"), ("llama", "float32")]
    where = ["--cpu"] if pretend else []
    compared = [
        Check(f"tx: {family} in {dtype}", [script, family, f"--dtype={dtype}", *where], "^gaps: .*", TEST_SECONDS, True)
        for family, dtype in cases
    ]
    timed = Check("tx: speed", [script, "speed"], "^tokens a second: .*", BENCHMARK_SECONDS, True)
    return compared, [] if pretend else [timed]


_running: set[subprocess.Popen[bytes]] = set()


def kill(process: subprocess.Popen[bytes]) -> None:
    """With all that it started."""
    _running.discard(process)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def stop(number: int, frame: object) -> None:
    """The checks have process groups of their own, which Ctrl-C does not reach."""
    for process in [*_running]:
        kill(process)
    os._exit(128 + number)


def run(check: Check, pretend: bool) -> Result:
    words = [sys.executable, *(["-m", "pretend_cuda"] if pretend else []), *check.words]
    variables = {**os.environ, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1"}
    if check.for_tx:
        words = [os.environ["TX_PYTHON"], *check.words]
        variables["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or JAX takes most of the card from the other checks
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w+", errors="replace") as log:
        variables["PYTEST_DEBUG_TEMPROOT"] = folder  # or one pytest would clear away another's folders
        process = subprocess.Popen(words, cwd=PACKAGE, env=variables, stdout=log, stderr=log, process_group=0)
        _running.add(process)
        try:
            status = process.wait(PRETEND_SECONDS if pretend else check.seconds)
            verdict = "ok" if status == 0 else "FAILED" if status == 1 else f"FAILED, status {status}"
        except subprocess.TimeoutExpired:
            verdict = "TIMED OUT"
        kill(process)
        log.seek(0)
        output = log.read()
    found = "; ".join(re.findall(check.shows, output, re.MULTILINE))
    if verdict == "ok" and not found:  # as when every test was skipped
        verdict = "FAILED"
    if verdict != "ok":
        print(f"\n== {check.name}: {verdict}", *output.splitlines()[-TAIL_LINES:], sep="\n", flush=True)
        found = found or output.strip().rpartition("\n")[2]
    found = re.sub(r", \d+ (deselected|warnings?)", "", found)
    return Result(check.name, verdict, time.monotonic() - started, found)


def main() -> None:
    parser = argparse.ArgumentParser(prog="check-gpu.sh", description=__doc__, allow_abbrev=False)
    parser.add_argument("--pretend", action="store_true", help="on the tests' pretend device")
    parser.add_argument("--only", default="", metavar="TEXT", help="just the checks with this in their name")
    parser.epilog = "Other arguments go to benchmarks/mfu.py."
    options, for_mfu = parser.parse_known_args()
    together, alone = checks(options.pretend)
    alone[-1] = replace(alone[-1], words=[*alone[-1].words, *for_mfu])
    together, alone = (ours + more for ours, more in zip((together, alone), tx_checks(options.pretend), strict=True))
    if options.pretend:
        compiler = ["--driver-only", "-m", "pretend_cuda.compile_kernels"]
        together.append(Check("our kernels compile", compiler, r"^binaries for sm_90.*", PRETEND_SECONDS))
    together, alone = ([check for check in some if options.only in check.name] for some in (together, alone))
    if not together and not alone:
        parser.error(f"no check has '{options.only}' in its name")

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    with tempfile.NamedTemporaryFile("w", suffix=".py") as script:
        print(DEVICE, file=script, flush=True)
        results = [run(Check("the GPU", [script.name], r"(?<=^device: ).*", DEVICE_SECONDS), options.pretend)]
    print(f"Running {len(together) + len(alone)} checks", flush=True)
    with ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 2) if options.pretend else len(together) or 1) as pool:
        results += pool.map(lambda check: run(check, options.pretend), together)
    results += [run(check, options.pretend) for check in alone]

    print("\n| Check | Result | Seconds | Found |\n|---|---|---|---|")
    for result in results:
        print(f"| {result.name} | {result.verdict} | {result.seconds:.0f} | {result.found} |")
    sys.exit(any(result.verdict != "ok" for result in results))


if __name__ == "__main__":
    main()
