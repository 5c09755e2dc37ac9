"""Reads and writes OpenAI's chat and completion formats, for any server that samples token ids."""

from skyrl_gym.chat.bodies import Bodies, event, models_body
from skyrl_gym.chat.errors import ApiError
from skyrl_gym.chat.listening import KEY_VARIABLE, listen
from skyrl_gym.chat.messages import Message
from skyrl_gym.chat.request import MAX_BODY_BYTES, ChatRequest, CompletionRequest, read_json

__all__ = [
    "KEY_VARIABLE",
    "MAX_BODY_BYTES",
    "ApiError",
    "Bodies",
    "ChatRequest",
    "CompletionRequest",
    "Message",
    "event",
    "listen",
    "models_body",
    "read_json",
]
