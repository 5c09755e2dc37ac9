"""Turns chat messages into the exact tokens that the sampler sees."""

import copy
import json
from collections.abc import Sequence

from skyrl_gym.envs.base_text_env import ConversationType, MessageType
from skyrl_gym.error import Error
from skyrl_gym.rollout.chat_format import ChatFormat, Piece
from skyrl_gym.rollout.dialect import Tools
from skyrl_gym.rollout.messages import MARK, as_call
from skyrl_gym.rollout.trajectory import Context
from skyrl_gym.tools.calls import split_calls


class Transcript:
    """A conversation as the sampler sees it. Sampled ids are kept as they were drawn, not encoded again from text."""

    def __init__(self, chat: ChatFormat, messages: ConversationType, tools: Tools = None) -> None:
        if tools and chat._prompt(messages, tools).text == chat._prompt(messages, None).text:  # it ignores tools
            messages, tools = with_tools_described(messages, tools, chat._dialect.shows_system), None
        elif tools:
            chat._check_calls_are_read()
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
        self._pieces.append(Piece(text, self._without_end(reply_ids)))
        if self._chat.retokenize_chat_history:
            self._follow_rendering()
        else:
            after = self._after_calls(earlier, text, observations) or self._after_text(earlier, observations)
            self._append(after, reply_ids[len(self._pieces[-1].ids) :])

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

    def _after_text(self, earlier: ConversationType, observations: ConversationType) -> list[int]:
        """The tokens that the template puts between a reply and the next one."""
        if (after := self._after_mark(earlier, {"role": "assistant", "content": MARK}, observations)) is None:
            raise Error("the chat template leaves out the assistant's reply; set retokenize_chat_history")
        return after

    def _after_calls(self, earlier: ConversationType, reply: str, observations: ConversationType) -> list[int]:
        """The same for a reply that tool results answer, from the token that ends its turn. Otherwise empty.

        A template may end such a turn with another token, name the tool in the result, or need a call before a result.
        """
        results, dialect = [one for one in observations if one["role"] == "tool"], self._chat._dialect
        if not results or not self._chat._ends.ends_calls:
            return []
        written = [call.name for call in split_calls(reply)[1]]
        calls = [
            as_call(result.get("name") or "".join(written[at : at + 1]), {"text": MARK}, result.get("tool_call_id"))
            for at, result in enumerate(results if dialect.shows_several_calls else results[:1])
        ]
        after = self._after_mark(earlier, {"role": "assistant", "content": "", "tool_calls": calls}, observations) or []
        return next((after[at:] for at, token in enumerate(after) if token in self._chat.end_ids), [])

    def _after_mark(
        self, earlier: ConversationType, stand_in: MessageType, observations: ConversationType
    ) -> list[int] | None:
        # A mark in the reply's place finds its end whatever the template does to real replies (trimming, say).
        _, mark, after = self._chat.render([*earlier, stand_in, *observations], self.tools).rpartition(MARK)
        return self._chat.encode(after) if mark else None

    def _append(self, after: list[int], sampled_end: Sequence[int]) -> None:
        ids = self._chat._ends.joined(sampled_end[0], after) if sampled_end else after
        self._pieces.append(Piece(self._chat.decode(ids), ids))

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
        self._pieces.append(Piece(rendering[offset:], self._chat.encode(rendering[offset:])))


def with_tools_described(messages: ConversationType, tools: Tools, has_system: bool = True) -> ConversationType:
    """The messages with a system prompt that lists the tools and says how to call them.

    If the template has no system role, that text starts the first message.
    """
    if not tools:
        return messages
    listed = "\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
    text = (
        f"You can call these tools:\n{listed}\n"
        'To call one, write <tool_call>{"name": "...", "arguments": {...}}</tool_call> and wait for the result.'
    )
    if messages and isinstance(content := messages[0].get("content"), str):
        if messages[0]["role"] == "system":
            return [{**messages[0], "content": f"{content}\n\n{text}"}, *messages[1:]]
        if not has_system:
            return [{**messages[0], "content": f"{text}\n\n{content}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]
