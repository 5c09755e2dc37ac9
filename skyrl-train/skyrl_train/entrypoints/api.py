"""The commands as functions. Each checks the config and the rows before it imports torch, which takes seconds."""

from typing import Any

from skyrl_train.assembly.plan import Plan, Settings, plan_conversations, plan_episodes
from skyrl_train.entrypoints.result import RunResult
from skyrl_train.entrypoints.sampling import run_eval, run_synthesis


def train(config: Settings) -> RunResult:
    """What `skyrl-train rl` does. Calling it again with the same config resumes the run."""
    return run_plan(plan_episodes("rl", config))


def sft(config: Settings) -> RunResult:
    """What `skyrl-train sft` does."""
    return run_plan(plan_conversations("sft", config))


def dpo(config: Settings) -> RunResult:
    """What `skyrl-train dpo` does."""
    return run_plan(plan_conversations("dpo", config))


def evaluate(config: Settings) -> RunResult:
    """What `skyrl-train eval` does."""
    return run_eval(plan_episodes("eval", config))


def synthesize(config: Settings) -> RunResult:
    """What `skyrl-train synthesize` does."""
    return run_synthesis(plan_episodes("synthesize", config))


def run_plan(plan: Plan[Any]) -> RunResult:
    from skyrl_train.entrypoints.training import run_training

    return run_training(plan)


def dry_run(plan: Plan[Any]) -> None:
    from skyrl_train.entrypoints.dry_run import print_plan

    print_plan(plan)
