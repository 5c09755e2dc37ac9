"""A model behind an OpenAI-compatible chat API. It gives no tokens, so its episodes cannot be trained on."""

import copy
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import openai

from skyrl_agent.episode.episode import Cut
from skyrl_agent.episode.policy import Prompt, Reply, Tools
from skyrl_gym.envs.base_text_env import ConversationType
from skyrl_gym.error import ServerError
from skyrl_gym.rollout import SamplingParams

__all__ = ["ChatApi"]

CHARACTERS_A_TOKEN = 3  # a low guess, for text that the server has not counted yet
_TOO_LONG = re.compile(r"context[_ ]length|context window", re.IGNORECASE)


class ChatApi:
    def __init__(self, url: str, model: str, api_key_env: str = "OPENAI_API_KEY") -> None:
        self._key, self._model, self._length_key = os.environ.get(api_key_env, "").strip(), model, "max_tokens"
        self._url = url.rstrip("/").removesuffix("/chat/completions")
        waits = openai.Timeout(None, connect=30)  # generator.max_seconds bounds the whole
        self._client = openai.AsyncOpenAI(base_url=self._url, api_key=self._key or "none", timeout=waits)
        self._template_kwargs: dict[str, Any] = {}

    def with_template_kwargs(self, kwargs: Mapping[str, Any]) -> "ChatApi":
        """A copy, on the same connections, whose requests have these `chat_template_kwargs`."""
        other = copy.copy(self)
        other._template_kwargs = {**self._template_kwargs, **kwargs}
        return other

    def prompt(self, messages: ConversationType, tools: Tools = None) -> Prompt:
        return _ApiPrompt(
            self, messages, messages, tools, self.count_tokens(json.dumps([messages, tools], ensure_ascii=False))
        )

    def count_tokens(self, text: str) -> int:
        return len(text) // CHARACTERS_A_TOKEN

    async def check(self) -> None:
        """Tries the server once, so that a wrong address or key gives one error and not one for each episode."""
        try:
            await self._client.with_options(timeout=60).get("/models", cast_to=bytes)
        except (openai.APIConnectionError, openai.AuthenticationError) as error:
            raise self._problem(error) from None
        except openai.APIStatusError:  # not every server lists its models
            return

    async def aclose(self) -> None:
        await self._client.close()

    async def ask(self, messages: ConversationType, tools: Tools, params: SamplingParams) -> Any:
        request: dict[str, Any] = {"model": self._model, "messages": messages, "temperature": params.temperature}
        request |= {"tools": tools} if tools else {}
        request |= {"top_p": params.top_p} if params.top_p < 1 else {}
        extra = {"top_k": params.top_k, "chat_template_kwargs": self._template_kwargs}
        request["extra_body"] = {key: value for key, value in extra.items() if value}
        request |= {"seed": params.seed % 2**31} if params.seed is not None else {}
        length_key = self._length_key
        request[length_key] = params.max_tokens
        try:
            return await self._client.chat.completions.create(**request)
        except openai.BadRequestError as error:
            if _TOO_LONG.search(said := f"{error} {error.body}"):
                raise Cut("max_sequence_length") from None
            if length_key != "max_tokens" or "max_completion_tokens" not in said:
                raise self._problem(error) from None
        except openai.OpenAIError as error:
            raise self._problem(error) from None
        self._length_key = "max_completion_tokens"  # OpenAI's reasoning models take only this name
        return await self.ask(messages, tools, params)

    def _problem(self, error: Exception) -> ServerError:
        """Converts a client error to a `ServerError`, without credentials: its message ends up in saved episodes."""
        body = getattr(error, "body", None)
        more = f" {body}" if isinstance(body, str) and body not in str(error) else ""
        text = f"{re.sub(r'//[^/]*@', '//', self._url)}: {error}{more}"
        return ServerError((text.replace(self._key, "[key]") if len(self._key) >= 8 else text)[:500])


@dataclass(frozen=True)
class _ApiPrompt:
    api: ChatApi
    messages: ConversationType
    news: ConversationType
    tools: Tools
    tokens: int
    ids = None

    def __len__(self) -> int:
        return self.tokens

    def then(self, reply: Reply, observations: ConversationType) -> Prompt:
        said, counted = reply.extra
        results = [one for one in observations if one["role"] == "tool"]
        answers = [
            {
                "role": "tool",
                "tool_call_id": call["id"],
                "content": results.pop(0)["content"] if results else "Not run.",
            }
            for call in said.get("tool_calls", ())
        ]
        # An API takes a `tool` message only in answer to a call that it parsed itself.
        answers += [{"role": "user", "content": f"<result>{one['content']}</result>"} for one in results]
        answers += [one for one in observations if one["role"] != "tool"]
        tokens = (counted or self.tokens + reply.tokens) + self.api.count_tokens(
            json.dumps(answers, ensure_ascii=False)
        )
        return replace(self, messages=[*self.messages, said, *answers], news=observations, tokens=tokens)

    async def complete(self, params: SamplingParams) -> Reply:
        answer = await self.api.ask(self.messages, self.tools, params)
        if not getattr(answer, "choices", None):
            raise ServerError(f"the server did not answer with a chat completion: {answer!r:.200}")
        choice, usage = answer.choices[0], answer.usage
        content, calls = choice.message.content or "", [call.to_dict() for call in choice.message.tool_calls or ()]
        # An API strips a stop string and does not say which it was. Tag-style calls need it, so we cut here.
        ends = [content.index(stop) + len(stop) for stop in params.stop if stop in content]
        said: dict[str, Any] = {"role": "assistant", "content": content[: min(ends, default=None)]}
        said |= {"tool_calls": calls} if calls else {}
        text = "".join([said["content"], *(f"<tool_call>{json.dumps(call['function'])}</tool_call>" for call in calls)])
        tokens = usage.completion_tokens if usage else self.api.count_tokens(text)
        return Reply(
            text, choice.finish_reason == "length" and not ends, tokens, None, (said, usage and usage.total_tokens)
        )
