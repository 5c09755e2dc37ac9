"""Converts between messages, text and token ids for one model, through its chat template."""

import bisect
import copy
import datetime
import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from skyrl_gym.envs.base_text_env import ConversationType
from skyrl_gym.error import ConfigError, Error
from skyrl_gym.pictures import PictureFormat, has_pictures, model_ids
from skyrl_gym.rollout.dialect import Dialect, Tools
from skyrl_gym.rollout.messages import normalized, with_calls_written
from skyrl_gym.rollout.sampler import Sample
from skyrl_gym.rollout.template_date import dated
from skyrl_gym.rollout.turn_ends import TurnEnds
from skyrl_gym.rollout.written_reply import drawn_text
from skyrl_gym.tags import after_thinking
from skyrl_gym.thinking import THINK
from skyrl_gym.tools.calls import split_calls

logger = logging.getLogger(__name__)

_CACHED_PROMPTS, _CACHED_CHARACTERS = 2048, 2**27  # a prompt holds its pictures
# transformers takes these for itself. With `chat_template`, a request could have its own template run.
_RESERVED = frozenset(
    {"self", "conversation", "conversations", "messages", "tools", "chat_template", "add_generation_prompt"}
    | {"continue_final_message", "tokenize", "padding", "truncation", "max_length", "tokenizer_kwargs"}
    | {"sanitize_control_tokens"}
    | {"return_tensors", "return_dict", "return_assistant_tokens_mask", "strftime_now", "raise_exception"}
)


@dataclass(frozen=True)
class Piece:
    text: str
    ids: Sequence[int]


class ChatFormat:
    """Converts between messages, text and token ids for one model.

    It holds a transformers tokenizer with its chat template, and the ids that end the assistant's turn: the given
    `end_ids`, the tokenizer's EOS, and those that the template ends a reply or a tool call with.

    With `retokenize_chat_history`, each turn sees the template's rendering of the whole history, which may leave things
    out, such as earlier thinking. Without it, each turn's tokens are appended to the last one's.

    Messages may hold pictures if the tokenizer has a `picture_format`, as skyrl-train gives it for a model that sees.
    """

    def __init__(
        self, tokenizer: Any, *, end_ids: Collection[int] | None = None, retokenize_chat_history: bool = False
    ) -> None:
        self.tokenizer = tokenizer
        self.end_ids = tuple(sorted({tokenizer.eos_token_id, *(end_ids or ())} - {None}))
        self.retokenize_chat_history = retokenize_chat_history
        self._pictures: PictureFormat | None = getattr(tokenizer, "picture_format", None)
        self._one_message, self._cached_characters = False, 0
        self._prompts: dict[str, Piece] = {}
        self._variables: dict[str, Any] = {}
        self._date: datetime.date | None = None
        self._warned: set[str] = set()
        self._study_template()

    def with_template_kwargs(self, kwargs: Mapping[str, Any], date: datetime.date | None = None) -> "ChatFormat":
        """A copy that also gives the template these variables, such as `enable_thinking`.

        With a `date`, a template that asks for today's gets that one.
        """
        if reserved := sorted(_RESERVED & kwargs.keys()):
            raise ConfigError(f"chat_template_kwargs cannot set '{reserved[0]}', which is no variable of a template")
        other = copy.copy(self)
        other._variables = {**self._variables, **kwargs}
        other._date = date or self._date
        other._prompts = {}
        if kwargs:
            other._study_template()
        return other

    def in_one_message(self) -> "ChatFormat":
        """A copy with which an episode is one assistant message.

        Each observation's text follows the reply directly, with no end of turn and no header, as in Search-R1.
        """
        if self.retokenize_chat_history:
            raise ConfigError("an episode that is one message has no history to render; unset retokenize_chat_history")
        other = copy.copy(self)
        other._one_message = True
        return other

    def render(self, messages: ConversationType, tools: Tools = None) -> str:
        """The messages as text, ending with the header of the assistant's next turn."""
        return self._render(messages, tools, True)

    def encode(self, text: str) -> list[int]:
        return self._encode_text(text) if self._pictures is None else self._pictures.encode(text, self._encode_text)

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(model_ids(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def reply_text(self, ids: Sequence[int]) -> str:
        """A reply's text, without the token that ended the turn."""
        return self.decode(ids[:-1] if ids and ids[-1] in self.end_ids else ids)

    def action(self, ids: Sequence[int], tools: Tools = None) -> str:
        """A reply's text for an environment, in which `after_thinking` and `parse_tool_calls` find what they look for.

        It is `reply_text`, unless only the tokenizer's `response_template` can read the model's format. Thinking and
        calls are then written with `<think>` and `<tool_call>`.
        """
        text = self.reply_text(ids)
        if not self._reads_by_schema:
            return text
        try:
            parsed = self.tokenizer.parse_response(self.decode(ids), prefix=self._dialect.prompt, tools=tools or None)
            message = normalized(parsed)
        except Exception as error:  # a model may write anything, and what cannot be read stays text
            logger.debug("the response template cannot read a reply: %s", error)
            return text
        thinking = message.get("reasoning_content")
        if "tool_calls" not in message and (not thinking or after_thinking(text) != text):
            return text
        return (THINK.around(thinking) if thinking else "") + with_calls_written(message)["content"]

    def reply_ids(self, messages: ConversationType, tools: Tools = None) -> list[int]:
        """The ids that a sampler would have drawn for the last message, after the rendering of those before it.

        They end with the token that ends the turn. It raises `Error` if the template would lose a part of the message.
        """
        text, lost_thinking = drawn_text(messages[:-1], messages[-1], tools, self._render, self._dialect)
        if lost_thinking:
            self._warn_once(
                "replies have thinking, and it is not trained, because the chat template's prompt turns thinking off. "
                "To train it, turn it on in generator.chat_template_kwargs; most templates call that enable_thinking"
            )
        calls = "tool_calls" in normalized(messages[-1]) or bool(split_calls(text)[1])
        return self._ends.through_end(self.encode(text), calls=calls)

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

    def _encode_text(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def _study_template(self) -> None:
        self._dialect = Dialect(self._apply_template, str(getattr(self.tokenizer, "chat_template", None) or ""))
        self._ends = TurnEnds(self.tokenizer, self._dialect, self.end_ids)
        self.end_ids = tuple(sorted(self._ends.ids))
        call = self._dialect.written_call
        if call and self._ends.of_call is not None:
            call = call.partition(self.decode([self._ends.of_call]))[0]
        self._has_unknown_calls = bool(call) and not split_calls(call)[1]
        self._reads_by_schema = self._has_unknown_calls and bool(getattr(self.tokenizer, "response_template", None))

    def _check_calls_are_read(self) -> None:
        """Warns of calls that nothing here reads. It is no error, since an environment may have its own parser."""
        if self._has_unknown_calls and not self._reads_by_schema:
            self._warn_once(
                "the chat template writes tool calls in a format that parse_tool_calls does not know, and the "
                "tokenizer has no response_template, so the model's calls will be taken for text. Use tag-style calls, "
                "or add a response_template to tokenizer_config.json"
            )

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("%s", message)

    def _prompt(self, messages: ConversationType, tools: Tools) -> Piece:
        """Renders and encodes a prompt. It is cached, so that the work is done once for all the episodes of a group."""
        key = repr((messages, tools))
        if (piece := self._prompts.get(key)) is None:
            if len(self._prompts) >= _CACHED_PROMPTS or self._cached_characters > _CACHED_CHARACTERS:
                self._prompts.clear()
                self._cached_characters = 0
            self._cached_characters += len(key)
            text = self.render(messages, tools)
            piece = self._prompts[key] = Piece(text, tuple(self.encode(text)))
        return piece

    def _render(self, messages: ConversationType, tools: Tools, header: bool) -> str:
        def template(messages: ConversationType) -> str:
            return self._apply_template(self._dialect.spell(messages), tools, header)

        if not has_pictures(messages) or not self._dialect.source:  # without a template, a chat API gets the messages
            return template(messages)
        if self._pictures is None:
            raise Error("a message has a picture, and this model, or what runs it, takes none")
        return self._pictures.render(messages, template)

    def _apply_template(self, messages: ConversationType, tools: Tools, header: bool) -> str:
        try:
            variables = self._variables
            if self._date and "strftime_now" in self._dialect.source:
                variables = variables | dated(self.tokenizer.get_chat_template(None, tools or None), self._date)
            return self.tokenizer.apply_chat_template(
                messages, tools=tools or None, add_generation_prompt=header, tokenize=False, **variables
            )
        except Exception as error:
            raise Error(f"the chat template refuses these messages: {error}") from error
