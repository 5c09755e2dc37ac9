import json
import os
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from proxied import finish, start  # noqa: F401

ROOT = Path(__file__).parents[2]
# A table that litellm would otherwise fetch, and reports that clients would send.
os.environ.update(LITELLM_LOCAL_MODEL_COST_MAP="True", TINKER_TELEMETRY="0", OPENAI_AGENTS_DISABLE_TRACING="1")
os.environ.update(HARBOR_TELEMETRY="0")


@pytest.fixture(scope="session")
def public_data():
    folder = ROOT / os.environ.get("SKYRL_TEST_DATA", "../shared/data")
    if not folder.is_dir():
        pytest.skip(f"no public data sets in {folder}; set SKYRL_TEST_DATA")
    return folder


@pytest.fixture(autouse=True)
def no_folder_is_left(monkeypatch, tmp_path_factory):
    tmp_path_factory.getbasetemp()  # settled before the temporary folder moves
    with tempfile.TemporaryDirectory() as scratch:
        monkeypatch.setattr(tempfile, "tempdir", scratch)
        yield
        assert [path.name for path in Path(scratch).glob("skyrl-[ag]*")] == []


@pytest.fixture
def serve():
    """Starts a server on loopback that answers with `respond(path, headers, JSON or None)`: status, body, headers."""
    servers = []

    def started(respond):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status, body, headers = respond(self.path, self.headers, json.loads(sent) if sent else None)
                if isinstance(body, dict):
                    body, headers = json.dumps(body), {"Content-Type": "application/json", **headers}
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body if isinstance(body, bytes) else body.encode())

            do_POST = do_GET

            def log_message(self, *arguments):
                """Keeps the test's output clean."""

        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return f"127.0.0.1:{server.server_port}"

    yield started
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    import torch
    from scripted import tokenizer
    from transformers import AutoModelForCausalLM, LlamaConfig

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=len(tokenizer()), eos_token_id=tokenizer().eos_token_id, initializer_range=0.1, **sizes
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(folder := tmp_path_factory.mktemp("model"))
    tokenizer().save_pretrained(folder)
    return str(folder)
