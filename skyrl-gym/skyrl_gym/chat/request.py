"""Parses and validates chat and completion requests. An unsupported option is refused by name."""

import codecs
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import from_json

from skyrl_gym.chat.errors import ApiError
from skyrl_gym.chat.messages import Message, check_tool
from skyrl_gym.envs.base_text_env import ConversationType
from skyrl_gym.error import Error
from skyrl_gym.rollout import ChatFormat, SamplingParams, Transcript, derive_seed
from skyrl_gym.rollout.messages import with_calls_written

MAX_BODY_BYTES = 16 * 2**20
MAX_CHOICES = 256
MAX_STOPS, MAX_STOP_LENGTH = 64, 1024

# These label a request, and never change its reply.
_LABELS = ("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key")
# Clients send these unasked, with the value that changes nothing.
_NEUTRAL = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "min_p": 0,
    "logit_bias": {},
    "best_of": 1,
    "echo": False,
    "top_logprobs": 0,
    "parallel_tool_calls": True,
    "response_format": {"type": "text"},
}

_Id = Annotated[int, Field(ge=0)]
_Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
_Stops = Annotated[list[_Stop], BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop)]


def read_json(body: bytes) -> dict[str, Any]:
    if len(body) > MAX_BODY_BYTES:
        raise ApiError(f"a request may have at most {MAX_BODY_BYTES // 2**20} MiB", 413)
    try:
        given = from_json(body.removeprefix(codecs.BOM_UTF8))  # unlike json's, it refuses half of a surrogate pair
    except ValueError as error:
        raise ApiError(f"the request is not JSON text: {error}") from None
    if not isinstance(given, dict):
        raise ApiError("the request must be a JSON object")
    return given


class _StreamOptions(BaseModel):
    include_usage: bool = False


class SamplingRequest(BaseModel):
    """The sampling options that chat and completion requests share.

    `top_k`, `stop_token_ids`, `ignore_eos` and `return_token_ids` are not OpenAI's, and are named as in vLLM.
    """

    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)

    model: str | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0)] = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1)] = -1
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    seed: int | None = None
    stop: Annotated[_Stops, Field(max_length=MAX_STOPS)] = []
    stop_token_ids: Annotated[list[_Id], Field(max_length=MAX_STOPS)] = []
    ignore_eos: bool = False
    return_token_ids: bool = False
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    @classmethod
    def parse(cls, body: bytes | dict[str, Any], *, lenient: bool = False) -> Self:
        """Parses and validates a request's body, or raises `ApiError`.

        `lenient` ignores unknown options, for a server that chooses the sampling itself.
        """
        given = read_json(body) if isinstance(body, bytes) else body
        given = {key: value for key, value in given.items() if value is not None}
        for key in () if lenient else sorted(given.keys() - cls.model_fields.keys() - {*_LABELS}):
            if key not in _NEUTRAL or given[key] != _NEUTRAL[key]:
                raise ApiError(f"{key[:100]} is not supported", param=key[:100], code="unsupported_parameter")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise ApiError.invalid(error) from None

    @property
    def length(self) -> int | None:
        """The most tokens that the request allows in a reply."""
        return self.max_tokens

    def sampling_params(
        self, prompt_tokens: int, context: int, end_ids: Sequence[int], choice: int = 0
    ) -> SamplingParams:
        """Builds the `SamplingParams` for one choice. If the request sets no length, a reply may fill the `context`."""
        length = self.length or max(context - prompt_tokens, 1)
        if prompt_tokens + length > context:
            problem = f"{prompt_tokens} in the prompt and {length} for the reply"
            raise ApiError(
                f"This model's maximum context length is {context} tokens, and the request has {problem}",
                code="context_length_exceeded",
            )
        return SamplingParams(
            max_tokens=length,
            temperature=self.temperature,
            top_k=self.top_k if self.top_k > 0 else None,
            top_p=self.top_p,
            stop=tuple(self.stop),
            stop_token_ids=(*self.stop_token_ids, *(() if self.ignore_eos else end_ids)),
            seed=derive_seed(self.seed, choice) if choice and self.seed is not None else self.seed,
        )


class CompletionRequest(SamplingRequest):
    prompt: str | list[_Id] | list[str] | list[list[_Id]]
    logprobs: Annotated[int, Field(ge=0, le=0)] | None = None  # 0: of the drawn tokens, with no others beside them

    def prompt_ids(self, chat: ChatFormat) -> list[list[int]]:
        """Returns the token ids of each prompt. A prompt given as text gets the tokenizer's special tokens."""
        given: Any = self.prompt
        prompts = [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given
        if len(prompts) * self.n > MAX_CHOICES:
            raise ApiError(f"a request may ask for at most {MAX_CHOICES} replies", param="prompt")
        ids = [chat.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt for prompt in prompts]
        if not all(ids):
            raise ApiError("a prompt needs at least one token", param="prompt")
        return ids


class ChatRequest(SamplingRequest):
    messages: Annotated[list[Message], Field(min_length=1)]
    tools: list[Annotated[dict[str, Any], AfterValidator(check_tool)]] = []
    tool_choice: Literal["auto", "none"] = "auto"
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    chat_template_kwargs: dict[str, Any] = {}  # as in vLLM and SGLang; each wins over the server's own

    @property
    def length(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def offered_tools(self) -> list[dict[str, Any]]:
        return self.tools if self.tool_choice == "auto" else []

    def conversation(self, chat: ChatFormat) -> ConversationType:
        """The messages as the template takes them. If it would drop tool calls, they are written into the text."""
        messages = [message.for_template() for message in self.messages]
        if not any("tool_calls" in message for message in messages) or not chat._dialect.prompt:
            return messages
        return messages if chat._dialect.shows_calls else [*map(with_calls_written, messages)]

    def transcript(self, chat: ChatFormat) -> Transcript:
        """Renders the request's messages and tools as a `Transcript`, whose `ids` are the prompt."""
        try:
            chat = chat.with_template_kwargs(self.chat_template_kwargs)  # a copy, so the server's keeps no prompts
        except Error as error:
            raise ApiError(str(error), param="chat_template_kwargs") from error
        try:
            return Transcript(chat, self.conversation(chat), self.offered_tools)
        except Error as error:
            raise ApiError(str(error), param="messages") from error
