"""What the learners' and the engines' servers have in common: a key, and where they may listen."""

import hmac
import ipaddress
import os
import socket

from skyrl_train.error import ConfigError

KEY_VARIABLE = "SKYRL_API_KEY"


def api_key() -> str | None:
    return os.environ.get(KEY_VARIABLE) or None


def authorization(key: str | None) -> dict[str, str]:
    """A client's headers."""
    return {"Authorization": f"Bearer {key}"} if key else {}


def is_authorized(header: str | None, key: str | None) -> bool:
    return key is None or hmac.compare_digest((header or "").encode(), f"Bearer {key}".encode())


def listen(host: str, port: int, key: str | None) -> socket.socket:
    """Call it before loading a model, so that a refusal comes at once."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if key is None and not ipaddress.ip_address(address[0]).is_loopback:
            raise ConfigError(f"{host} can be reached from other machines, so set {KEY_VARIABLE} to a secret first")
        return socket.create_server(address, family=family, backlog=4096)
    except (OSError, OverflowError) as error:
        raise ConfigError(f"cannot listen on {host}:{port}: {error}") from error
