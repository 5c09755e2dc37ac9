"""`eval` and `synthesize` on an OpenAI-compatible endpoint: a scripted one, and transformers' own server."""

import http.server
import json
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import httpx
import pytest
from conftest import ENVS

from skyrl_train import evaluate, load_config, synthesize
from skyrl_train.error import TrainingError
from skyrl_train.placement.launcher import free_port


def completion(text, finish_reason="stop"):
    return 200, {"choices": [{"message": {"content": text}, "finish_reason": finish_reason}]}


@pytest.fixture
def server(monkeypatch):
    """Gives the answers in its `script`, and then the last one for ever."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append({"path": self.path, "key": self.headers["Authorization"], **request})
            status, body = server.script.pop(0) if len(server.script) > 1 else server.script[0]
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *unused):
            pass

    monkeypatch.setattr("skyrl_gym.http.FIRST_PAUSE", 0)
    monkeypatch.setenv("OPENAI_API_KEY", "of-this-test")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def remote(write_rows, tmp_path):
    def remote(url, *overrides):
        rows = write_rows([{"prompt": "say\u2028it", "row": 0}])
        data = [f"data.train_data={rows}", f"data.val_data={rows}", f"environment.env_class={ENVS}:Chatty"]
        model = ["trainer.policy.model.path=theirs", "generator.backend=openai", f"generator.endpoint.url={url}"]
        return load_config([*data, *model, f"trainer.output_dir={tmp_path / 'remote'}", *overrides])

    return remote


def test_a_conversation_with_retries_and_stop_strings(server, remote):
    server.script = [(503, {}), (429, {}), completion("aaaa"), completion("aa.bbbb", "length"), completion("")]
    result = evaluate(remote(server.url, "generator.sampling_params.stop=."))
    assert result.metrics[0]["eval/all/avg_score"] == 1.5
    last = server.requests[-1]
    assert [message["content"] for message in last["messages"]] == ["say\u2028it", "aaaa", "turn 1", "aa.", "turn 2"]
    assert (last["path"], last["key"]) == ("/v1/chat/completions", "Bearer of-this-test")
    assert (last["model"], last["temperature"], last["max_tokens"]) == ("theirs", 0, 512)


def test_template_variables_are_sent_and_thinking_is_kept_but_not_sent_back(server, remote):
    server.script = [(200, {"choices": [{"message": {"content": "aaaa", "reasoning_content": "Hm."}}]})]
    folder = synthesize(remote(server.url, "generator.chat_template_kwargs.on=true", "data.min_reward=0")).folder
    assert {json.dumps(request["chat_template_kwargs"]) for request in server.requests} == {'{"on": true}'}
    assert {one["content"] for request in server.requests for one in request["messages"][1::2]} == {"aaaa"}
    assert (
        json.loads((folder / "data.jsonl").read_text())["completion"][0]["content"] == "<think>\nHm.\n</think>\n\naaaa"
    )


def test_synthesis(server, remote):
    server.script = [(400, {"error": "use max_completion_tokens"}), completion("aaaa")]
    [line] = (synthesize(remote(server.url)).folder / "data.jsonl").read_text().splitlines()
    assert [message["content"] for message in json.loads(line)["completion"]][:3] == ["aaaa", "turn 1", "aaaa"]
    assert "max_completion_tokens" in server.requests[-1]


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((401, {"error": "of-this-test is wrong"}), r"answered 401: .*\[key\] is wrong"),
        ((200, {}), "not answer with a chat"),
    ],
)
@pytest.mark.parametrize("run", [evaluate, synthesize])
def test_an_endpoint_that_refuses_is_an_error_and_no_score(server, remote, run, answer, message):
    server.script = [answer]
    with pytest.raises(TrainingError, match=message):
        run(remote(server.url))


def test_an_endpoint_that_is_gone(remote, monkeypatch):
    monkeypatch.setattr("skyrl_gym.http.FIRST_PAUSE", 0)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with socket.socket() as deaf, pytest.raises(TrainingError, match="cannot be reached"):
        deaf.bind(("127.0.0.1", 0))  # held, so that no other test's server can get the port
        evaluate(remote(f"http://127.0.0.1:{deaf.getsockname()[1]}/v1"))


@pytest.mark.integrations
def test_transformers_server_scores_as_the_local_model_does(remote, configure, tiny_model, write_rows, tmp_path):
    port = free_port("127.0.0.1")
    serve = [
        Path(sys.executable).with_name("transformers"),
        "serve",
        tiny_model(),
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    with subprocess.Popen([*serve, "--device", "cpu"], env={**os.environ, "HF_HUB_OFFLINE": "1"}) as process:
        try:
            for _ in range(600):
                try:
                    httpx.get(f"http://127.0.0.1:{port}/health")
                    break
                except httpx.TransportError:
                    assert process.poll() is None
                    time.sleep(0.2)
            shared = [
                f"environment.env_class={ENVS}:Letter",
                f"trainer.policy.model.path={tiny_model()}",
                f"data.val_data={tmp_path / 'six.jsonl'}",
            ]
            theirs = evaluate(
                remote(f"http://127.0.0.1:{port}/v1", *shared, "generator.sampling_params.max_generate_length=4")
            )
        finally:
            process.kill()
    dumps = [
        (run.folder / "dumped_evals/global_step_0_evals/Letter.jsonl").read_text()
        for run in (theirs, evaluate(configure()))
    ]
    replies = [[json.loads(line)["messages"][-1]["content"] for line in dump.splitlines()] for dump in dumps]
    assert replies[0] == replies[1] and len(replies[0]) == 6 and all(replies[0])
