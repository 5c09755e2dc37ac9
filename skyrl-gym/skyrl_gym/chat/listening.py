"""Opens a server's listening socket, and requires an API key if other machines can reach it."""

import ipaddress
import socket

from skyrl_gym.error import ConfigError

KEY_VARIABLE = "SKYRL_API_KEY"


def listen(host: str, port: int, key: str | None) -> socket.socket:
    """Opens a listening socket. Without a `key`, any address but loopback is refused.

    Call it before loading a model, so that a refusal comes at once.
    """
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if key is None and not ipaddress.ip_address(address[0]).is_loopback:
            raise ConfigError(f"{host} can be reached from other machines, so set {KEY_VARIABLE} to a secret first")
        listener = socket.create_server(address, family=family, backlog=4096)
    except (OSError, OverflowError) as error:
        raise ConfigError(f"cannot listen on {host}:{port}: {error}") from error
    # Connections inherit it. asyncio would not set it on them, and each body would wait 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
