"""Defines the `generator` section: sampling, the engines, and how weights reach them."""

import datetime
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from skyrl_train.config.section import (
    EVAL,
    EVERY_RUN,
    INFERENCE,
    RL,
    SAMPLING,
    SYNTHESIZE,
    TRAINER,
    Count,
    Dtype,
    Integer,
    NonNegative,
    Number,
    Positive,
    Section,
    Share,
    Text,
    Texts,
    Whole,
)

type SyncMethod = Literal["memory", "broadcast", "ipc", "disk", "adapter", "delta"]

SHARED_WITH_EVALUATION = ("max_generate_length", "stop", "stop_token_ids")


class EngineKeys(Section):
    backend: Annotated[Literal["native", "sglang", "vllm", "openai"], SAMPLING | INFERENCE | TRAINER] = "native"
    """`openai`, for `eval` and `synthesize`, asks `endpoint` for the model that `trainer.policy.model.path` names."""
    num_inference_engines: Annotated[Count, SAMPLING] = 1
    """Engines to launch."""
    inference_engine_tensor_parallel_size: Annotated[Count, SAMPLING] = 1
    """GPUs of each SGLang or vLLM engine."""
    remote_inference_engine_urls: Annotated[Texts, SAMPLING] = ()
    """Engines that are running already, to use instead of launching any."""
    engine_python: Annotated[Text | None, SAMPLING] = None
    """The Python of the environment that has SGLang or vLLM. Unset: this one."""
    gpu_memory_utilization: Annotated[Share, SAMPLING] = 0.8
    """The share of its GPUs' memory that an SGLang or vLLM engine takes. One that takes turns with a learner
    [gets less](gpu.md#will-it-fit) if the learner needs the room."""
    engine_init_kwargs: Annotated[dict[str, Any], SAMPLING] = {}
    """More options for SGLang's or vLLM's server."""
    quantization: Annotated[Literal["fp8"] | None, SAMPLING] = None
    """SGLang or vLLM [samples in FP8](engines.md#sampling-in-fp8), and the loss corrects for it."""
    engine_timeout: Annotated[Positive, SAMPLING] = 120.0
    """Seconds for an engine's server to show that it is alive. Then its requests go to the others."""
    weight_sync_backend: Annotated[
        Literal["auto", "memory", "broadcast", "ipc", "disk", "adapter", "delta"], SAMPLING
    ] = "auto"
    """How new weights reach the engines."""
    weight_sync_bucket_mb: Annotated[Positive, SAMPLING] = 256.0
    """MiB of weights that are gathered and sent at once. A larger tensor goes alone."""
    weight_sync_snapshot_interval: Annotated[Count, SAMPLING] = 50
    """Every so many syncs by `delta`, one has the whole weights, and a lost engine can come back."""
    weight_sync_check: Annotated[bool, SAMPLING] = True
    """[Compare digests](engines.md#checking-a-sync) of the learner's and the engines' weights after the first syncs."""
    weight_sync_timeout: Annotated[Positive, SAMPLING] = 600.0
    """Seconds for each of an engine's steps in a sync."""


def idle_engine_keys(keys: EngineKeys) -> Iterator[tuple[str, str]]:
    prefix = r"generator\."
    of_the_server = "inference_engine_tensor_parallel_size|gpu_memory_utilization|engine_init_kwargs|engine_python"
    if keys.backend not in ("sglang", "vllm"):
        yield rf"{prefix}({of_the_server}|quantization)", "generator.backend is neither sglang nor vllm"
    if keys.backend == "openai":
        yield rf"{prefix}(.*inference_engine.*|engine_timeout|weight_sync_.*)", "an endpoint runs its own model"
    if keys.remote_inference_engine_urls:
        launching = "num_inference_engines|gpu_memory_utilization|engine_init_kwargs|engine_python"
        yield rf"{prefix}({launching})", "generator.remote_inference_engine_urls names engines that run already"
    if keys.weight_sync_backend != "delta":
        yield rf"{prefix}weight_sync_snapshot_interval", "generator.weight_sync_backend is not delta"
    if keys.weight_sync_backend in ("memory", "adapter"):
        yield rf"{prefix}weight_sync_bucket_mb", f"a sync by {keys.weight_sync_backend} has no buckets"


class SamplingConfig(Section):
    max_generate_length: Count = 512
    """Tokens a reply."""
    temperature: NonNegative = 1.0
    """0 is greedy, which `rl` refuses."""
    top_p: Annotated[Number, Field(gt=0, le=1)] = 1.0
    """Draw from the likeliest tokens that together have this probability."""
    top_k: Annotated[Integer, Field(ge=-1)] = -1
    """Draw from this many likeliest tokens. -1 or 0: from all."""
    stop: Texts = ()
    """A reply ends with the token that completes one of these strings."""
    stop_token_ids: tuple[Annotated[Integer, Field(ge=0)], ...] = ()
    """Ids that end a reply, besides the model's own."""

    @property
    def truncates(self) -> bool:
        return self.top_k > 0 or self.top_p < 1


class EndpointConfig(Section):
    url: Annotated[str, Field(pattern=r"^https?://[^/\s]+")] | None = None
    """The base of an OpenAI-compatible API, such as `http://127.0.0.1:8000/v1`."""
    api_key_env: Text = "OPENAI_API_KEY"
    """The environment variable that holds its key, if it needs one."""
    max_concurrency: Count = 16
    """Requests at once."""


class GeneratorConfig(EngineKeys):
    sampling_params: Annotated[SamplingConfig, RL | SYNTHESIZE] = SamplingConfig()
    eval_sampling_params: Annotated[SamplingConfig, RL | EVAL] = SamplingConfig()
    """The same keys, for evaluation. Greedy by default, with the length and stops of `sampling_params`."""
    endpoint: Annotated[EndpointConfig, EVAL | SYNTHESIZE] = EndpointConfig()

    generator_class: Annotated[Text | None, SAMPLING] = None
    """Your own `GeneratorInterface`, as `module:Class` or `file.py:Class`."""
    n_samples_per_prompt: Annotated[Count, RL | SYNTHESIZE] = 8
    """Episodes in a group."""
    eval_n_samples_per_prompt: Annotated[Count, RL | EVAL] = 1
    """Episodes for each evaluation prompt."""
    max_turns: Annotated[Count | None, SAMPLING] = None
    """Ends an episode, and reaches the environment as `extras["max_turns"]`. Unset: the environment decides."""
    max_input_length: Annotated[Count | None, SAMPLING] = None
    """An episode ends once its context has more tokens."""
    max_sequence_length: Annotated[Count | None, SAMPLING | INFERENCE] = None
    """An episode is cut here and carries no loss. Unset: what the model and the KV cache can hold."""
    chat_template: Annotated[Text | None, EVERY_RUN | INFERENCE | TRAINER] = None
    """A Jinja file that takes the place of the tokenizer's template, in the export too."""
    chat_template_kwargs: Annotated[dict[str, Any], EVERY_RUN | INFERENCE] = {}
    """Variables for the [chat template](models.md#chat-templates), such as `{enable_thinking: false}`."""
    chat_template_date: Annotated[datetime.date | None, EVERY_RUN | INFERENCE] = None
    """The day for a template that writes today's date, such as `2026-01-31`. Unset: the day that the run began."""
    retokenize_chat_history: Annotated[bool, SAMPLING] = False
    """Render the history anew each turn, for templates that drop earlier thinking."""
    use_conversation_multi_turn: Annotated[bool, SAMPLING] = True
    """Each observation is a message of its own. `false`: its text goes on inside
    [one assistant message](models.md#one-message-for-a-whole-episode)."""
    step_wise_trajectories: Annotated[bool, RL] = False
    """Each turn counts as a sequence of its own in the loss, with its episode's advantage."""
    apply_overlong_filtering: Annotated[bool, RL | SYNTHESIZE] = False
    """An episode with a reply that was cut off carries no loss, and `synthesize` leaves it out."""
    zero_reward_on_non_stop: Annotated[bool, RL] = False
    """An episode with a reply that was cut off trains with a reward of 0."""
    env_timeout: Annotated[Positive, SAMPLING] = 300.0
    """Seconds for each call to an environment or a reward function."""
    env_workers: Annotated[Whole | None, SAMPLING] = None
    """[Worker processes](isolation.md#worker-processes) for the environments; 0 keeps them in the run's own.
    Unset: 1 for a command, and 0 for a call from Python or a generator of your own."""
    env_memory_gb: Annotated[Positive | None, SAMPLING] = None
    """A worker process that uses more memory is replaced. Unset: half of the machine's."""
    sample_timeout: Annotated[Positive, SAMPLING] = 3600.0
    """Seconds for each reply, waiting included."""
    batch_timeout: Annotated[Positive, SAMPLING] = 21600.0
    """Seconds for a whole batch of episodes. It is what bounds a generator of your own."""
    lockstep: Annotated[bool | None, SAMPLING] = None
    """Start the turns of a batch in waves, so that timing cannot change the result. Unset: in a synchronous run
    on a CPU."""
    enable_return_routed_experts: Annotated[bool, RL | INFERENCE] = False
    """The learner sends each token to [the experts that the sampler did](algorithms.md#an-moes-routes)."""
    model_dtype: Annotated[Dtype, SAMPLING | INFERENCE] = "auto"
    """The engine's weights and KV cache. `auto`: as `trainer.dtype`."""
    max_num_seqs: Annotated[Count, SAMPLING | INFERENCE] = 256
    """Replies decoded at once."""
    kv_cache_tokens: Annotated[Annotated[Integer, Field(ge=2)] | None, SAMPLING | INFERENCE] = None
    """The size of the KV cache. Unset: 2 GiB on a CPU, a fifth of a GPU's memory or as much of that as the
    learners leave."""

    @model_validator(mode="after")
    def _one_message_has_no_history(self) -> Self:
        if self.retokenize_chat_history and not self.use_conversation_multi_turn:
            raise ValueError(
                "with use_conversation_multi_turn=false an episode is one message, so retokenize_chat_history has no "
                "history to render; choose one"
            )
        if self.backend == "openai" and not self.use_conversation_multi_turn:
            raise ValueError("an endpoint cannot go on with a reply, so it needs use_conversation_multi_turn=true")
        return self

    @model_validator(mode="before")
    @classmethod
    def _evaluate_like_training(cls, given: Any) -> Any:
        if not isinstance(given, dict) or not isinstance(own := given.get("eval_sampling_params", {}), dict):
            return given
        training = given.get("sampling_params", {})
        training = dict(training) if isinstance(training, dict | SamplingConfig) else {}
        shared = {key: training[key] for key in SHARED_WITH_EVALUATION if key in training}
        return {**given, "eval_sampling_params": {"temperature": 0.0, **shared, **own}}
