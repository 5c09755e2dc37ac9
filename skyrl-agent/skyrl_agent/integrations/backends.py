"""The keys of `backend`, and how each back end opens a model."""

import contextlib
import importlib.util
import json
from abc import abstractmethod
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from skyrl_agent.auto import token_policy
from skyrl_agent.config.schema import TaskFile
from skyrl_agent.config.section import Section
from skyrl_agent.episode.policy import Policy
from skyrl_agent.integrations import BACKENDS
from skyrl_gym.error import ConfigError

type Url = Annotated[str, Field(pattern=r"^https?://[^/\s]+")]


@dataclass(frozen=True)
class Model:
    policy: Policy
    context: int | None  # the most tokens that it takes


class Backend(Section):
    @abstractmethod
    def open(self, file: TaskFile) -> contextlib.AbstractAsyncContextManager[Model]:
        """Opens the model for evaluation, as an async context manager."""

    @abstractmethod
    def trainer_settings(self) -> list[str]:
        """Returns the config overrides that make skyrl-train train on this back end."""


def backend_of(file: TaskFile) -> Backend:
    return file.backend.build("backend", Backend, BACKENDS, file.folder)  # type: ignore[type-abstract]


def require(module: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise ConfigError(f"to use this back end, install skyrl-agent's extra '{extra}'")


class SkyRLTrain(Backend):
    engine: dict[str, Any] = {}  # keys of skyrl-train's `generator`

    @contextlib.asynccontextmanager
    async def open(self, file: TaskFile) -> AsyncIterator[Model]:
        require("skyrl_train", "train")
        import skyrl_train

        config = skyrl_train.load_config(
            [*self.trainer_settings(), f"trainer.policy.model.path={json.dumps(file.model)}"]
        )
        async with skyrl_train.open_engine(config) as (engine, tokenizer, context):
            policy, own = token_policy(engine, tokenizer, file.generator.retokenize_chat_history), config.generator
            yield Model(policy.with_template_kwargs(own.chat_template_kwargs), context)

    def trainer_settings(self) -> list[str]:
        return [f"generator={json.dumps(self.engine, default=str)}"]


class Tinker(Backend):
    """The back end for a Tinker server: skyrl-tx, or the hosted service. The API key is in TINKER_API_KEY."""

    url: Url | None = None
    checkpoint: Annotated[str, Field(pattern=r"^tinker://")] | None = None  # sampler weights to evaluate

    @contextlib.asynccontextmanager
    async def open(self, file: TaskFile) -> AsyncIterator[Model]:
        require("tinker", "tinker")
        from skyrl_agent.integrations.tinker import connect

        async with connect(self.url, file.model, self.checkpoint) as (sampler, context):
            yield Model(token_policy(sampler, sampler.tokenizer, file.generator.retokenize_chat_history), context)

    def trainer_settings(self) -> list[str]:
        if self.checkpoint is not None:
            raise ConfigError("backend.checkpoint is for evaluation; training resumes from trainer.output_dir")
        return ["trainer.strategy=tinker", *([f"trainer.tinker.base_url={self.url}"] if self.url else [])]


class OpenAI(Backend):
    url: Url
    api_key_env: str = "OPENAI_API_KEY"

    @contextlib.asynccontextmanager
    async def open(self, file: TaskFile) -> AsyncIterator[Model]:
        require("openai", "openai")
        from skyrl_agent.integrations.openai import ChatApi

        async with contextlib.aclosing(ChatApi(self.url, file.model, self.api_key_env)) as api:
            await api.check()
            yield Model(api, None)

    def trainer_settings(self) -> list[str]:
        raise ConfigError("the back end 'openai' gives no tokens, so it only evaluates; train on skyrl-train or tinker")
