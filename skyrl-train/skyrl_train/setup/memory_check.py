"""Fits a run to its GPUs: what the user left unset shrinks, and a run that still does not fit is refused."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from skyrl_train.config import SkyRLConfig
from skyrl_train.config.placement import is_frozen, kind_of
from skyrl_train.config.trees import merge, nest, plain
from skyrl_train.error import ConfigError
from skyrl_train.setup.context import RunContext
from skyrl_train.setup.memory import DeviceMemory, MemoryPlan, Workload, plan_memory
from skyrl_train.setup.plan import Plan

logger = logging.getLogger(__name__)

SAMPLED_ROWS = 64
MICRO_BATCH = "trainer.max_tokens_per_micro_batch"
SMALLER_MICRO_BATCHES = (6144, 4096, 2048)
RECOMPUTE = {"trainer.gradient_checkpointing": True}


def workload_of(plan: Plan[Any], context: RunContext) -> Workload:
    """Sizes a run for the memory estimate.

    The longest prompt is taken from a sample of the rows, and every reply to be as long as it may.
    """
    trainer, generator = plan.config.trainer, plan.config.generator
    rows = [plan.training[index] for index in range(0, len(plan.training), -(-len(plan.training) // SAMPLED_ROWS))]
    prompt = max(
        len(context.chat.encode(context.chat.render(text))) for row in rows for text in plan.training.texts(row)
    )
    longest = room = prompt
    batch = sampled = trainer.train_batch_size * (2 if plan.command == "dpo" else 1) * prompt
    if plan.command == "rl":
        limit = context.max_sequence_length
        longest = min(limit, prompt + generator.sampling_params.max_generate_length * (generator.max_turns or 1))
        room = limit if generator.backend == "vllm" or generator.max_sequence_length else longest
        batch = trainer.train_batch_size * (prompt + generator.n_samples_per_prompt * (longest - prompt))
        held_out = min(len(plan.validation), trainer.eval_batch_size)
        sampled = max(batch, held_out * (prompt + generator.eval_n_samples_per_prompt * (longest - prompt)))
    roles = [role for role in context.models if role != "ref" or not context.reference_is_free]
    return Workload(
        command=plan.command,
        config=plan.config,
        models={role: context.models[role] for role in roles},
        device=context.device,
        dtype=context.hardware.dtype,
        engine_dtype=context.engine_dtype,
        capacity=context.hardware.gpu_bytes,
        longest=longest,
        batch=batch,
        sampled=sampled,
        room=room,
        kv_tokens=context.kv_tokens,
    )


def fit_on_gpus(plan: Plan[Any], context: RunContext) -> RunContext:
    """Gives the engines the room that the learners leave, or refuses the run."""
    trainer, generator = plan.config.trainer, plan.config.generator
    if trainer.gpu_memory_gb is not None and context.device.type == "cpu":
        logger.warning("passing over trainer.gpu_memory_gb, since the run is on a CPU")
    if not trainer.check_memory or context.hardware.gpu_bytes is None:
        return context
    memory = plan_memory(work := with_micro_batch_that_fits(workload_of(plan, context)))
    if problem := why_it_does_not_fit(work, memory):
        raise ConfigError(problem)
    if memory.engine_share < generator.gpu_memory_utilization:
        logger.info("the engines' share of a GPU is %g, so that the learners fit beside them", memory.engine_share)
    if memory.kv_tokens < context.kv_tokens:
        logger.info("the KV cache holds %d tokens, so that the learners fit beside it", memory.kv_tokens)
    for note in notes_on_fitting(plan.config, work.config):
        logger.info("%s", note)
    return replace(context, config=work.config, engine_share=memory.engine_share, kv_tokens=memory.kv_tokens)


def with_micro_batch_that_fits(work: Workload) -> Workload:
    """Shrinks the micro-batch and then turns on gradient checkpointing, as far as the run needs and the user has left
    them unset.

    Neither changes the gradient.
    """
    trainer = work.config.trainer
    if work.capacity is None or not trainer.check_memory:
        return work
    changes: list[dict[str, Any]] = [{}]
    if trainer.max_tokens_per_micro_batch is None:
        changes += [{MICRO_BATCH: max(tokens, work.longest)} for tokens in SMALLER_MICRO_BATCHES]
    if "gradient_checkpointing" not in trainer.model_fields_set:
        changes += [change | RECOMPUTE for change in changes]
    tried = (_changed(work, change) if change else work for change in changes)
    return next((each for each in tried if _overfull(each, plan_memory(each)) is None), work)


def notes_on_fitting(asked: SkyRLConfig, fitted: SkyRLConfig) -> Iterator[str]:
    if (tokens := fitted.trainer.max_tokens_per_micro_batch) != asked.trainer.max_tokens_per_micro_batch:
        yield f"a micro-batch has at most {tokens} tokens, so that it fits"
    if fitted.trainer.gradient_checkpointing != asked.trainer.gradient_checkpointing:
        yield "gradient checkpointing is on, so that a micro-batch fits"


def why_it_does_not_fit(work: Workload, memory: MemoryPlan) -> str | None:
    overrule = "If this estimate is wrong, set trainer.check_memory=false"
    if memory.share_needed is not None:
        return (
            "an engine's weights and one sequence do not fit in its share of a GPU; raise "
            f"generator.gpu_memory_utilization to {memory.share_needed:g} or more. {overrule}"
        )
    if work.capacity is None or (full := _overfull(work, memory)) is None:
        return None
    phase = max(full.sampling, full.training, key=lambda sizes: sum(sizes.values()))
    sizes = sorted((full.held | phase).items(), key=lambda item: -item[1])
    largest = "; ".join(f"{name}: {size / 1e9:.1f}" for name, size in sizes[:3])
    helps = [" ".join(f"{key}={value}".lower() for key, value in each.items()) for each in _remedies(work)]
    advice = f"It would fit with {', or with '.join(helps)}" if helps else "No usual setting makes it fit"
    return (
        f"{full.name} needs about {full.peak / 1e9:.1f} GB on a GPU of {work.capacity / 1e9:.1f} GB ({largest}). "
        f"{advice}. Otherwise, take more GPUs in trainer.placement, or shorter sequences in "
        f"generator.max_sequence_length. {overrule}"
    )


def _overfull(work: Workload, memory: MemoryPlan) -> DeviceMemory | None:
    return next((device for device in memory.devices if device.peak > (work.capacity or 0)), None)


def _remedies(work: Workload) -> list[dict[str, Any]]:
    """The changes of settings that make the run fit: alone, or if there are none, with gradient checkpointing."""

    def fits(change: dict[str, Any]) -> bool:
        try:
            changed = with_micro_batch_that_fits(_changed(work, change))
            return _overfull(changed, plan_memory(changed)) is None
        except ConfigError:  # the placement does not allow it
            return False

    alone = [change for change in (RECOMPUTE, *_changes(work)) if fits(change)]
    return alone or [RECOMPUTE | change for change in _changes(work) if fits(RECOMPUTE | change)]


def _changed(work: Workload, change: dict[str, Any]) -> Workload:
    settings = plain(work.config)
    for key, value in change.items():
        merge(settings, nest(key.split("."), value))
    kv_tokens = change.get("generator.kv_cache_tokens", work.kv_tokens)
    return replace(work, config=SkyRLConfig.model_validate(settings), kv_tokens=kv_tokens)


def _changes(work: Workload) -> Iterator[dict[str, Any]]:
    trainer, generator = work.config.trainer, work.config.generator
    if trainer.max_tokens_per_micro_batch is not None:
        yield {MICRO_BATCH: max(work.longest, SMALLER_MICRO_BATCHES[-1])}
    if generator.kv_cache_tokens is not None:
        yield {"generator.kv_cache_tokens": min(generator.kv_cache_tokens, 4 * work.longest)}
    if work.command == "rl" and generator.backend != "native" and generator.num_inference_engines % 2 == 0:
        yield {
            "generator.num_inference_engines": generator.num_inference_engines // 2,
            "generator.inference_engine_tensor_parallel_size": 2 * generator.inference_engine_tensor_parallel_size,
        }
    if trainer.strategy != "megatron":
        offload = {f"trainer.{kind_of(role)}.fsdp_config.cpu_offload": True for role in work.models}
        yield offload if trainer.sharding else {"trainer.strategy": "fsdp2", **offload}
    if not trainer.policy.model.lora.rank:
        yield {f"trainer.{role}.model.lora.rank": 32 for role in work.models if not is_frozen(role)}
    elif not trainer.sharding and not trainer.policy.model.quantization and not work.models["policy"].quantized:
        yield {"trainer.policy.model.quantization": "nf4"}
