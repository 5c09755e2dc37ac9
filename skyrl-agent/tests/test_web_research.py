import json

import pytest
from scripted import call, observations, play

from skyrl_gym.error import ConfigError

ROW = {"question": "Who built the Ansk bridge?", "answer": "Mirel"}
HTML = {"Content-Type": "text/html; charset=latin-1"}


@pytest.fixture
def research(tmp_path):
    async def seen(*calls, pages=({"title": "Ansk", "text": "A town."},), **settings):
        (corpus := tmp_path / "pages.jsonl").write_text("\n".join(map(json.dumps, pages)))
        task = {"task": {"name": "web_research", "corpus": str(corpus), **settings}}
        result = await play(task, *calls, "<answer>Mirel</answer>", row=ROW)
        assert result.outcome == "solved", result.trajectory.failure
        return observations(result)

    return seen


def read(address, **more):
    return call("read", address=address, **more)


async def test_the_corpus_is_searched_and_read_in_parts(research):
    pages = [{"title": "Ansk bridge", "text": "It is long. Mirel built it."}, {"title": "Brie", "text": "A cheese."}]
    calls = call("search", query="bridge"), read("ansk bridge", part=2), read("Ansk bridge", part=3), read("Rome")
    found, second, third, absent = await research(*calls, pages=pages, page_characters=15)
    assert (found, second) == ("Ansk bridge\nIt is long. Mirel built it.", "el built it.\n(part 2 of 2)")
    assert "the last part of the page is 2" in third and "no such page" in absent


async def test_an_allowed_site_is_read_as_text_with_its_links(research, serve):
    page = "<title>Ansk</title><script>hidden()</script><p>Caf\xe9 by the <a href='/bridge'>bridge</a>.</p>"
    hosts = []

    def site(path, headers, body):
        hosts.append(headers["Host"])
        return (302, "", {"Location": "/ansk"}) if path == "/old" else (200, page.encode("latin-1"), HTML)

    host = serve(site)
    assert await research(read(f"http://{host}/old"), fetch=True, allow_private=host) == [
        f"Ansk\nCafé by the bridge (http://{host}/bridge)."
    ]
    assert hosts == [host, host]


async def test_a_private_address_gets_no_request_however_it_is_reached(research, serve):
    asked = []
    closed = serve(lambda path, headers, body: asked.append(path) or (200, "secret", HTML))
    allowed = serve(lambda path, headers, body: (307, "", {"Location": f"http://{closed}/"}))
    port = closed.partition(":")[2]
    spellings = [
        closed,
        f"localhost:{port}",
        f"127.1:{port}",
        f"[::ffff:127.0.0.1]:{port}",
        f"{allowed}@{closed}",
        allowed,
    ]
    answers = await research(*(read(f"http://{host}/") for host in spellings), fetch=True, allow_private=allowed)
    assert all("is a private address" in answer for answer in answers), answers
    assert "no such page" in (await research(read(f"http://{closed}/")))[0]
    assert asked == []


async def test_a_bad_page_is_an_observation(research, serve, tmp_path):
    def site(path, headers, body):
        kinds = {"/image": (200, "x", {"Content-Type": "image/png"}), "/loop": (302, "", {"Location": "/loop"})}
        return kinds.get(path, (404, "", {}))

    host = serve(site)
    addresses = [
        *(f"http://{host}/{path}" for path in ("image", "loop", "gone")),
        f"file://{tmp_path}/pages.jsonl",
        "http://127.0.0.1:no-port",
    ]
    answers = await research(*map(read, addresses), fetch=True, allow_private="127.0.0.1")
    for answer, words in zip(answers, ["not text", "too often", "404", "http:// or https://", "Error"], strict=True):
        assert words in answer


async def test_a_retrieval_server_can_do_the_searching(research, serve):
    host = serve(lambda path, headers, body: (200, {"result": [[{"document": {"contents": body["query"]}}]]}, {}))
    assert await research(call("search", query="Ansk?"), search_url=f"http://{host}/") == ["Doc 1: Ansk?"]


async def test_it_needs_something_to_search():
    with pytest.raises(ConfigError, match="task: give a corpus"):
        await play({"task": "web_research"}, row=ROW)
