"""Exchanging JSON with a server that the user named."""

import json
from collections.abc import Mapping
from typing import Any

import httpx

from skyrl_gym.error import ConfigError, ServerError
from skyrl_gym.http import HttpClient, NoAnswer

MAX_RESPONSE_BYTES = 16 * 2**20
_ATTEMPTS = 3


def check_url(url: str) -> httpx.URL:
    try:
        parsed = httpx.URL(url)
        if parsed.scheme in ("http", "https") and parsed.host:
            return parsed
    except httpx.InvalidURL:
        pass
    raise ConfigError(f"{url!r} is not a URL of the form http://host:port/path")


def is_loopback(url: httpx.URL) -> bool:
    return url.host in ("localhost", "127.0.0.1", "::1")


def get_json(url: str, *, timeout: float) -> Any:
    return post_json(url, None, timeout=timeout)


def post_json(url: str, body: Any, *, timeout: float, headers: Mapping[str, str] | None = None) -> Any:
    """The JSON answer. A busy or unreachable server is tried three times, for `timeout` seconds each."""
    parsed = check_url(url)
    shown = parsed.copy_with(userinfo=b"", query=None)
    # A proxy cannot reach this machine's loopback.
    client = HttpClient(MAX_RESPONSE_BYTES, _ATTEMPTS, headers or {}, proxies=not is_loopback(parsed))
    try:
        response = client.call("GET" if body is None else "POST", parsed, timeout=timeout, json=body)
    except NoAnswer as error:
        raise ServerError(f"{shown} did not answer ({error})") from None
    if response.status != 200:
        raise ServerError(f"{shown} answered {response.status}: {response.content[:200].decode(errors='replace')}")
    try:
        return json.loads(response.content)
    except (ValueError, RecursionError):
        raise ServerError(f"{shown} did not answer with JSON: {response.content[:100]!r}") from None
