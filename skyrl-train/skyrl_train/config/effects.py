"""Refuses, by name, a key that is set and cannot take effect."""

import functools
import logging
import math
import operator
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any, Literal

from skyrl_train.config.generator import SHARED_WITH_EVALUATION, EngineKeys, idle_engine_keys
from skyrl_train.config.placement import idle_parallel_keys, idle_placement_keys
from skyrl_train.config.presets import PRESETS
from skyrl_train.config.schema import SkyRLConfig, in_process
from skyrl_train.config.section import EVERY_RUN, Commands, keys_of
from skyrl_train.config.trainer import TrainerConfig, idle_async_keys
from skyrl_train.config.trees import look_up
from skyrl_train.error import ConfigError

logger = logging.getLogger(__name__)

type Command = Literal["rl", "sft", "dpo", "eval", "synthesize"]
type Server = Literal["inference", "trainer"]

# The keys under trainer.algorithm that each built-in estimator and loss reads. A plug-in may read any.
_ESTIMATOR_KEYS = {
    **dict.fromkeys(("rloo", "opo"), ()),
    **dict.fromkeys(("reinforce", "reinforce++"), ("gamma",)),
    "grpo": ("grpo_norm_by_std",),
    "gae": ("gamma", "lambd", "value_clip"),
}
_LOSS_KEYS = {
    **dict.fromkeys(("importance_sampling", "cross_entropy"), ()),
    **dict.fromkeys(("regular", "gspo"), ("eps_clip_.*",)),
    "dual_clip": ("eps_clip_.*", "clip_ratio_c"),
    "cispo": ("cispo_cap",),
    "aipo": ("aipo_cap",),
    "sapo": (r"sapo\..*",),
    "clip_cov": ("eps_clip_.*", r"clip_cov\..*"),
    "kl_cov": (r"kl_cov\..*",),
    "dppo": (r"dppo\..*",),
}


@functools.cache
def readers() -> dict[str, Commands]:
    """The commands that read each key, from the marks on its own field and on the sections around it."""
    found = {}
    for key, fields in keys_of(SkyRLConfig):
        marks = [mark for field in fields for mark in field.metadata if isinstance(mark, Commands)]
        found[key] = functools.reduce(operator.and_, marks)
    for name in SHARED_WITH_EVALUATION:  # these are the defaults of evaluation's own
        found[f"generator.sampling_params.{name}"] |= found[f"generator.eval_sampling_params.{name}"]
    return found


def is_read_by(command: Command | Server, key: str) -> bool:
    return Commands[command.upper()] in readers()[key]


def refuse_foreign_overrides(command: Command, keys: Collection[str]) -> None:
    """Refuses an override that this command does not read.

    A file may serve several commands. A key on the command line is meant for this one.
    """
    for key in _named(keys):
        if not is_read_by(command, key):
            others = ", ".join(str(each.name).lower() for each in readers()[key] & EVERY_RUN)
            twin = key.replace("generator.", "generator.eval_")
            hint = f"; set {twin}" if command == "eval" and twin != key and twin in readers() else ""
            raise ConfigError(f"{key} would have no effect: it is read by {others}, not by {command}{hint}")


def note_foreign_overrides(server: Server, keys: Collection[str]) -> None:
    """Warns of overrides that this server does not read.

    They are not refused, since a server may be started with the same words as its run.
    """
    if foreign := [key for key in _named(keys) if not is_read_by(server, key)]:
        logger.warning("passing over %s: %s does not read them", ", ".join(foreign), server)


def check_effects(config: SkyRLConfig, command: Command, *, refuse: bool = True) -> None:
    changed, idle = _changed_keys(config), defaultdict[str, list[str]](list)
    if foreign := [key for key in changed if not is_read_by(command, key)]:
        logger.warning("passing over %s: %s does not read them", ", ".join(foreign), command)
    if command in ("rl", "sft", "dpo") and not config.data.val_data:
        unheard = [key for key in changed if ".eval_" in key and key not in foreign]
        if unheard:
            logger.warning("passing over %s, since there is no data.val_data", ", ".join(unheard))
    evaluation = config.generator.eval_sampling_params
    if command in ("rl", "eval") and config.generator.eval_n_samples_per_prompt > 1 and evaluation.temperature == 0:
        logger.warning(
            "evaluation is greedy, so a prompt's samples are alike; set generator.eval_sampling_params.temperature"
        )
    for pattern, reason in _idle_keys(config, command):
        idle[reason] += [key for key in changed if key not in foreign and re.fullmatch(pattern, key)]
    for reason, keys in idle.items():
        if keys and refuse:
            raise ConfigError(f"{', '.join(keys)} would have no effect, since {reason}")
        if keys:
            logger.warning("passing over %s, since %s", ", ".join(keys), reason)


def _named(keys: Collection[str]) -> list[str]:
    """The config keys that these overrides name.

    A key inside a table, such as `data.columns.prompt`, names the table.
    """
    return [key for key in readers() if any(given == key or given.startswith(f"{key}.") for given in keys)]


def _changed_keys(config: SkyRLConfig) -> list[str]:
    """The keys that hold neither their default nor a value that another key gave them."""
    values, defaults = config.model_dump(), SkyRLConfig.model_validate({"generator": {}}).model_dump()
    implied: dict[str, Any] = {
        **PRESETS[config.trainer.algorithm.preset],
        **{
            f"generator.eval_sampling_params.{name}": getattr(config.generator.sampling_params, name)
            for name in SHARED_WITH_EVALUATION
        },
    }
    return [key for key in readers() if look_up(values, key) not in (look_up(defaults, key), implied.get(key, ...))]


def _idle_keys(config: SkyRLConfig, command: Command) -> Iterator[tuple[str, str]]:
    trainer = config.trainer
    yield from idle_parallel_keys(trainer.sharding)
    yield from idle_placement_keys(trainer.placement)
    yield from idle_engine_keys(config.generator)
    yield from idle_async_keys(trainer)
    for name, part in (("policy", trainer.policy), ("critic", trainer.critic)):
        if not part.model.lora.rank:
            yield rf"trainer\.{name}\.model\.lora\..*", f"trainer.{name}.model.lora.rank is 0"
        if part.optimizer_config.scheduler == "constant":
            yield rf"trainer\.{name}\.optimizer_config\.min_lr_ratio", "the scheduler is constant"
    if trainer.strategy == "tinker" and command in ("rl", "sft", "dpo"):
        yield (
            r"trainer\.(device|dtype|max_tokens_per_micro_batch|gradient_checkpointing|placement\..*)"
            r"|trainer\.(gpu_memory_gb|check_memory|prefix_sharing|policy\.model\.quantization)"
            rf"|generator\.(model_dtype|max_num_seqs|kv_cache_tokens|{'|'.join(EngineKeys.model_fields)})"
        ), "the Tinker server computes in its own way"
    else:
        yield r"trainer\.tinker\..*", "trainer.strategy is not tinker"
    if config.generator.env_workers == 0:
        yield r"generator\.env_memory_gb", "generator.env_workers is 0"
    if trainer.device == "cpu":
        yield r"trainer\.(gpu_memory_gb|check_memory)", "trainer.device is cpu"
    if in_process(config):
        yield (
            r"generator\.(engine_timeout|weight_sync_(bucket_mb|timeout))|trainer\.placement\.start_timeout"
        ), "the learner and the engine are in this process"
    spread = trainer.sharding is not None or trainer.strategy == "tinker" or not in_process(config)
    if spread or trainer.max_staleness or trainer.device == "cuda" or trainer.dtype == "bfloat16":
        yield r"trainer\.kept_products_gb", "the run is not synchronous, in one process and in float32 on a CPU"
    if config.generator.quantization:
        yield r"generator\.weight_sync_check", "a quantized engine's weights have other digests than the learner's"
    if trainer.sharding is None:
        yield r"trainer\.placement\.call_timeout", "the learners are in this process"
    if not {"wandb", "mlflow"} & set(trainer.logger):
        yield r"trainer\.project_name", "trainer.logger has neither wandb nor mlflow"
    for name in ("sampling_params", "eval_sampling_params"):
        if getattr(config.generator, name).temperature == 0:
            yield rf"generator\.{name}\.top_[kp]", f"generator.{name}.temperature is 0"
    if config.generator.backend == "openai":
        yield (
            r"trainer\.(device|dtype|max_prompt_length|eval_checkpoints)|generator\.(model_dtype|max_num_seqs|lockstep"
            r"|kv_cache_tokens|(?!chat_template_kwargs).*chat_.*|max_(input|sequence)_length|.*\.stop_token_ids)"
            r"|trainer\.placement\.start_timeout"
        ), "an endpoint runs its own model and tokenizer"
    else:
        yield r"generator\.endpoint\..*", "generator.backend is not openai"
    if trainer.algorithm.loss_reduction != "seq_mean_token_sum_norm":
        yield r"trainer\.algorithm\.max_seq_len", "loss_reduction is not seq_mean_token_sum_norm"
    if command == "rl":
        if (trainer.set_aside_after or 0) >= (trainer.epoch_limit or math.inf):
            yield r"trainer\.set_aside_.*", f"the run ends after epoch {trainer.epoch_limit} (trainer.epochs)"
        yield from _idle_teacher_keys(trainer)
        if not config.generator.sampling_params.truncates:
            yield r".*\.enable_sample_support_replay", "generator.sampling_params has neither top_k nor top_p"
        if not trainer.algorithm.uses_kl:
            yield (
                r"trainer\.(ref\..*|placement\.ref_.*|algorithm\.kl_(?!cov).*)"
            ), "neither use_kl_loss nor use_kl_in_reward is set"
        if trainer.algorithm.advantage_estimator in _ESTIMATOR_KEYS.keys() - {"gae"}:
            yield r"trainer\.(critic\.|placement\.critic_).*", f"{trainer.algorithm.advantage_estimator} has no critic"
        yield from ((rf"trainer\.algorithm\.({keys})", reason) for keys, reason in _idle_algorithm_keys(config))


def _idle_teacher_keys(trainer: TrainerConfig) -> Iterator[tuple[str, str]]:
    if not (teachers := trainer.teacher.by_role()):
        yield r"trainer\.(teacher\.|placement\.teacher_|algorithm\.opd\.).*", "trainer.teacher.model is not set"
    elif all(teacher.server_url for teacher in teachers.values()):
        yield r"trainer\.(teacher\.(?!model|server_url|others)|placement\.teacher_).*", "a server holds the teacher"
    if not trainer.learns_from_rewards:
        yield (
            r"trainer\.algorithm\.(advantage_.*|grpo_.*|gamma|lambd|use_kl_in_reward|(dynamic_sampling|overlong_buffer)\..*)"
            r"|trainer\.(critic\.|placement\.critic_).*|generator\.zero_reward_on_non_stop"
        ), "with a teacher, rewards count only if trainer.algorithm.opd.use_task_reward is set"


def _idle_algorithm_keys(config: SkyRLConfig) -> Iterator[tuple[str, str]]:
    algorithm = config.trainer.algorithm
    chosen = ((_ESTIMATOR_KEYS, algorithm.advantage_estimator), (_LOSS_KEYS, algorithm.policy_loss_type))
    for table, name in chosen:
        if name in table:
            others = {key for keys in table.values() for key in keys} - set(table[name])
            yield "|".join(others), f"{name} does not use it"
    if all(name in table for table, name in chosen):
        yield "params", "the estimator and the loss are built in"
    correction = algorithm.off_policy_correction
    conditions = {
        r"kl_ctrl\.(kl_target|horizon)": (algorithm.kl_ctrl.type == "adaptive", "kl_ctrl.type is fixed"),
        r"entropy_loss_coef": (algorithm.use_entropy_loss, "use_entropy_loss is not set"),
        r"dynamic_sampling\..*": (algorithm.dynamic_sampling.type, "dynamic_sampling.type is not set"),
        r"overlong_buffer\.len": (algorithm.overlong_buffer.penalty_factor, "its penalty_factor is 0"),
        r".*\.token_tis_.*": (correction.tis_ratio_type == "token", "tis_ratio_type is not token"),
        r".*\.sequence_tis_.*": (correction.tis_ratio_type == "sequence", "tis_ratio_type is not sequence"),
        r".*\.product_mask_.*": (correction.sequence_mask_metric == "product", "sequence_mask_metric is not product"),
        r".*\.geo_mask_.*": (correction.sequence_mask_metric == "geometric", "sequence_mask_metric is not geometric"),
    }
    yield from ((keys, reason) for keys, (in_use, reason) in conditions.items() if not in_use)
