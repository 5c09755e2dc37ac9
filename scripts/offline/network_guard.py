"""Keeps a Python process to this machine and the model hub. Any other host is refused before a packet leaves.

Installers are not held to it: uv is no Python program, and the tests start pip without it.
"""

import functools
import ipaddress
import os
import socket
import sys
from typing import Any

LOG_VARIABLE = "SKYRL_TEST_NETWORK_LOG"
HUB_DOMAINS = ("huggingface.co", "hf.co")

_hub_addresses: set[str] = set()


@functools.cache
def install() -> None:
    look_up = socket.getaddrinfo

    def getaddrinfo(host: Any, *args: Any, **kwargs: Any) -> Any:
        found = look_up(host, *args, **kwargs)
        if _is_hub(_text(host)):
            _hub_addresses.update(str(address[0]) for *_, address in found)
        return found

    socket.getaddrinfo = getaddrinfo  # type: ignore[assignment]
    sys.addaudithook(_audit)


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        if _address(host := _text(args[0])) is None:  # an address is only parsed
            _check(host)
    elif event in ("socket.connect", "socket.sendto", "socket.sendmsg"):
        sends = event != "socket.connect" or args[0].type != socket.SOCK_DGRAM  # that only asks the kernel for a route
        if sends and args[1] and args[0].family in (socket.AF_INET, socket.AF_INET6):
            _check(_text(args[1][0]))


def _check(host: str) -> None:
    if _is_this_machine(host) or _is_hub(host) or host in _hub_addresses:
        return
    if log := os.environ.get(LOG_VARIABLE):
        with open(log, "a") as file:
            print(f"{host}, by {' '.join(sys.orig_argv)[:200]!r}", file=file)
    raise socket.gaierror(socket.EAI_NONAME, f"the tests may not reach {host}")


def _text(host: str | bytes | None) -> str:
    return os.fsdecode(host or "").lower()


def _is_hub(host: str) -> bool:
    return any(f".{host}".endswith(f".{domain}") for domain in HUB_DOMAINS)


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """None for a name. As the C library does, it takes `127.1` for an address."""
    try:
        return ipaddress.ip_address(host if ":" in host else socket.inet_aton(host))
    except (OSError, ValueError):
        return None


def _is_this_machine(host: str) -> bool:
    """An address is one of ours if a socket can be bound to it."""
    if (address := _address(host)) is None:
        return host in ("", "localhost", socket.gethostname().lower())
    try:
        with socket.socket(socket.AF_INET6 if address.version == 6 else socket.AF_INET) as probe:
            probe.bind((host, 0))
    except OSError:
        return address.is_loopback
    return True
