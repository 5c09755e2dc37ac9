"""The `trainer` section."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from skyrl_train.config.algorithm import AlgorithmConfig
from skyrl_train.config.asynchrony import AsyncKeys
from skyrl_train.config.parallel import Parallelism
from skyrl_train.config.placement import PlacementConfig
from skyrl_train.config.section import (
    Beta,
    Count,
    Dtype,
    Integer,
    NonNegative,
    Positive,
    Section,
    Share,
    Text,
    Texts,
    Whole,
    listed,
)


class LoraConfig(Section):
    rank: Whole = 0
    """Train low-rank adapters of this rank. 0: train every weight."""
    alpha: Positive | None = None
    """An adapter's output is scaled by `alpha / rank`. Unset: the rank, or 32 on a Tinker server."""
    target_modules: Texts = ()
    """The linear layers to adapt, such as `q_proj`. Unset: all those of attention and, but in an MoE, of the MLPs."""


class ModelConfig(Section):
    path: Text | None = None
    """A Hugging Face model name, or a folder."""
    lora: LoraConfig = LoraConfig()


class OptimizerConfig(Section):
    lr: NonNegative = 1e-6
    """AdamW's learning rate."""
    adam_betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's two decay rates."""
    weight_decay: NonNegative = 0.0
    """AdamW's decoupled weight decay, on all parameters."""
    max_grad_norm: NonNegative = 1.0
    """The gradient is scaled down to this norm. 0: never."""
    scheduler: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls after the warm-up, until the run's last step."""
    num_warmup_steps: Whole = 0
    """Steps over which the learning rate rises linearly to `lr`."""
    min_lr_ratio: Share = 0.0
    """The share of `lr` that it falls toward."""


class PolicyConfig(Parallelism):
    model: ModelConfig = ModelConfig()
    optimizer_config: OptimizerConfig = OptimizerConfig()
    moe_aux_loss_coef: NonNegative = 0.0
    """The weight of an MoE's load-balancing loss."""


class RefModelConfig(Section):
    path: Text | None = None
    """The reference for KL and DPO, with the policy's vocabulary. Unset: the policy's path."""


class RefConfig(Parallelism):
    model: RefModelConfig = RefModelConfig()


class CriticOptimizerConfig(OptimizerConfig):
    lr: NonNegative = 1e-5
    """The critic's learning rate."""


class CriticConfig(Parallelism):
    model: ModelConfig = ModelConfig()
    """The policy's keys. The path, if unset, is the policy's; a value head takes the place of the model's own."""
    optimizer_config: CriticOptimizerConfig = CriticOptimizerConfig()
    """The policy's keys, with a default `lr` of 1e-5."""


class LogprobGapConfig(Section):
    warn: Positive | None = None
    """Warn above this `policy/logprob_gap`. Unset: 0.001 in float32, 0.05 with bfloat16."""
    stop: Positive | None = None
    """Stop above this, before the update. Unset: 0.05 in float32, 0.5 with bfloat16."""


class TinkerConfig(Section):
    base_url: Annotated[str, Field(pattern=r"^https?://[^/\s]+")] | None = None
    """Such as `http://127.0.0.1:8000`. Unset: `TINKER_BASE_URL`, or the hosted service. The key is `TINKER_API_KEY`."""
    timeout: Positive = 3600.0
    """Seconds for each pass, step, save and load."""


class TrainerConfig(AsyncKeys):
    policy: PolicyConfig = PolicyConfig()
    ref: RefConfig = RefConfig()
    critic: CriticConfig = CriticConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    logprob_gap: LogprobGapConfig = LogprobGapConfig()
    placement: PlacementConfig = PlacementConfig()
    tinker: TinkerConfig = TinkerConfig()

    strategy: Literal["fsdp2", "megatron", "tinker"] | None = None
    """What [shards the learners](scaling.md), or a [Tinker server](tx.md#training-with-skyrl-train) that trains and
    samples. Unset: `fsdp2` on several ranks."""

    output_dir: Text | None = None
    """The run folder. Unset: a folder under `outputs/` that is named after the settings."""
    plugins: Texts = ()
    """Files or modules to import first, which register estimators, losses or environments."""
    seed: Integer = 0
    """Decides the order of the rows and every sample."""
    epochs: Count | None = None
    """Passes over the data. Unset: one, or as many as `max_training_steps` takes."""
    max_training_steps: Count | None = None
    """The run ends after this many batches."""
    train_batch_size: Count = 8
    """Prompts a step. An epoch's last batch may be smaller."""
    policy_mini_batch_size: Count | None = None
    """Prompts an update. Unset: the whole batch."""
    update_epochs_per_batch: Count = 1
    """Passes over each batch."""
    max_tokens_per_micro_batch: Count | None = None
    """Distinct tokens a forward pass. It sets memory, not the gradient. Unset: 1,536 on a CPU and 8,192 on a GPU,
    or half of that more than the longest sequence; fewer on a GPU that has no room for them."""
    gradient_checkpointing: bool = False
    """Recompute activations in the backward pass, for less memory and more time. A sequence of over 3,072 tokens
    on a CPU or 16,384 on a GPU always is, unless `max_tokens_per_micro_batch` holds it."""
    max_prompt_length: Count | None = None
    """Rows whose prompt has more tokens are left out, with a warning. For `sft` and `dpo` the replies count too."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes a GPU if there is one."""
    dtype: Dtype = "auto"
    """The learner's compute type; its weights are always float32. `auto`: bfloat16 on a GPU that has it."""
    gpu_memory_gb: Positive | None = None
    """The memory of one GPU, in units of 10^9 bytes, that the run [plans for](gpu.md#will-it-fit). With it, `--dry-run`
    plans a GPU run on any machine. Unset: what the GPU has."""
    check_memory: bool = True
    """Shrink the micro-batch and the engines to fit on the GPUs, and refuse a run that by our estimate cannot."""

    eval_before_train: bool = True
    """Evaluate at step 0."""
    eval_interval: Integer = 10
    """Steps between evaluations. 0 or less: none but the one after the last step."""
    eval_batch_size: Count = 256
    """Prompts evaluated at once."""
    eval_checkpoints: Text | None = None
    """For `eval`: a run folder, to score each of its checkpoints, or one checkpoint."""
    ckpt_interval: Integer = 10
    """Steps between checkpoints. 0 or less: none but those after the last step and on Ctrl-C."""
    max_ckpts_to_keep: Integer = 2
    """Older checkpoints are removed once a newer one is whole. -1 keeps all."""
    resume_mode: Literal["latest", "none", "from_path"] = "latest"
    """`none` refuses a folder that holds checkpoints; `from_path` starts from `resume_path`."""
    resume_path: Text | None = None
    """A `global_step_N` folder, of this run or another."""
    remote_ckpt_path: Annotated[str, Field(pattern=r"^\w+://.+")] | None = None
    """Checkpoints are copied there too, such as to `s3://bucket/run`, and a run resumes from there."""
    hf_save_interval: Integer = -1
    """Steps between exports to `<export_path>/global_step_N/policy`. 0 or less: none."""
    export_path: Text | None = None
    """Where those go, and the last step's too. Unset: `exports/` in the run folder."""

    logger: Annotated[tuple[Literal["console", "wandb", "tensorboard", "mlflow"], ...], BeforeValidator(listed)] = (
        "console",
    )
    """Trackers to send the metrics to. The console and the run folder always get them."""
    project_name: Text = "skyrl"
    """The Weights & Biases project, or the MLflow experiment."""
    run_name: Text | None = None
    """The run's name in trackers and in the name of its default folder."""

    @property
    def epoch_limit(self) -> int | None:
        return self.epochs or (1 if self.max_training_steps is None else None)

    @property
    def sharding(self) -> Literal["fsdp2", "megatron"] | None:
        """What runs the learners, if they are not plain models in this process or on a Tinker server."""
        return None if self.strategy == "tinker" else self.strategy or ("fsdp2" if self.placement.elsewhere else None)

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.train_batch_size % (self.policy_mini_batch_size or 1):
            raise ValueError(
                f"policy_mini_batch_size ({self.policy_mini_batch_size}) must divide "
                f"train_batch_size ({self.train_batch_size})"
            )
        if (self.resume_mode == "from_path") != (self.resume_path is not None):
            raise ValueError("resume_mode=from_path and resume_path go together; set both or neither")
        for key in ("output_dir", "resume_path", "export_path"):
            if "://" in (getattr(self, key) or ""):
                raise ValueError(f"{key} must be a folder; remote_ckpt_path takes a URL, and resumes from it too")
        if self.max_ckpts_to_keep < 1 and self.max_ckpts_to_keep != -1:
            raise ValueError("max_ckpts_to_keep must be at least 1, or -1 to keep all")
        return self
