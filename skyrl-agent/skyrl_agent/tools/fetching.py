"""Fetching a page whose address a model chose."""

import ipaddress
import re
import socket
import time
from collections.abc import Collection

import bs4
import httpx

MAX_PAGE_BYTES = 4 * 2**20
MAX_REDIRECTS = 5
_BLOCKS = ["p", "div", "br", "li", "tr", "title", "h1", "h2", "h3", "h4", "h5", "h6", "pre", "section", "article"]
# IPv6 addresses that carry an IPv4 one, which may be private: NAT64, IPv4-compatible and 6to4.
_TRANSLATED = [ipaddress.ip_network(name) for name in ("64:ff9b::/96", "::/96", "2002::/16")]


class Refusal(Exception):
    """Raised when a page cannot be given. Its message is written for the model."""


class Fetcher:
    """Downloads a web page as text, and refuses private addresses that are not in `allow_private`.

    Each host, after a redirect too, is resolved once, checked, and then reached by that address, so DNS cannot change
    it after the check.
    """

    def __init__(self, allow_private: Collection[str], timeout: float) -> None:
        self._allowed, self._timeout = {host.lower() for host in allow_private}, timeout
        self._tls = httpx.create_ssl_context()

    def fetch(self, address: str) -> str:
        deadline = time.monotonic() + self._timeout
        try:
            url = httpx.URL(address.strip())
            for _ in range(MAX_REDIRECTS + 1):
                response, body = self._get(url, deadline)
                if not response.has_redirect_location:
                    return _text_of(response, body, url)
                url = url.join(response.headers["location"])
        except (
            httpx.HTTPError,
            httpx.InvalidURL,
            OSError,
            ValueError,
            OverflowError,
            bs4.ParserRejectedMarkup,
        ) as error:
            raise Refusal(f"the page cannot be fetched: {error or type(error).__name__}") from None
        raise Refusal("the page redirects too often")

    def _get(self, url: httpx.URL, deadline: float) -> tuple[httpx.Response, bytes]:
        target = url.copy_with(host=self._checked_address(url), userinfo=b"")
        # Uncompressed, so that the limit on size is a limit on memory.
        headers = {"Host": url.netloc.decode(), "Accept-Encoding": "identity", "User-Agent": "skyrl-agent"}
        seconds, body = max(deadline - time.monotonic(), 0.01), bytearray()
        with (
            httpx.Client(verify=self._tls, trust_env=False, timeout=seconds) as client,
            client.stream(
                "GET", target, headers=headers, extensions={"sni_hostname": url.raw_host.decode()}
            ) as response,
        ):
            for chunk in response.iter_raw():
                body += chunk
                if len(body) > MAX_PAGE_BYTES:
                    break
                if time.monotonic() > deadline:
                    raise httpx.ReadTimeout("timed out")
        return response, bytes(body[:MAX_PAGE_BYTES])

    def _checked_address(self, url: httpx.URL) -> str:
        if url.scheme not in ("http", "https") or not url.host:
            raise Refusal("there is no such page; an address starts with http:// or https://")
        port = url.port or (443 if url.scheme == "https" else 80)
        found = [str(entry[4][0]) for entry in socket.getaddrinfo(url.raw_host, port, type=socket.SOCK_STREAM)]
        if not self._allowed & {url.host, f"{url.host}:{port}"} and not all(map(_is_public, found)):
            raise Refusal(f"{url.host}:{port} is a private address, and is not allowed")
        return min(found, key=lambda address: ":" in address)  # IPv4, if there is one


def _is_public(address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    parsed = getattr(parsed, "ipv4_mapped", None) or parsed
    local = parsed.is_multicast or getattr(parsed, "is_site_local", False)
    return parsed.is_global and not local and not any(parsed in network for network in _TRANSLATED)


def _text_of(response: httpx.Response, body: bytes, url: httpx.URL) -> str:
    kind = response.headers.get("content-type", "text/html").partition(";")[0].strip().lower()
    if not response.is_success:
        raise Refusal(f"the site answered {response.status_code}")
    if (packing := response.headers.get("content-encoding", "identity")) != "identity":
        raise Refusal(f"the site sent {packing[:20]}, which was not asked for")
    if "html" in kind:
        return _readable(bs4.BeautifulSoup(body, "html.parser", from_encoding=response.charset_encoding), url)
    if kind.startswith("text/") or kind.endswith(("json", "xml")):
        return body.decode(response.encoding or "utf-8", errors="replace")
    raise Refusal(f"the page is {kind[:100]}, and not text")


def _readable(page: bs4.BeautifulSoup, url: httpx.URL) -> str:
    for hidden in page(["script", "style", "noscript", "template", "svg"]):
        hidden.extract()
    for link in page("a", href=re.compile("^[^#]")):
        try:
            link.append(f" ({url.join(str(link['href']))})")
        except (httpx.InvalidURL, ValueError):
            continue
    for block in page(_BLOCKS):
        block.insert(0, "\n")
        block.append("\n")
    for cell in page(["td", "th"]):
        cell.append(" ")
    return "\n".join(filter(None, (" ".join(line.split()) for line in page.get_text().split("\n"))))
