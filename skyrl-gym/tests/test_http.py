"""`HttpClient` retries, limits and reports calls alike, blocking or async, against a server on loopback."""

import asyncio
import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from skyrl_gym import http
from skyrl_gym.http import HttpClient, NoAnswer, TooLong

pytestmark = pytest.mark.timeout(30)


class Handler(BaseHTTPRequestHandler):
    """Answers each request by the next step of the server's `script`, and records it."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.seen.append((self.headers, body))
        self.server.times.append(time.monotonic())
        with contextlib.suppress(ConnectionError):
            self.server.script.pop(0)(self)


def answer(status, content=b"", headers=None):
    def send(handler):
        handler.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            handler.send_header(name, value)
        handler.end_headers()
        handler.wfile.write(content)

    return send


def hang_up(handler):
    handler.close_connection = True


def stay_silent(handler):
    handler.rfile.read(1)  # returns when the client closes its socket
    handler.server.abandoned.set()


def trickle(handler):
    answer(200, headers={"Content-Length": 60})(handler)
    for _ in range(60):
        handler.wfile.write(b"x")
        time.sleep(0.05)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(http, "FIRST_PAUSE", 0.001)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.abandoned = f"http://127.0.0.1:{server.server_port}", threading.Event()
        server.script, server.seen, server.times = [], [], []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(params=["blocking", "async"])
def post(request, server):
    def call(client, *script, timeout=10, **body):
        server.script += script
        if request.param == "blocking":
            return client.call("POST", server.url, timeout=timeout, **body)
        return asyncio.run(client.call_async("POST", server.url, timeout=timeout, **body))

    return call


def test_a_call_sends_its_body_and_headers_and_returns_the_answer(server, post):
    response = post(HttpClient(100, headers={"X-Run": "7"}), answer(201, b"made", {"X-Id": "3"}), json={"a": 1})
    [(headers, body)] = server.seen
    assert (headers["X-Run"], json.loads(body)) == ("7", {"a": 1})
    assert (response.status, response.content, response.headers["x-id"]) == (201, b"made", "3")


@pytest.mark.parametrize("first", [answer(408), answer(429), answer(500), hang_up], ids=["408", "429", "500", "none"])
def test_a_temporary_failure_is_tried_again_with_the_same_body(server, post, first):
    assert post(HttpClient(100, attempts=3), first, answer(200), content=b"hi").status == 200
    assert [body for _, body in server.seen] == [b"hi", b"hi"]


def test_a_refusal_is_not_tried_again(post):
    assert post(HttpClient(100, attempts=3), answer(404), answer(200)).status == 404


def test_there_is_one_attempt_by_default(post):
    assert post(HttpClient(100), answer(503), answer(200)).status == 503


def test_pauses_grow_and_the_last_attempt_is_returned(server, post, monkeypatch):
    monkeypatch.setattr(http, "FIRST_PAUSE", 0.1)
    assert post(HttpClient(100, attempts=3), answer(500), answer(502), answer(503), answer(200)).status == 503
    first, second, third = server.times
    assert second - first >= 0.1 and third - second >= 0.4


def test_retry_after_is_obeyed_up_to_a_limit_and_a_date_is_ignored(server, post, monkeypatch):
    monkeypatch.setattr(http, "LONGEST_PAUSE", 0.3)
    busy = [answer(429, headers={"Retry-After": value}) for value in ("20", "Fri, 01 Jan 2100 00:00:00 GMT")]
    assert post(HttpClient(100, attempts=3), *busy, answer(200)).status == 200
    assert 0.3 <= server.times[1] - server.times[0] < 10


def test_an_answer_over_the_limit_is_refused_and_not_tried_again(post):
    client = HttpClient(4, attempts=2)
    assert post(client, answer(200, b"1234")).content == b"1234"
    with pytest.raises(TooLong, match="longer than 4 bytes"):
        post(client, answer(200, b"12345"), answer(200))


@pytest.mark.parametrize("step", [hang_up, answer(200, b"ha", {"Content-Length": 4})], ids=["at once", "half way"])
def test_a_server_that_breaks_off_has_not_timed_out(post, step):
    with pytest.raises(NoAnswer) as raised:
        post(HttpClient(100), step)
    assert not raised.value.timed_out


@pytest.mark.parametrize("step", [stay_silent, trickle])
def test_the_timeout_covers_the_whole_answer(post, step):
    with pytest.raises(NoAnswer) as raised:
        post(HttpClient(100), step, timeout=0.5)
    assert raised.value.timed_out


async def test_cancelling_a_call_closes_its_socket(server):
    server.script.append(stay_silent)
    call = asyncio.create_task(HttpClient(100).call_async("POST", server.url, timeout=None))
    while not server.seen:
        await asyncio.sleep(0.01)
    call.cancel()
    assert await asyncio.to_thread(server.abandoned.wait, 10)


def test_a_cookie_does_not_pass_from_one_client_to_another(server, post):
    post(HttpClient(100), answer(200, headers={"Set-Cookie": "user=first"}))
    post(HttpClient(100), answer(200))
    assert server.seen[1][0]["Cookie"] is None
