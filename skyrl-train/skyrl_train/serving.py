"""What the learners' and the engines' servers have in common: a key, and where they may listen."""

import hmac
import os
import socket

from skyrl_gym import chat
from skyrl_gym.chat import KEY_VARIABLE
from skyrl_gym.error import Error
from skyrl_train.error import ConfigError


def api_key() -> str | None:
    return os.environ.get(KEY_VARIABLE) or None


def authorization(key: str | None) -> dict[str, str]:
    """The headers with which a client sends the key."""
    return {"Authorization": f"Bearer {key}"} if key else {}


def is_authorized(header: str | None, key: str | None) -> bool:
    return key is None or hmac.compare_digest((header or "").encode(), f"Bearer {key}".encode())


def listen(host: str, port: int, key: str | None) -> socket.socket:
    try:
        return chat.listen(host, port, key)
    except Error as error:
        raise ConfigError(str(error)) from error
