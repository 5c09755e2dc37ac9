"""Sampling from a Tinker server: skyrl-tx, or the hosted service."""

import asyncio
import contextlib
import functools
import os
from collections.abc import AsyncIterator, Sequence
from typing import Any

import httpx
import tinker

from skyrl_gym.error import ConfigError, ServerError
from skyrl_gym.rollout import ChatFormat, Sample, SamplingParams

__all__ = ["TinkerSampler"]

CONNECT_SECONDS = 120
_chat_format = functools.lru_cache(maxsize=8)(ChatFormat)  # making one studies the template


class TinkerSampler:
    """A skyrl-gym `Sampler` over a `tinker.SamplingClient`. In a loop of your own, replace `client` after each step."""

    def __init__(self, client: Any, tokenizer: Any, version: int = 0) -> None:
        self.client, self.tokenizer, self.version = client, tokenizer, version

    async def sample(self, prompt_ids: Sequence[int], params: SamplingParams) -> Sample:
        client, version = self.client, self.version
        asked = tinker.SamplingParams(
            max_tokens=params.max_tokens,
            temperature=params.temperature,
            top_k=params.top_k or -1,
            top_p=params.top_p,
            seed=params.seed,
            stop=list(params.stop_token_ids),  # a request takes ids or strings, not both
        )
        [reply] = (await client.sample(tinker.ModelInput.from_ints(list(prompt_ids)), 1, asked)).sequences
        whole = Sample(list(reply.tokens), list(reply.logprobs), [version] * len(reply.tokens), reply.stop_reason)
        return _chat_format(self.tokenizer).cut_at_stop(whole, params.stop)


@contextlib.asynccontextmanager
async def connect(
    url: str | None, model: str, checkpoint: str | None
) -> AsyncIterator[tuple[TinkerSampler, int | None]]:
    """Connects to a Tinker server, and yields a sampler and the model's context length."""
    if not os.environ.get("TINKER_API_KEY", "").startswith("tml-"):
        raise ConfigError("the back end 'tinker' needs a key that starts with tml- in TINKER_API_KEY")
    await _check_health(url := url or os.environ.get("TINKER_BASE_URL"))
    service = tinker.ServiceClient(base_url=url)
    try:
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                offered = (await tinker.RestClient(base_url=url).get_server_capabilities()).supported_models
                contexts = {one.model_name: one.max_context_length for one in offered}
                if model not in contexts:
                    raise ConfigError(f"the Tinker server does not have '{model}'; it has {list(contexts)}")
                client = await service.create_sampling_client(model_path=checkpoint, base_model=model)
        except (tinker.TinkerError, TimeoutError, ValueError) as error:
            raise ServerError(f"the Tinker server gave no sampler: {error or 'it took too long'}") from error
        yield TinkerSampler(client, _tokenizer(model)), contexts[model]
    finally:
        with contextlib.suppress(Exception):  # whatever ended the run says more
            await asyncio.wait_for(service.close("success"), 10)


async def _check_health(url: str | None) -> None:
    """Fails at once if no server answers at `url`. The SDK would try a dead server for five minutes."""
    if url is not None:
        try:
            async with httpx.AsyncClient(timeout=CONNECT_SECONDS) as client:
                await client.get(f"{url.rstrip('/')}/api/v1/healthz")
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise ServerError(f"no Tinker server answers at backend.url: {error}") from error


def _tokenizer(model: str) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(model, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot load the tokenizer of '{model}': {str(error).splitlines()[0]}") from error
