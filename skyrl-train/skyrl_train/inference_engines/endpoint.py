"""Sampling from an OpenAI-compatible API, which speaks in messages and has no tokens to give.

So that episodes run as they do on a local model, a conversation's "ids" are the characters of its messages as JSON.
Such trajectories can be scored and read, and not trained on.
"""

import asyncio
import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from skyrl_gym.envs.base_text_env import ConversationType
from skyrl_gym.http import HttpClient, NoAnswer, TooLong
from skyrl_gym.rollout import Sample, SamplingParams
from skyrl_train.config.generator import EndpointConfig
from skyrl_train.error import Error

ATTEMPTS = 4
MAX_REPLY_BYTES = 2**26
_THINKING = ("<think>\n", "\n</think>\n\n")


class MessageCodec:
    """Stands in for a tokenizer. It leaves tools out, so the gym describes them in the system prompt."""

    eos_token_id = None

    def apply_chat_template(self, messages: ConversationType, **unused: Any) -> str:
        return "".join(json.dumps(message, ensure_ascii=False) + "\n" for message in messages)

    def encode(self, text: str, **unused: Any) -> list[int]:
        return [*map(ord, text)]

    def decode(self, ids: Sequence[int], **unused: Any) -> str:
        return "".join(map(chr, ids))


class Endpoint:
    def __init__(self, config: EndpointConfig, model: str, template_kwargs: Mapping[str, Any] | None = None) -> None:
        self._template_kwargs = dict(template_kwargs or {})
        self._url = str(config.url).rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self._key, self._model = os.environ.get(config.api_key_env, "").strip(), model
        self._turns, self._length_key = asyncio.Semaphore(config.max_concurrency), "max_tokens"
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        self._http = HttpClient(MAX_REPLY_BYTES, ATTEMPTS, headers, proxies=True)

    async def sample(self, prompt_ids: Sequence[int], params: SamplingParams) -> Sample:
        messages = [_as_api_message(json.loads(line)) for line in MessageCodec().decode(prompt_ids).split("\n")[:-1]]
        request = {"model": self._model, "messages": messages, "temperature": params.temperature}
        request |= {"top_p": params.top_p} if params.top_p < 1 else {}
        request |= {"top_k": params.top_k} if params.top_k else {}
        request |= {"seed": params.seed % 2**31} if params.seed is not None else {}
        request |= {"chat_template_kwargs": self._template_kwargs} if self._template_kwargs else {}
        body = await self._post(request, params.max_tokens)
        try:
            choice = json.loads(body)["choices"][0]
            text, cut_off = choice["message"].get("content") or "", choice.get("finish_reason") == "length"
            # An API strips the stop string and does not say which it was. Environments need it, so we cut here.
            ends = [text.index(stop) + len(stop) for stop in params.stop if stop in text]
            ids = MessageCodec().encode(_thinking_of(choice["message"]) + text[: min(ends, default=None)])
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Error(self._describe(f"did not answer with a chat completion: {body[:200]!r}")) from None
        return Sample(ids, [math.nan] * len(ids), [0] * len(ids), "length" if cut_off and not ends else "stop")

    async def _post(self, request: dict[str, Any], max_tokens: int) -> bytes:
        try:
            async with self._turns:  # generator.sample_timeout bounds the whole
                asked = request | {(length_key := self._length_key): max_tokens}
                response = await self._http.call_async("POST", self._url, timeout=None, json=asked)
        except NoAnswer as error:
            raise Error(self._describe(f"cannot be reached: {error}")) from None
        except TooLong:
            raise Error(self._describe("answered with more than 64 MiB")) from None
        if response.status == 400 and length_key == "max_tokens" and b"max_completion_tokens" in response.content:
            self._length_key = "max_completion_tokens"  # OpenAI's reasoning models take only this name
            return await self._post(request, max_tokens)
        if response.status != 200:
            said = response.content[:300].decode(errors="replace")
            raise Error(self._describe(f"answered {response.status}: {said}"))
        return response.content

    def _describe(self, problem: str) -> str:
        """Words an error about the endpoint. Messages end up in dumps and reports, so no credential may be in them."""
        text = f"{re.sub(r'//[^/]*@', '//', self._url)} {problem}"
        return text.replace(self._key, "[key]") if len(self._key) >= 8 else text


def _thinking_of(message: dict[str, Any]) -> str:
    """The thinking that a server took out of a reply, written as an environment gets it from a local model."""
    thinking = message.get("reasoning_content") or message.get("reasoning")
    return thinking.strip().join(_THINKING) if isinstance(thinking, str) else ""


def _as_api_message(message: dict[str, Any]) -> dict[str, Any]:
    """Turns a message into one that an API accepts.

    An API takes a `tool` message only in answer to a call that it parsed itself, and is not sent earlier thinking.
    """
    if message["role"] == "tool" and "tool_call_id" not in message:
        return {"role": "user", "content": f"<tool_response>{message['content']}</tool_response>"}
    if message["role"] == "assistant" and str(message.get("content")).startswith(_THINKING[0]):
        return {**message, "content": message["content"].split(_THINKING[1], 1)[-1]}
    return message
