"""Turns chat messages into the exact tokens that the sampler sees."""

import bisect
import copy
import json
import uuid
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from skyrl_gym.envs.base_text_env import ConversationType
from skyrl_gym.error import Error
from skyrl_gym.rollout.sampler import Sample
from skyrl_gym.rollout.trajectory import Context

_REPLY_MARK = f"reply{uuid.uuid4().hex}"
_CACHED_PROMPTS = 2048

type Tools = Sequence[dict[str, Any]] | None


class ChatFormat:
    """Converts between messages, text and token ids for one model.

    It holds a transformers tokenizer with its chat template, and the ids that end the assistant's turn.

    With `retokenize_chat_history`, each turn sees the template's rendering of the whole history, which may leave things
    out, such as earlier thinking. Without it, each turn's tokens are appended to the last one's.
    """

    def __init__(
        self, tokenizer: Any, *, end_ids: Collection[int] | None = None, retokenize_chat_history: bool = False
    ) -> None:
        self.tokenizer = tokenizer
        self.end_ids = tuple(sorted({tokenizer.eos_token_id, *(end_ids or ())} - {None}))
        self.retokenize_chat_history = retokenize_chat_history
        self._prompts: dict[str, _Piece] = {}

    def render(self, messages: ConversationType, tools: Tools = None) -> str:
        """The messages as text, ending with the header of the assistant's next turn."""
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools=tools or None, add_generation_prompt=True, tokenize=False
            )
        except Exception as error:
            raise Error(f"the chat template refuses these messages: {error}") from error

    def _prompt(self, messages: ConversationType, tools: Tools) -> "_Piece":
        """Renders and encodes a prompt. It is cached, so that the work is done once for all the episodes of a group."""
        key = repr((messages, tools))
        if (piece := self._prompts.get(key)) is None:
            if len(self._prompts) >= _CACHED_PROMPTS:
                self._prompts.clear()
            text = self.render(messages, tools)
            piece = self._prompts[key] = _Piece(text, tuple(self.encode(text)))
        return piece

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def reply_text(self, ids: Sequence[int]) -> str:
        """A reply's text, without the token that ended the turn."""
        return self.decode(ids[:-1] if ids and ids[-1] in self.end_ids else ids)

    def cut_at_stop(self, sample: Sample, stops: Sequence[str]) -> Sample:
        """Cuts a sample after the token that completes the first stop string.

        This is for a server that stops only at token ids.
        """

        def stopped(length: int) -> bool:
            text = self.decode(sample.ids[:length])
            return any(stop in text for stop in stops)

        if not stops or not stopped(len(sample.ids)):
            return sample
        end = bisect.bisect_left(range(len(sample.ids)), True, key=stopped)
        return Sample(sample.ids[:end], sample.logprobs[:end], sample.versions[:end], "stop")


@dataclass(frozen=True)
class _Piece:
    text: str
    ids: Sequence[int]


class Transcript:
    """A conversation as the sampler sees it. Sampled ids are kept as they were drawn, not encoded again from text."""

    def __init__(self, chat: ChatFormat, messages: ConversationType, tools: Tools = None) -> None:
        if tools and chat._prompt(messages, tools).text == chat._prompt(messages, None).text:
            messages, tools = with_tools_described(messages, tools), None  # the template knows nothing of tools
        self._chat = chat
        self.tools = tools or None  # that the template is given
        self.messages = list(messages)
        self._pieces = [chat._prompt(self.messages, tools)]
        self.ids = list(self._pieces[0].ids)  # the next turn's whole context
        self.context = Context(self.ids)  # the same, as the turn will store it
        self._turns = 0

    def advance(self, reply_ids: Sequence[int], observations: ConversationType, replacement: str | None = None) -> None:
        """Adds a reply and what the environment answered. A `replacement` stands for the reply from now on."""
        seen = [*self.ids, *reply_ids]
        text = self._chat.reply_text(reply_ids)
        if replacement is not None and replacement != text:
            text, reply_ids = replacement, self._chat.encode(replacement)
        earlier = self.messages
        self.messages = [*earlier, {"role": "assistant", "content": text}, *observations]
        self._pieces.append(_Piece(text, self._without_end(reply_ids)))
        if self._chat.retokenize_chat_history:
            self._follow_rendering()
        else:
            self._append(self._text_after_reply(earlier, observations), reply_ids[len(self._pieces[-1].ids) :])

        self.ids = [token for piece in self._pieces for token in piece.ids]
        kept = next(
            (i for i, (old, new) in enumerate(zip(seen, self.ids, strict=False)) if old != new),
            min(len(seen), len(self.ids)),
        )
        self.context = Context(self.ids[kept:], parent=self._turns if kept else None, kept=kept)
        self._turns += 1

    def fork(self) -> "Transcript":
        """A copy to advance, which leaves this one as it is."""
        other = copy.copy(self)
        other._pieces = list(self._pieces)
        return other

    def _without_end(self, ids: Sequence[int]) -> Sequence[int]:
        return ids[:-1] if ids and ids[-1] in self._chat.end_ids else ids

    def _text_after_reply(self, earlier: ConversationType, observations: ConversationType) -> str:
        # A mark in the reply's place finds its end whatever the template does to real replies (trimming, say).
        rendering = self._chat.render(
            [*earlier, {"role": "assistant", "content": _REPLY_MARK}, *observations], self.tools
        )
        _, mark, after = rendering.rpartition(_REPLY_MARK)
        if not mark:
            raise Error("the chat template leaves out the assistant's reply; set retokenize_chat_history")
        return after

    def _append(self, text: str, sampled_end: Sequence[int]) -> None:
        ids = self._chat.encode(text)
        # Usually the template ends the turn with the very token that was sampled, and one is enough.
        if sampled_end and ids[:1] != list(sampled_end):
            self._pieces.append(_Piece(self._chat.decode(sampled_end), sampled_end))
        self._pieces.append(_Piece(text, ids))

    def _follow_rendering(self) -> None:
        """Brings the tokens in line with the template's rendering of the whole history.

        It keeps the pieces that the template still renders as they were, and encodes the rest.
        """
        rendering, offset = self._chat.render(self.messages, self.tools), 0
        for index, piece in enumerate(self._pieces):
            if not rendering.startswith(piece.text, offset):
                del self._pieces[index:]
                break
            offset += len(piece.text)
        self._pieces.append(_Piece(rendering[offset:], self._chat.encode(rendering[offset:])))


def with_tools_described(messages: ConversationType, tools: Tools) -> ConversationType:
    """The messages with a system prompt that lists the tools and says how to call them."""
    if not tools:
        return messages
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    text = (
        f"You can call these tools:\n{listed}\n"
        'To call one, write <tool_call>{"name": "...", "arguments": {...}}</tool_call> and wait for the result.'
    )
    if messages and messages[0]["role"] == "system" and isinstance(messages[0].get("content"), str):
        return [{**messages[0], "content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]
