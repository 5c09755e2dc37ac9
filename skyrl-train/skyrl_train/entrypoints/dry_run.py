"""Shows what a training run would be, without loading a weight or writing a file."""

from collections.abc import Iterator
from typing import Any

from skyrl_train.checkpoints.folders import folder_of
from skyrl_train.config.files import to_toml
from skyrl_train.error import ConfigError
from skyrl_train.setup.memory import MemoryPlan, Workload, checkpoint_bytes, plan_memory
from skyrl_train.setup.memory_check import (
    notes_on_fitting,
    why_it_does_not_fit,
    with_micro_batch_that_fits,
    workload_of,
)
from skyrl_train.setup.plan import Plan
from skyrl_train.setup.run import describe_ways, plan_run


def print_plan(plan: Plan[Any]) -> None:
    """Prints the config as TOML that can be fed back, with the rest of the plan as comments.

    Then it raises if the run does not fit.
    """
    context, layout = plan_run(plan)
    print(to_toml(plan.config, plan.command))
    if plan.config.trainer.strategy == "tinker":
        print("# the model is on the Tinker server, which was not asked")
        return
    work = with_micro_batch_that_fits(workload_of(plan, context))
    memory, gpus = plan_memory(work), context.device.type == "cuda"
    lines = [
        f"run folder: {folder_of(plan.config, plan.command)}",
        f"rows: {len(plan.training)} to train on, {len(plan.validation)} to evaluate on",
        *(
            []
            if layout is None
            else [f"on Ray: {layout.describe(gpus=gpus)}", f"the cluster must have {layout.total(gpus=gpus)}"]
        ),
        *describe_ways(plan.config, context.models),
        f"a checkpoint takes {checkpoint_bytes(plan.config, context.models) / 1e9:.3g} GB",
        *notes_on_fitting(plan.config, work.config),
        *_memory_lines(work, memory),
    ]
    print(*(f"# {line}" for line in lines), sep="\n", flush=True)
    if problem := why_it_does_not_fit(work, memory):
        if plan.config.trainer.check_memory:
            raise ConfigError(problem)
        print("# by this estimate it does not fit, and trainer.check_memory=false lets it start all the same")
    elif work.capacity is not None:
        print(f"# it fits on GPUs of {work.capacity / 1e9:.3g} GB")
    elif work.device.type == "cuda":
        print("# set trainer.gpu_memory_gb to see whether that fits, and what is left for an engine")


def _memory_lines(work: Workload, memory: MemoryPlan) -> Iterator[str]:
    for device in memory.devices:
        yield f"estimated memory of {device.name} on {work.device.type}, in GB:"
        for when, sizes in {"": device.held, "sampling: ": device.sampling, "training: ": device.training}.items():
            yield from (f"{size / 1e9:8.2f}  {when}{name}" for name, size in sizes.items())
        yield f"{device.peak / 1e9:8.2f}  at the peak"
    if work.command == "rl" and work.config.generator.max_turns is None:
        yield "that is for episodes of one turn; set generator.max_turns to count more"
