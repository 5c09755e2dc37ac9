"""Defines the `trainer` section."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from skyrl_train.config.algorithm import AlgorithmConfig
from skyrl_train.config.placement import Parallelism, PlacementConfig, Role, kind_of
from skyrl_train.config.section import (
    DPO,
    EVAL,
    EVERY_RUN,
    INFERENCE,
    RL,
    SAMPLING,
    SYNTHESIZE,
    TRAINER,
    TRAINING,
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

PrefixSharing = Literal["auto", "flat", "forked", "plain"]


class AsynchronyConfig(Section):
    mode: Literal["adaptive", "fixed", "april"] = "adaptive"
    """How far sampling [runs ahead](training.md#asynchronous-training): as far as the measured staleness allows,
    always `max_staleness` batches, or by `oversampling`."""
    target: Annotated[Positive, Field(le=1)] = 0.15
    """The staleness score that `adaptive` aims at."""
    ceiling: Annotated[Positive, Field(le=1)] = 0.2
    """Above this score its steps are synchronous."""
    oversampling: Positive = 1.0
    """`april` starts this many batches' worth of groups more than a step needs."""
    round_seconds: Positive | None = None
    """A step that has waited this long trains on the groups that have ended. Unset: it waits for a full batch."""

    @model_validator(mode="after")
    def _ceiling_is_higher(self) -> Self:
        if self.target >= self.ceiling:
            raise ValueError(f"target ({self.target:g}) must be under ceiling ({self.ceiling:g})")
        return self


class AsyncKeys(Section):
    max_staleness: Annotated[Whole, RL] = 0
    """A trained token is at most this many versions old. 0: synchronous."""
    asynchrony: Annotated[AsynchronyConfig, RL] = AsynchronyConfig()
    curriculum: Annotated[bool, RL] = False
    """Each epoch takes its prompts from the easiest to the hardest, by their pass rates so far."""
    set_aside_after: Annotated[Count | None, RL] = None
    """A prompt is [set aside](python.md#choosing-prompts) once this many of its groups in a row were wholly solved, or
    this many not at all. Unset: never."""
    set_aside_epochs: Annotated[Count | None, RL] = None
    """Such a prompt is tried again after missing this many epochs. Unset: never."""
    choose_prompts: Annotated[Text | None, RL] = None
    """Your own function that says whether to play a prompt, as `module:name` or `file.py:name`."""
    episode_retries: Annotated[Whole | None, RL] = None
    """How often an episode that raises or times out is played again. Unset: once, or never in a synchronous run."""
    max_failure_rate: Annotated[Positive, Field(le=1), RL] = 0.5
    """The run stops once this share of its recent episodes could not be scored."""
    stall_seconds: Annotated[Positive, TRAINING] = 600.0
    """After so long at one thing, the run warns and names what it waits for."""

    @model_validator(mode="after")
    def _oversampling_fits(self) -> Self:
        if self.asynchrony.mode == "april" and 0 < self.max_staleness < self.asynchrony.oversampling:
            raise ValueError(
                f"asynchrony.oversampling ({self.asynchrony.oversampling:g}) is over max_staleness "
                f"({self.max_staleness}), so the spare groups would be too old to train on"
            )
        return self


def idle_async_keys(keys: AsyncKeys) -> Iterator[tuple[str, str]]:
    if keys.set_aside_after is None:
        yield r"trainer\.set_aside_epochs", "trainer.set_aside_after is not set"
    if not keys.max_staleness:
        yield r"trainer\.(asynchrony\..*|algorithm\.off_policy_correction\.when_stale)", "trainer.max_staleness is 0"
        return
    if keys.asynchrony.mode != "adaptive":
        yield r"trainer\.asynchrony\.(target|ceiling)", "trainer.asynchrony.mode is not adaptive"
    if keys.asynchrony.mode != "april":
        yield r"trainer\.asynchrony\.oversampling", "trainer.asynchrony.mode is not april"


class LoraConfig(Section):
    rank: Whole = 0
    """Train low-rank adapters of this rank. 0: train every weight."""
    alpha: Positive | None = None
    """An adapter's output is scaled by `alpha / rank`. Unset: the rank, or 32 on a Tinker server."""
    target_modules: Texts = ()
    """The linear layers to adapt, such as `q_proj`; `experts` stands for an MoE's routed experts. Unset: all those of
    attention, of recurrent layers and, but in an MoE, of the MLPs."""


class ModelConfig(Section):
    path: Text | None = None
    """A Hugging Face model name, or a folder. It may be a peft adapter, which is merged into its base."""
    lora: Annotated[LoraConfig, TRAINING | TRAINER] = LoraConfig()
    quantization: Annotated[Literal["nf4"] | None, TRAINING | TRAINER] = None
    """`nf4` holds a LoRA run's frozen base in 4 bits, as [QLoRA](gpu.md#one-small-card) does."""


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
    optimizer_config: Annotated[OptimizerConfig, TRAINING | TRAINER] = OptimizerConfig()
    moe_aux_loss_coef: Annotated[NonNegative, TRAINING | TRAINER] = 0.0
    """The weight of an MoE's load-balancing loss."""


class RefModelConfig(Section):
    path: Text | None = None
    """The reference for KL and DPO, with the policy's vocabulary. Unset: the policy's path."""


class RefConfig(Parallelism):
    model: RefModelConfig = RefModelConfig()


class TeacherSource(Section):
    model: Text | None = None
    """The model to [distil](supervised.md#distillation): a Hugging Face name or a folder, with the policy's
    vocabulary."""
    server_url: Text | None = None
    """An engine that serves that model, such as `http://127.0.0.1:8001`. Unset: the run loads it."""

    @model_validator(mode="before")
    @classmethod
    def _from_a_name(cls, given: Any) -> Any:
        return {"model": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _is_named(self) -> Self:
        if self.model is None and (self.server_url or type(self) is TeacherSource):
            raise ValueError("a teacher needs its `model`, whose tokenizer must be checked even if a server holds it")
        return self


class TeacherConfig(Parallelism, TeacherSource):
    others: dict[str, TeacherSource] = {}
    """More teachers by name, each a model or those two keys. A row's column `teacher` chooses among them."""

    def by_role(self) -> dict[Role, TeacherSource]:
        others = {f"teacher:{name}": teacher for name, teacher in self.others.items()}
        return ({"teacher": self} if self.model else {}) | others


def teacher_of(columns: Mapping[str, Any]) -> Role:
    """The role of the teacher that a row chooses."""
    return "teacher" if columns.get("teacher") in (None, "") else f"teacher:{columns['teacher']}"


class CriticOptimizerConfig(OptimizerConfig):
    lr: NonNegative = 1e-5
    """The critic's learning rate."""


class CriticConfig(Parallelism):
    model: ModelConfig = ModelConfig()
    """The policy's keys. The path, if unset, is the policy's; a value head takes the place of the model's own."""
    optimizer_config: CriticOptimizerConfig = CriticOptimizerConfig()
    """The policy's keys, with a default `lr` of 1e-5."""


class VisionConfig(Section):
    train_tower: bool = False
    """Train the policy's vision tower too. A frozen one encodes each [picture](models.md#pictures) only once."""
    processor_kwargs: dict[str, Any] = {}
    """Options for the model's processor, such as `{do_image_splitting: false}`."""
    cache_gb: NonNegative = 4.0
    """Host memory for a frozen tower's encoded pictures, in units of 10^9 bytes."""
    fetch_urls: bool = False
    """Fetch pictures that rows, environments or a server's clients give as web addresses."""


class LogprobGapConfig(Section):
    warn: Positive | None = None
    """Warn above this `policy/logprob_gap`. Unset: 0.001 in float32, 0.05 with bfloat16, 0.2 with FP8 sampling."""
    stop: Positive | None = None
    """Stop above this, before the update. Unset: 0.05 in float32, 0.5 with bfloat16, 1 with FP8 sampling."""


class TinkerConfig(Section):
    base_url: Annotated[str, Field(pattern=r"^https?://[^/\s]+")] | None = None
    """Such as `http://127.0.0.1:8000`. Unset: `TINKER_BASE_URL`, or the hosted service. The key is `TINKER_API_KEY`."""
    timeout: Positive = 3600.0
    """Seconds for each pass, step, save and load."""


class TrainerConfig(AsyncKeys):
    policy: Annotated[PolicyConfig, EVERY_RUN | INFERENCE | TRAINER] = PolicyConfig()
    ref: Annotated[RefConfig, RL | DPO | TRAINER] = RefConfig()
    critic: Annotated[CriticConfig, RL | TRAINER] = CriticConfig()
    teacher: Annotated[TeacherConfig, RL | TRAINER] = TeacherConfig()
    algorithm: Annotated[AlgorithmConfig, TRAINING] = AlgorithmConfig()
    vision: Annotated[VisionConfig, EVERY_RUN | INFERENCE | TRAINER] = VisionConfig()
    logprob_gap: Annotated[LogprobGapConfig, RL] = LogprobGapConfig()
    placement: Annotated[PlacementConfig, EVERY_RUN | TRAINER] = PlacementConfig()
    tinker: Annotated[TinkerConfig, TRAINING] = TinkerConfig()

    strategy: Annotated[Literal["fsdp2", "megatron", "tinker"] | None, TRAINING | TRAINER] = None
    """What [shards the learners](scaling.md), or a [Tinker server](tx.md#training-with-skyrl-train) that trains and
    samples. Unset: `fsdp2` on several ranks."""

    output_dir: Annotated[Text | None, EVERY_RUN] = None
    """The run folder. Unset: a folder under `outputs/` that is named after the settings."""
    plugins: Annotated[Texts, EVERY_RUN | TRAINER] = ()
    """Files or modules to import first, which register estimators, losses or environments."""
    seed: Annotated[Integer, EVERY_RUN | TRAINER] = 0
    """Decides the order of the rows and every sample."""
    epochs: Annotated[Count | None, TRAINING] = None
    """Passes over the data. Unset: one, or as many as `max_training_steps` takes."""
    max_training_steps: Annotated[Count | None, TRAINING] = None
    """The run ends after this many batches, or after `epochs` if that is set and comes first."""
    train_batch_size: Annotated[Count, TRAINING | SYNTHESIZE] = 8
    """Prompts a step. An epoch's last batch may be smaller."""
    policy_mini_batch_size: Annotated[Count | None, RL] = None
    """Prompts an update. Unset: the whole batch."""
    update_epochs_per_batch: Annotated[Count, RL] = 1
    """Passes over each batch."""
    max_tokens_per_micro_batch: Annotated[Count | None, TRAINING | TRAINER] = None
    """Distinct tokens a forward pass. It sets memory, not the gradient. Unset: 1,536 on a CPU and 8,192 on a GPU,
    or half of that more than the longest sequence; fewer on a GPU that has no room for them."""
    gradient_checkpointing: Annotated[bool, TRAINING | TRAINER] = False
    """Recompute activations in the backward pass, for less memory and more time. A sequence of over 3,072 tokens
    on a CPU or 16,384 on a GPU always is, unless `max_tokens_per_micro_batch` holds it. Left unset, it is turned on
    for a GPU that has no room otherwise."""
    prefix_sharing: Annotated[PrefixSharing, EVERY_RUN | INFERENCE | TRAINER] = "auto"
    """The fastest [way](models.md#three-ways) that the learner and the native engine may take, if it is exact
    for the model. `auto` is `flat`, with our own layers where they equal the model's."""
    kept_products_gb: Annotated[NonNegative | None, RL] = None
    """Memory in which the sampler [keeps its matrix products](models.md#on-a-cpu) for the learner, in a synchronous
    run in one process, in float32 on a CPU. 0 keeps none. Unset: 1.5, or a tenth of the machine's if that is less."""
    max_prompt_length: Annotated[Count | None, EVERY_RUN] = None
    """Rows whose prompt has more tokens are left out, with a warning. For `sft` and `dpo` the replies count too."""
    device: Annotated[Literal["auto", "cpu", "cuda"], EVERY_RUN | INFERENCE | TRAINER] = "auto"
    """`auto` takes a GPU if there is one."""
    dtype: Annotated[Dtype, EVERY_RUN | INFERENCE | TRAINER] = "auto"
    """The learner's compute type; what it trains is always float32. `auto`: bfloat16 on a GPU that has it."""
    gpu_memory_gb: Annotated[Positive | None, TRAINING] = None
    """The memory of one GPU, in units of 10^9 bytes, that the run [plans for](gpu.md#will-it-fit). With it, `--dry-run`
    plans a GPU run on any machine. Unset: what the GPU has."""
    check_memory: Annotated[bool, TRAINING] = True
    """Shrink the micro-batch and the engines to fit on the GPUs, and refuse a run that by our estimate cannot."""

    eval_before_train: Annotated[bool, TRAINING] = True
    """Evaluate at step 0."""
    eval_interval: Annotated[Integer, TRAINING] = 10
    """Steps between evaluations. 0 or less: none but the one after the last step."""
    eval_batch_size: Annotated[Count, TRAINING | EVAL] = 256
    """Prompts evaluated at once."""
    eval_checkpoints: Annotated[Text | None, EVAL] = None
    """For `eval`: a run folder, to score each of its checkpoints, or one checkpoint."""
    ckpt_interval: Annotated[Integer, TRAINING] = 10
    """Steps between checkpoints. 0 or less: none but those after the last step and on Ctrl-C."""
    ckpt_in_background: Annotated[bool, TRAINING] = True
    """Training goes on while a checkpoint is written, from a copy of each rank's share in host memory."""
    max_ckpts_to_keep: Annotated[Integer, TRAINING] = 2
    """Older checkpoints are removed once a newer one is whole. -1 keeps all."""
    resume_mode: Annotated[Literal["latest", "none", "from_path"], TRAINING] = "latest"
    """`none` refuses a folder that holds checkpoints; `from_path` starts from `resume_path`."""
    resume_path: Annotated[Text | None, TRAINING] = None
    """A `global_step_N` folder, of this run or another."""
    remote_ckpt_path: Annotated[Annotated[str, Field(pattern=r"^\w+://.+")] | None, TRAINING] = None
    """Checkpoints are copied there too, such as to `s3://bucket/run`, and a run resumes from there."""
    hf_save_interval: Annotated[Integer, TRAINING] = -1
    """Steps between exports to `<export_path>/global_step_N/policy`. 0 or less: none."""
    export_path: Annotated[Text | None, TRAINING] = None
    """Where those go, and the last step's too. Unset: `exports/` in the run folder."""

    max_episodes_gb: Annotated[NonNegative, SAMPLING] = 5.0
    """The room on disk for [the run's episodes](monitoring.md#every-episode-is-kept), in units of 10^9 bytes. Past it,
    old steps are thinned. 0 keeps none."""
    logger: Annotated[
        tuple[Literal["console", "wandb", "tensorboard", "mlflow"], ...], BeforeValidator(listed), TRAINING
    ] = ("console",)
    """Trackers to send the metrics to. The console and the run folder always get them."""
    project_name: Annotated[Text, TRAINING] = "skyrl"
    """The Weights & Biases project, or the MLflow experiment."""
    run_name: Annotated[Text | None, EVERY_RUN] = None
    """The run's name in trackers and in the name of its default folder."""

    def keys_of(self, role: Role) -> Any:
        """A role's section."""
        return getattr(self, kind_of(role))

    def path_of(self, role: Role) -> str | None:
        return self.teacher.by_role()[role].model if kind_of(role) == "teacher" else self.keys_of(role).model.path

    @property
    def learns_from_rewards(self) -> bool:
        return not self.teacher.by_role() or self.algorithm.opd.use_task_reward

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
        if self.vision.train_tower and self.policy.model.lora.rank:
            raise ValueError("vision.train_tower trains every weight of the tower, so policy.model.lora.rank must be 0")
        if self.max_ckpts_to_keep < 1 and self.max_ckpts_to_keep != -1:
            raise ValueError("max_ckpts_to_keep must be at least 1, or -1 to keep all")
        return self
