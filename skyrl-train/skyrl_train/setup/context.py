"""Settles a run's models, hardware and context length, and freezes them in the `RunContext` that builders take."""

import datetime
import functools
import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import jinja2
import torch

from skyrl_gym.rollout import ChatFormat, derive_seed
from skyrl_train.algorithms.estimators import ESTIMATORS
from skyrl_train.config import SkyRLConfig
from skyrl_train.config.placement import Role, is_frozen
from skyrl_train.config.trainer import VisionConfig
from skyrl_train.error import ConfigError, ModelError
from skyrl_train.generators.skyrl_gym_generator import build_chat_format
from skyrl_train.inference_engines.native.kv_cache import default_kv_tokens
from skyrl_train.inference_engines.remote.sglang import RESERVED_TOKENS
from skyrl_train.inference_engines.traces import Traces
from skyrl_train.learners.base import Execution
from skyrl_train.models.anatomy import with_trained_tower
from skyrl_train.models.hardware import can_use_gpu, choose_device, choose_dtype, gpu_bytes
from skyrl_train.models.loading import skeleton
from skyrl_train.models.lora import adapted_layers
from skyrl_train.models.matmul import bound_kernel_caches
from skyrl_train.models.router_loss import check_router_loss
from skyrl_train.models.routes import route_shape
from skyrl_train.models.source import ModelSource, open_model, with_vision

logger = logging.getLogger(__name__)

MAX_TEMPLATE_BYTES = 2**20
UNSEEN_GPU_BYTES = 20 * 2**30  # to size the cache of a GPU on another machine: a card of 24 GB has that much

type Models = Mapping[Role, ModelSource]


@dataclass(frozen=True)
class Hardware:
    """What the learners compute on, which may be another machine's."""

    device: torch.device
    dtype: torch.dtype
    gpu_bytes: float | None  # None on a CPU, or if no one has said


@dataclass(frozen=True)
class RunContext:
    """All that a run knows before it loads a weight."""

    config: SkyRLConfig
    models: Models
    chat: ChatFormat
    hardware: Hardware
    engine_dtype: torch.dtype
    kv_tokens: int  # the most that an engine holds
    engine_share: float  # of a GPU, for SGLang or vLLM
    engine_limit: int | None = None  # tokens of a sequence, if a running engine takes fewer than it should

    @property
    def model(self) -> ModelSource:
        return self.models["policy"]

    @property
    def device(self) -> torch.device:
        return self.hardware.device

    @property
    def execution(self) -> Execution:
        trainer = self.config.trainer
        budget, recomputes = trainer.max_tokens_per_micro_batch, trainer.gradient_checkpointing
        return Execution(budget, self.hardware.dtype, recomputes, prefix_sharing=trainer.prefix_sharing, checks=True)

    @property
    def traces(self) -> Traces:
        config = self.config
        return Traces(
            config.trainer.algorithm.enable_sample_support_replay, config.generator.enable_return_routed_experts
        )

    @property
    def lora_seed(self) -> int:
        return derive_seed(self.config.trainer.seed, "lora")

    @property
    def exact(self) -> bool:
        """Whether the engine and the learner both compute in float32, and so must agree to the last few bits."""
        computes_here = self.config.trainer.strategy != "tinker" and not self.samples_in_fp8
        return computes_here and self.hardware.dtype == self.engine_dtype == torch.float32

    @property
    def samples_in_fp8(self) -> bool:
        return self.config.generator.quantization == "fp8"

    @property
    def reference_is_free(self) -> bool:
        """Whether the reference is just the policy with its adapter off."""
        return self.config.trainer.policy.model.lora.rank > 0 and self.models.get("ref") is self.model

    @functools.cached_property
    def max_sequence_length(self) -> int:
        """The most tokens in a sequence, which is where an episode is cut."""
        context, wanted = self.model.context, self.config.generator.max_sequence_length
        if wanted is not None and wanted > context:
            raise ConfigError(f"generator.max_sequence_length is {wanted}, and the model's context is {context} tokens")
        if wanted is not None and wanted > self.kv_tokens:
            raise ConfigError(
                f"generator.max_sequence_length is {wanted}, and the KV cache holds {self.kv_tokens} tokens; "
                "raise generator.kv_cache_tokens"
            )
        room = min(context, self.kv_tokens) - (RESERVED_TOKENS if self.config.generator.backend == "sglang" else 0)
        return min(wanted or room, room, self.engine_limit or room)

    @functools.cached_property
    def rollout_config(self) -> SkyRLConfig:
        """The config that a generator gets: what `generator` left to the model and the hardware is filled in."""
        generator, vocabulary = self.config.generator, self.model.vocabulary
        for token in (*generator.sampling_params.stop_token_ids, *generator.eval_sampling_params.stop_token_ids):
            if token >= vocabulary:
                raise ConfigError(f"stop_token_ids holds {token}; the model's ids end at {vocabulary - 1}")
        usual = self.device.type == "cpu" and not self.config.trainer.max_staleness
        lockstep = usual if generator.lockstep is None else generator.lockstep
        filled = generator.model_copy(update={"max_sequence_length": self.max_sequence_length, "lockstep": lockstep})
        return self.config.model_copy(update={"generator": filled})

    @property
    def prompt_room(self) -> int:
        room = self.max_sequence_length - 1
        return min(room, self.rollout_config.generator.max_input_length or room)

    def on_date(self, date: datetime.date | None) -> "RunContext":
        """The context of a run whose chat template is always told that it is `date`."""
        generator = self.config.generator.model_copy(update={"chat_template_date": date})
        config = self.config.model_copy(update={"generator": generator})
        return replace(self, config=config, chat=self.chat.with_template_kwargs({}, date))


def open_context(config: SkyRLConfig, roles: Iterable[Role] = ()) -> RunContext:
    """The context of a command that computes in this process."""
    return make_context(config, open_models(config, roles), own_hardware(config))


def make_context(config: SkyRLConfig, models: Models, hardware: Hardware, served: int | None = None) -> RunContext:
    """Builds the run context from the config, the models and the hardware.

    `served` is the context length of a server that has told us its own.
    """
    bound_kernel_caches()
    generator, model, on_gpu = config.generator, models["policy"].config, hardware.device.type == "cuda"
    engine_dtype = hardware.dtype if generator.model_dtype == "auto" else getattr(torch, generator.model_dtype)
    sizes_itself = generator.backend == "vllm" or generator.backend == "sglang" and on_gpu
    if served or config.trainer.strategy == "tinker" or sizes_itself and generator.kv_cache_tokens is None:
        kv_tokens, wanted = served or models["policy"].context, generator.max_sequence_length
        if wanted is not None and wanted > kv_tokens:
            raise ConfigError(f"generator.max_sequence_length is {wanted}, and the server takes {kv_tokens} tokens")
    else:
        capacity = hardware.gpu_bytes or UNSEEN_GPU_BYTES if on_gpu else None
        kv_tokens = generator.kv_cache_tokens or default_kv_tokens(model, capacity, engine_dtype)
    chat = chat_format(config, models["policy"])
    return RunContext(config, models, chat, hardware, engine_dtype, kv_tokens, generator.gpu_memory_utilization)


def own_hardware(config: SkyRLConfig) -> Hardware:
    """The learners' hardware: this machine's, unless the config puts them on another's GPUs."""
    trainer = config.trainer
    elsewhere = trainer.placement.elsewhere and trainer.device == "cuda"
    return hardware_of(config, torch.device("cuda") if elsewhere else choose_device(trainer.device))


def hardware_of(
    config: SkyRLConfig, device: torch.device, dtype: torch.dtype | None = None, capacity: int | None = None
) -> Hardware:
    """Describes a device's hardware, filling in what is not given.

    A GPU that we cannot ask is taken to have bfloat16.
    """
    trainer = config.trainer
    if device.type == "cpu":
        return Hardware(device, dtype or choose_dtype(trainer.dtype, device), None)
    here = can_use_gpu()
    dtype = dtype or (choose_dtype(trainer.dtype, device) if here or trainer.dtype != "auto" else torch.bfloat16)
    if trainer.gpu_memory_gb is not None:
        return Hardware(device, dtype, trainer.gpu_memory_gb * 1e9)
    return Hardware(device, dtype, capacity or (gpu_bytes() if here else None))


def roles_of(config: SkyRLConfig, command: str) -> list[Role]:
    """The models that a run has."""
    algorithm = config.trainer.algorithm
    has: dict[Role, bool] = {
        "policy": True,
        "ref": command == "dpo" or command == "rl" and algorithm.uses_kl,
        "critic": command == "rl" and ESTIMATORS[algorithm.advantage_estimator].needs_critic,
    }
    has["critic"] &= config.trainer.learns_from_rewards
    has |= {role: command == "rl" and not each.server_url for role, each in config.trainer.teacher.by_role().items()}
    return [role for role in has if has[role]]


def open_models(config: SkyRLConfig, roles: Iterable[Role] = ()) -> Models:
    """Reads the configs and the tokenizers of the policy and of `roles`, and refuses what cannot be trained."""
    trainer, here = config.trainer, config.trainer.strategy != "tinker"
    policy = open_model(str(trainer.policy.model.path), computed_here=here)
    models: dict[Role, ModelSource] = {"policy": with_vision(policy, trainer.vision) if here else policy}
    if models["policy"].vision is None and trainer.vision != VisionConfig():
        cause = f"'{policy.path}' has no vision tower with a processor" if here else "Tinker is sent no pictures"
        raise ConfigError(f"trainer.vision would have no effect: {cause}")
    if config.generator.enable_return_routed_experts:
        route_shape(models["policy"].config)  # which refuses a dense model
    check_router_loss(models["policy"].config, trainer.policy.moe_aux_loss_coef)
    models |= {role: open_beside(config, role, models["policy"]) for role in roles}
    for role, source in models.items():
        if not is_frozen(role) and (lora := trainer.keys_of(role).model.lora).target_modules:
            adapted_layers(skeleton(source.config), lora)  # which refuses a name that the model lacks
    if trainer.vision.train_tower:  # only now, since the other models keep a frozen one
        models["policy"] = replace(models["policy"], config=with_trained_tower(policy.config))
    return models


def open_beside(config: SkyRLConfig, role: Role, policy: ModelSource) -> ModelSource:
    """Opens a model that must read the policy's tokens."""
    kind, _, name = role.partition(":")
    key = f"trainer.teacher.others.{name}" if name else f"trainer.{kind}.model" + ".path" * (kind != "teacher")
    if (path := config.trainer.path_of(role)) is None or path == config.trainer.policy.model.path:
        return policy
    model = open_model(path, key)
    if model.tokenizer.get_vocab() != policy.tokenizer.get_vocab():
        raise ModelError(f"{key}: '{path}' has another vocabulary than the policy, so it cannot read its tokens")
    if kind == "teacher" and model.vocabulary < policy.vocabulary:
        raise ModelError(
            f"{key}: '{path}' scores {model.vocabulary} ids, and the policy draws from {policy.vocabulary}"
        )
    return with_vision(model, config.trainer.vision)


def chat_format(config: SkyRLConfig, model: ModelSource) -> ChatFormat:
    generator, tokenizer = config.generator, model.tokenizer
    if generator.chat_template is not None:
        tokenizer.chat_template = _read_template(Path(generator.chat_template).expanduser())
        try:
            tokenizer.apply_chat_template([{"role": "user", "content": "?"}], tokenize=False)
        except jinja2.TemplateSyntaxError as error:
            raise ConfigError(f"{generator.chat_template}, line {error.lineno}: {error.message}") from error
        except Exception as error:  # it may want other messages, and the rows will tell
            logger.debug("the chat template refuses a lone question: %s", error)
    if not tokenizer.chat_template:
        raise ModelError(
            f"'{model.path}' has no chat template; choose an instruction-tuned model, "
            "or give a Jinja file as generator.chat_template"
        )
    chat = build_chat_format(generator, tokenizer, model.end_ids)
    for name in generator.chat_template_kwargs:
        if name not in str(tokenizer.chat_template):
            logger.warning("generator.chat_template_kwargs.%s has no effect: the chat template never reads it", name)
    return chat


def _read_template(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_TEMPLATE_BYTES:
            raise ConfigError(f"generator.chat_template: {path} is larger than 1 MiB")
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise ConfigError(f"generator.chat_template: cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"generator.chat_template: {path} is not UTF-8; save it as that") from error
