"""Building a local model's parts from the config."""

import functools
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2
import torch

from skyrl_gym.rollout import ChatFormat, derive_seed
from skyrl_train.assembly.plan import MakeGenerator
from skyrl_train.config import SkyRLConfig
from skyrl_train.config.placement import Role
from skyrl_train.config.trainer import LoraConfig, OptimizerConfig
from skyrl_train.error import ConfigError, ModelError
from skyrl_train.generators.base import GeneratorInterface
from skyrl_train.inference_engines.native.engine import NativeEngine
from skyrl_train.inference_engines.native.kv_cache import default_kv_tokens
from skyrl_train.inference_engines.remote.sglang import RESERVED_TOKENS
from skyrl_train.learners.base import Scorer
from skyrl_train.learners.torch_critic import TorchCritic
from skyrl_train.learners.torch_learner import TorchLearner, WithoutAdapter
from skyrl_train.learners.tree_model import Execution
from skyrl_train.models.hardware import can_use_gpu, choose_device, choose_dtype, gpu_bytes
from skyrl_train.models.loading import ModelSource, load_policy, open_model, skeleton
from skyrl_train.models.lora import adapted_layers, add_adapter
from skyrl_train.models.matmul import bound_kernel_caches
from skyrl_train.models.router_loss import check_router_loss
from skyrl_train.weight_sync.check import SyncCheck
from skyrl_train.weight_sync.memory import MemorySync

logger = logging.getLogger(__name__)

MAX_TEMPLATE_BYTES = 2**20
UNSEEN_GPU_BYTES = 20 * 2**30  # to size the cache of a GPU on another machine: a card of 24 GB has that much


class Parts:
    """Making it settles and checks all that needs no weights. Each heavy part is built when it is asked for."""

    def __init__(self, config: SkyRLConfig, *, planning: bool = False) -> None:
        """`planning`: nothing will run, so the GPUs that the config asks for need not be here."""
        bound_kernel_caches()
        self.config, trainer = config, config.trainer
        self._engines_take: int | None = None
        self.engine_share = config.generator.gpu_memory_utilization
        wants_gpu = trainer.device == "cuda" or planning and trainer.gpu_memory_gb is not None
        self.planned_only = planning and wants_gpu and not can_use_gpu()
        gpu_elsewhere = self.planned_only or trainer.placement.elsewhere and trainer.device == "cuda"
        self.compute_on(torch.device("cuda") if gpu_elsewhere else choose_device(trainer.device))
        self.model = open_model(str(trainer.policy.model.path))
        self._sources: dict[Role, ModelSource] = {"policy": self.model}
        self.chat, self.lora_seed = self._chat_format(), derive_seed(trainer.seed, "lora")
        _check_adapter(self.model, trainer.policy.model.lora)
        check_router_loss(self.model.config, trainer.policy.moe_aux_loss_coef)

    def compute_on(self, device: torch.device, dtype: torch.dtype | None = None, capacity: int | None = None) -> None:
        """It may be another machine's, of `capacity` bytes. A GPU that we cannot ask is taken to have bfloat16."""
        trainer, engine_dtype = self.config.trainer, self.config.generator.model_dtype
        unseen = device.type == "cuda" and not torch.cuda.is_available() and trainer.dtype == "auto"
        self.device, dtype = device, dtype or (torch.bfloat16 if unseen else choose_dtype(trainer.dtype, device))
        self.execution = Execution(trainer.max_tokens_per_micro_batch, dtype, trainer.gradient_checkpointing)
        self.engine_dtype = dtype if engine_dtype == "auto" else getattr(torch, engine_dtype)
        self.gpu_bytes: float | None = None
        if device.type == "cuda":
            here = gpu_bytes() if can_use_gpu() else None
            self.gpu_bytes = trainer.gpu_memory_gb * 1e9 if trainer.gpu_memory_gb else capacity or here
        for derived in ("playing_config", "kv_tokens"):
            self.__dict__.pop(derived, None)

    @functools.cached_property
    def kv_tokens(self) -> int:
        capacity = None if self.device.type == "cpu" else self.gpu_bytes or UNSEEN_GPU_BYTES
        given = self.config.generator.kv_cache_tokens
        return given or default_kv_tokens(self.model.config, capacity, self.engine_dtype)

    def resize(self, config: SkyRLConfig, engine_share: float, kv_tokens: int) -> None:
        """To what fits on the GPUs. The new config differs at most in the size of a micro-batch."""
        self.config, self.engine_share, self.kv_tokens = config, engine_share, kv_tokens
        self.execution = replace(self.execution, token_budget=config.trainer.max_tokens_per_micro_batch)
        self.__dict__.pop("playing_config", None)

    def limit_context(self, tokens: int | None) -> None:
        """For a server, whose limit takes the place of our KV cache's."""
        self.kv_tokens, wanted = (
            tokens or self.model.config.max_position_embeddings,
            self.config.generator.max_sequence_length,
        )
        if wanted is not None and wanted > self.kv_tokens:
            raise ConfigError(
                f"generator.max_sequence_length is {wanted}, and the server takes {self.kv_tokens} tokens"
            )

    def cut_sequences_at(self, tokens: int) -> None:
        """What the running engines take. SGLang's depends on the KV cache that it found room for."""
        if tokens < (self.playing_config.generator.max_sequence_length or 0):
            logger.warning("an engine takes sequences of only %d tokens, so episodes are cut there", tokens)
            self._engines_take = tokens
            del self.playing_config

    @functools.cached_property
    def playing_config(self) -> SkyRLConfig:
        """The config, with what `generator` left to the model and the hardware filled in."""
        generator, vocabulary = self.config.generator, self.model.config.vocab_size
        for token in (*generator.sampling_params.stop_token_ids, *generator.eval_sampling_params.stop_token_ids):
            if token >= vocabulary:
                raise ConfigError(f"stop_token_ids holds {token}; the model's ids end at {vocabulary - 1}")
        usual = self.device.type == "cpu" and not self.config.trainer.max_staleness
        lockstep = usual if generator.lockstep is None else generator.lockstep
        filled = generator.model_copy(update={"max_sequence_length": self._max_sequence_length(), "lockstep": lockstep})
        return self.config.model_copy(update={"generator": filled})

    @property
    def prompt_room(self) -> int:
        generator = self.playing_config.generator
        room = (generator.max_sequence_length or 0) - 1
        return min(room, generator.max_input_length or room)

    @property
    def exact(self) -> bool:
        """Whether the engine and the learner both compute in float32, and so must agree to the last few bits."""
        return self.config.trainer.strategy != "tinker" and self.execution.dtype == self.engine_dtype == torch.float32

    def source(self, role: Role) -> ModelSource:
        if role not in self._sources:
            source = self._companion(getattr(self.config.trainer, role).model.path, f"trainer.{role}.model.path")
            if role == "critic":
                _check_adapter(source, self.config.trainer.critic.model.lora)
            self._sources[role] = source
        return self._sources[role]

    @property
    def reference_is_free(self) -> bool:
        return self.config.trainer.policy.model.lora.rank > 0 and self.source("ref") is self.model

    def learner(self, optimizer: OptimizerConfig | None) -> TorchLearner:
        model, adapter = self._load(self.model, self.config.trainer.policy.model.lora)
        coefficient = self.config.trainer.policy.moe_aux_loss_coef
        return TorchLearner(model, optimizer, self.execution, adapter, moe_aux_loss_coef=coefficient)

    def reference(self, learner: Any) -> Scorer:
        if self.reference_is_free and learner is not None:
            return WithoutAdapter(learner)
        return TorchLearner(load_policy(self.source("ref").path, self.device), None, self.execution)

    def critic(self) -> TorchCritic:
        critic = self.config.trainer.critic
        return TorchCritic(
            self._load(self.source("critic"), critic.model.lora)[0], critic.optimizer_config, self.execution
        )

    def engine(self, learner: Any = None) -> NativeEngine:
        """It has weights of its own, so it needs nothing of the learner."""
        return NativeEngine(
            self.model.config,
            self.chat.decode,
            kv_tokens=self.kv_tokens,
            device=self.device,
            dtype=self.engine_dtype,
            max_num_seqs=self.config.generator.max_num_seqs,
            end_ids=self.chat.end_ids,
        )

    def weight_sync(self, learner: Any, engine: Any) -> MemorySync:
        checked = self.config.generator.weight_sync_check and self.config.trainer.strategy != "tinker"
        return MemorySync(learner, engine, SyncCheck() if checked else None)

    def generator(self, make: MakeGenerator, engine: Any) -> GeneratorInterface:
        return make(self.playing_config, self.chat.tokenizer, engine)

    def _load(self, source: ModelSource, lora: LoraConfig) -> tuple[Any, Any]:
        model = load_policy(source.path, self.device)
        return model, add_adapter(model, lora, self.lora_seed) if lora.rank else None

    def _companion(self, path: str | None, key: str) -> ModelSource:
        """A model that reads the policy's tokens."""
        if path is None or path == self.config.trainer.policy.model.path:
            return self.model
        source = open_model(path, key)
        if source.tokenizer.get_vocab() != self.model.tokenizer.get_vocab():
            raise ModelError(f"{key}: '{path}' has another vocabulary than the policy, so it cannot read its tokens")
        return source

    def _chat_format(self) -> ChatFormat:
        generator, tokenizer = self.config.generator, self.model.tokenizer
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
                f"'{self.model.path}' has no chat template; choose an instruction-tuned model, "
                "or give a Jinja file as generator.chat_template"
            )
        return ChatFormat(
            tokenizer, end_ids=self.model.end_ids, retokenize_chat_history=generator.retokenize_chat_history
        )

    def _max_sequence_length(self) -> int:
        context, wanted = self.model.config.max_position_embeddings, self.config.generator.max_sequence_length
        if wanted is not None and wanted > context:
            raise ConfigError(f"generator.max_sequence_length is {wanted}, and the model's context is {context} tokens")
        if wanted is not None and wanted > self.kv_tokens:
            raise ConfigError(
                f"generator.max_sequence_length is {wanted}, and the KV cache holds {self.kv_tokens} tokens; "
                "raise generator.kv_cache_tokens"
            )
        room = min(context, self.kv_tokens) - (RESERVED_TOKENS if self.config.generator.backend == "sglang" else 0)
        return min(wanted or room, room, self._engines_take or room)


def _check_adapter(source: ModelSource, lora: LoraConfig) -> None:
    if lora.target_modules:
        adapted_layers(skeleton(source.config), lora)


def _read_template(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_TEMPLATE_BYTES:
            raise ConfigError(f"generator.chat_template: {path} is larger than 1 MiB")
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise ConfigError(f"generator.chat_template: cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"generator.chat_template: {path} is not UTF-8; save it as that") from error
