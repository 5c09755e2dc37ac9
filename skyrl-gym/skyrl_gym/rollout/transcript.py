"""Turns chat messages into the exact tokens that the sampler sees."""

import copy
import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

from skyrl_gym.envs.base_text_env import ConversationType, MessageType
from skyrl_gym.error import Error
from skyrl_gym.rollout.chat_format import ChatFormat, Piece
from skyrl_gym.rollout.dialect import Tools
from skyrl_gym.rollout.messages import MARK, as_call, normalized
from skyrl_gym.rollout.trajectory import Context
from skyrl_gym.thinking import after_last_closing, ends_in_thinking, opened_by
from skyrl_gym.tools.calls import split_calls

_TAIL = 32  # tokens, enough to hold a mark that opens thinking
_IDS: dict[int, int] = {}


def _interned(ids: Sequence[int]) -> list[int]:
    """One object for each id, so that a long context takes a fifth of the memory, and is quick to copy."""
    return [_IDS.setdefault(one, one) if type(one) is int else one for one in ids]  # a picture's token is no plain int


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
        self._pieces = [chat._prompt(self.messages, tools)]  # later ones are kept only to retokenize
        self.ids = list(self._pieces[0].ids)  # the next turn's whole context
        self.context = Context(self.ids)  # the same, as the turn will store it
        self._turns = 0
        self._opened = opened_by(self._pieces[0].text)  # if so, the next reply starts in the middle of its thinking
        self._prompt_length = self._last_turn = len(self.messages)  # in messages; where the last turn starts
        self._shortened: Counter[tuple[Any, ...]] | None = Counter()  # turns, by shape; None: it needs all the history

    def action(self, reply_ids: Sequence[int]) -> str:
        """The next reply's text for an environment, as `ChatFormat.action` gives it.

        If the context opened the thinking and the reply never closes it, the text starts with the opening mark.
        """
        text = self._chat.action(reply_ids, self.tools)
        return self._missing_opening(text) + text

    def advance(self, reply_ids: Sequence[int], observations: ConversationType, replacement: str | None = None) -> None:
        """Adds a reply and what the environment answered. A `replacement` stands for the reply from now on."""
        chat, before, sampled = self._chat, self.ids, reply_ids
        text = chat.reply_text(reply_ids)
        opening = self._missing_opening(text)
        if replacement is not None and (replacement := replacement.removeprefix(opening)) != text:
            text, reply_ids = replacement, chat.encode(replacement)
        said, turn = self._without_end(reply_ids), [{"role": "assistant", "content": text}, *observations]
        if chat.retokenize_chat_history:
            self._pieces.append(Piece(text, said))
            self._follow_rendering([*self.messages, *turn])
            self.ids = [token for piece in self._pieces for token in piece.ids]
            kept = _shared([*before, *sampled], self.ids)
        else:
            added = [*said, *self._after_reply(text, reply_ids[len(said) :], observations)]
            self.ids, kept = [*before, *_interned(added)], len(before) + _shared(sampled, added)
        self.context = Context(self.ids[kept:], parent=self._turns if kept else None, kept=kept)
        self._last_turn, self.messages = len(self.messages), self.messages + turn
        self._turns += 1
        still_open = ends_in_thinking(self._missing_opening(text) + text) if chat._one_message else None
        self._opened = still_open or opened_by(chat.decode(self.ids[-_TAIL:]))

    def fork(self) -> "Transcript":
        """A copy to advance, which leaves this one as it is."""
        other = copy.copy(self)
        other._pieces, other._shortened = list(self._pieces), copy.copy(self._shortened)
        return other

    def at_rest(self) -> "Transcript":
        """A copy to keep for long, and only to fork. Its ids are a tuple, which the garbage collector does not walk."""
        other = self.fork()
        other.ids = tuple(self.ids)  # type: ignore[assignment]
        return other

    def _missing_opening(self, reply: str) -> str:
        marks = self._opened
        if marks is None or ends_in_thinking(reply) or after_last_closing(reply) != reply:
            return ""
        return marks.opening + marks.inside

    def _without_end(self, ids: Sequence[int]) -> Sequence[int]:
        return ids[:-1] if ids and ids[-1] in self._chat.end_ids else ids

    def _after_reply(self, reply: str, sampled_end: Sequence[int], observations: ConversationType) -> list[int]:
        """The tokens between a reply's text and the next reply."""
        if self._chat._one_message:
            return self._chat.encode("".join(map(_text_of, observations)))
        after = self._after_calls(reply, observations) or self._after_text(observations)
        return self._chat._ends.joined(sampled_end[0], after) if sampled_end else after

    def _after_text(self, observations: ConversationType) -> list[int]:
        """The tokens that the template puts between a reply and the next one."""
        if (after := self._after_mark({"role": "assistant", "content": MARK}, observations)) is None:
            raise Error("the chat template leaves out the assistant's reply; set retokenize_chat_history")
        return self._chat.encode(after)

    def _after_calls(self, reply: str, observations: ConversationType) -> list[int]:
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
        stand_in = {"role": "assistant", "content": "", "tool_calls": calls}
        after = self._chat.encode(self._after_mark(stand_in, observations) or "")
        return next((after[at:] for at, token in enumerate(after) if token in self._chat.end_ids), [])

    def _after_mark(self, stand_in: MessageType, observations: ConversationType) -> str | None:
        """The text that the template writes after a mark in the reply's place.

        The mark finds the reply's end whatever the template does to real replies (trimming, say).

        Rendering the whole history at every turn would cost the square of the turns, so the template is given only the
        prompt and the last turn. A few look further back, to number their turns or calls. So the 1st, 2nd, 4th, 8th...
        turn of each shape is rendered both ways, and after a difference the template always gets the whole history.
        """

        def after(history: ConversationType) -> str | None:
            _, mark, text = self._chat.render([*history, stand_in, *observations], self.tools).rpartition(MARK)
            return text if mark else None

        if self._shortened is None or self._last_turn == self._prompt_length:
            return after(self.messages)
        last_turn = self.messages[self._last_turn :]
        try:
            short = after(self.messages[: self._prompt_length] + last_turn)
        except Error:
            short = None
        shape = (len(stand_in), *(one["role"] for one in (*last_turn, stand_in, *observations)))
        self._shortened[shape] += 1
        if short is not None and self._shortened[shape].bit_count() > 1:
            return short
        if (whole := after(self.messages)) != short:
            self._shortened = None
        return whole

    def _follow_rendering(self, messages: ConversationType) -> None:
        """Brings the pieces in line with the template's rendering of the whole history.

        It keeps the pieces that the template still renders as they were, and encodes the rest.
        """
        rendering, offset = self._chat.render(messages, self.tools), 0
        for index, piece in enumerate(self._pieces):
            if not rendering.startswith(piece.text, offset):
                del self._pieces[index:]
                break
            offset += len(piece.text)
        self._pieces.append(Piece(rendering[offset:], self._chat.encode(rendering[offset:])))


def _shared(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of the common prefix."""
    differing = (at for at, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differing, min(len(first), len(second)))


def _text_of(observation: MessageType) -> str:
    if not isinstance(content := normalized(observation)["content"], str):
        raise Error("an observation that goes on inside the assistant's message must be text")
    return content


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
