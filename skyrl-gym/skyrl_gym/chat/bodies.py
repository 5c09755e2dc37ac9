"""Builds a server's responses in OpenAI's format: a whole body, or the chunks of a stream."""

import json
import time
import uuid
from collections.abc import Sequence
from typing import Any

from skyrl_gym.chat.reply import ReplyText
from skyrl_gym.chat.request import ChatRequest, CompletionRequest
from skyrl_gym.rollout import ChatFormat, Sample

END_OF_STREAM = b"data: [DONE]\n\n"

type Body = dict[str, Any]


def event(body: Body) -> bytes:
    """Encodes a body as a server-sent event."""
    return b"data: " + json.dumps(body, separators=(",", ":")).encode() + b"\n\n"


def models_body(model: str, **more: Any) -> Body:
    return {"object": "list", "data": [{"id": model, "object": "model", "created": 0, "owned_by": "skyrl", **more}]}


class Bodies:
    """Builds the response to one request, whole or as a stream. Choice `i` is a reply to prompt `i // n`."""

    def __init__(
        self, request: ChatRequest | CompletionRequest, chat: ChatFormat, model: str, prompts: Sequence[Sequence[int]]
    ) -> None:
        self._request, self._chat, self._prompts = request, chat, prompts
        self._is_chat = isinstance(request, ChatRequest)
        self._logprobs = request.logprobs is not None and request.logprobs is not False
        name = f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._head = {"id": name, "created": int(time.time()), "model": model}
        self._texts: dict[int, ReplyText] = {}
        self._tokens = 0

    def whole(self, samples: Sequence[Sample]) -> Body:
        choices = []
        for index, sample in enumerate(samples):
            _, message = self._new_text(index).finish(sample.ids)
            said = {"message": message} if self._is_chat else {"text": message["content"]}
            choices.append(self._choice(index, sample, first=True) | said | _ending(sample, message))
        kind = "chat.completion" if self._is_chat else "text_completion"
        usage = self._usage(sum(len(sample.ids) for sample in samples))
        return {**self._head, "object": kind, "choices": choices, "usage": usage}

    def chunk(self, index: int, part: Sample, last: bool) -> Body:
        """Builds the next stream chunk of choice `index`.

        `part` has the choice's new tokens. Its stop reason counts only if it is the `last` part.
        """
        if first := index not in self._texts:
            self._texts[index] = self._new_text(index)
        self._tokens += len(part.ids)
        new, message = self._texts[index].finish(part.ids) if last else (self._texts[index].add(part.ids), {})
        delta: Body = {"role": "assistant", **new} if first else {**new}
        if calls := message.get("tool_calls"):
            delta["tool_calls"] = [{"index": at, **call} for at, call in enumerate(calls)]
        choice = self._choice(index, part, first) | ({"delta": delta} if self._is_chat else {"text": new["content"]})
        return self._chunk([choice | (_ending(part, message) if last else {"finish_reason": None})])

    def end(self) -> bytes:
        """The events that close a stream."""
        usage = self._chunk([]) | {"usage": self._usage(self._tokens)}
        return (event(usage) if self._request.stream_options.include_usage else b"") + END_OF_STREAM

    def _chunk(self, choices: list[Body]) -> Body:
        kind = "chat.completion.chunk" if self._is_chat else "text_completion"
        return {**self._head, "object": kind, "choices": choices}

    def _new_text(self, index: int) -> ReplyText:
        request = self._request
        if not isinstance(request, ChatRequest):
            return ReplyText(self._chat, request.stop)
        return ReplyText(self._chat, request.stop, request.offered_tools, self._prompts[index // request.n])

    def _choice(self, index: int, sample: Sample, first: bool) -> Body:
        choice: Body = {"index": index, "logprobs": self._logprobs_of(sample) if self._logprobs else None}
        if self._request.return_token_ids:
            choice |= {"token_ids": sample.ids, "versions": sample.versions}
            choice |= {"prompt_token_ids": list(self._prompts[index // self._request.n])} if first else {}
        return choice

    def _logprobs_of(self, sample: Sample) -> Body:
        tokens = [self._chat.decode([token]) for token in sample.ids]
        if not self._is_chat:
            return {"tokens": tokens, "token_logprobs": sample.logprobs}
        content = [
            {"token": token, "logprob": logprob, "bytes": None if "\ufffd" in token else [*token.encode()]}
            for token, logprob in zip(tokens, sample.logprobs, strict=True)
        ]
        return {"content": [{**one, "top_logprobs": []} for one in content]}

    def _usage(self, sampled: int) -> Body:
        seen = sum(map(len, self._prompts))
        return {"prompt_tokens": seen, "completion_tokens": sampled, "total_tokens": seen + sampled}


def _ending(sample: Sample, message: Body) -> Body:
    called = "tool_calls" in message and sample.stop_reason == "stop"
    return {"finish_reason": "tool_calls" if called else sample.stop_reason}
