"""The `generator` section."""

from typing import Annotated, Any

from pydantic import Field, model_validator

from skyrl_train.config.engines import EngineKeys
from skyrl_train.config.section import Count, Dtype, Integer, NonNegative, Number, Positive, Section, Text, Texts

SHARED_WITH_EVALUATION = ("max_generate_length", "stop", "stop_token_ids")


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


class EndpointConfig(Section):
    url: Annotated[str, Field(pattern=r"^https?://[^/\s]+")] | None = None
    """The base of an OpenAI-compatible API, such as `http://127.0.0.1:8000/v1`."""
    api_key_env: Text = "OPENAI_API_KEY"
    """The environment variable that holds its key, if it needs one."""
    max_concurrency: Count = 16
    """Requests at once."""


class GeneratorConfig(EngineKeys):
    sampling_params: SamplingConfig = SamplingConfig()
    eval_sampling_params: SamplingConfig = SamplingConfig()
    """The same keys, for evaluation. Greedy by default, with the length and stops of `sampling_params`."""
    endpoint: EndpointConfig = EndpointConfig()

    generator_class: Text | None = None
    """Your own `GeneratorInterface`, as `module:Class` or `file.py:Class`."""
    n_samples_per_prompt: Count = 8
    """Episodes in a group."""
    eval_n_samples_per_prompt: Count = 1
    """Episodes for each evaluation prompt."""
    max_turns: Count | None = None
    """Ends an episode, and reaches the environment as `extras["max_turns"]`. Unset: the environment decides."""
    max_input_length: Count | None = None
    """An episode ends once its context has more tokens."""
    max_sequence_length: Count | None = None
    """An episode is cut here and carries no loss. Unset: what the model and the KV cache can hold."""
    chat_template: Text | None = None
    """A Jinja file that takes the place of the tokenizer's template, in the export too."""
    retokenize_chat_history: bool = False
    """Render the history anew each turn, for templates that drop earlier thinking."""
    step_wise_trajectories: bool = False
    """Each turn counts as a sequence of its own in the loss, with its episode's advantage."""
    apply_overlong_filtering: bool = False
    """An episode with a reply that was cut off carries no loss, and `synthesize` leaves it out."""
    zero_reward_on_non_stop: bool = False
    """An episode with a reply that was cut off trains with a reward of 0."""
    env_timeout: Positive = 300.0
    """Seconds for each call to an environment."""
    sample_timeout: Positive = 3600.0
    """Seconds for each reply, waiting included."""
    batch_timeout: Positive = 21600.0
    """Seconds for a whole batch of episodes. It is what bounds a generator of your own."""
    lockstep: bool | None = None
    """Start the turns of a batch in waves, so that timing cannot change the result. Unset: in a synchronous run
    on a CPU."""
    model_dtype: Dtype = "auto"
    """The engine's weights and KV cache. `auto`: as `trainer.dtype`."""
    max_num_seqs: Count = 256
    """Replies decoded at once."""
    kv_cache_tokens: Annotated[Integer, Field(ge=2)] | None = None
    """The size of the KV cache. Unset: 2 GiB on a CPU, a fifth of a GPU's memory or as much of that as the
    learners leave."""

    @model_validator(mode="before")
    @classmethod
    def _evaluate_like_training(cls, given: Any) -> Any:
        if not isinstance(given, dict) or not isinstance(own := given.get("eval_sampling_params", {}), dict):
            return given
        training = given.get("sampling_params", {})
        training = dict(training) if isinstance(training, dict | SamplingConfig) else {}
        shared = {key: training[key] for key in SHARED_WITH_EVALUATION if key in training}
        return {**given, "eval_sampling_params": {"temperature": 0.0, **shared, **own}}
