"""Engines for tests: the real native server on a thread, and the checks that every kind of engine must pass."""

import asyncio
import contextlib
import os
import socket
import threading
from pathlib import Path
from types import SimpleNamespace

import families
import httpx
import tiny
import torch
import uvicorn

from skyrl_gym.rollout import SamplingParams
from skyrl_train import load_config
from skyrl_train.entrypoints.servers import open_app
from skyrl_train.placement.launcher import free_port
from skyrl_train.setup.context import open_context
from skyrl_train.setup.engines import Engines
from skyrl_train.setup.learners import build_plain
from skyrl_train.weight_sync.sender import Sender

PROMPT = [1, *range(3, 30)]
PATIENCE = 120  # seconds


def context_of(model, *overrides):
    settings = [f"trainer.policy.model.path={model}", "trainer.device=cpu", "generator.kv_cache_tokens=4096"]
    return open_context(load_config([*settings, *overrides]))


def engine_python(name):
    python = Path(os.environ.get("SKYRL_TEST_TOOLS", Path(__file__).parents[2] / ".tools"), name, "bin", "python")
    assert python.exists(), f"run `bash tests/engine-environments.sh {name}` first"
    return python


class Server:
    """Serves what `make_app()` gives on loopback, with an event loop of its own."""

    def __init__(self, make_app, port=None):
        """Its port is none that the kernel hands out, so it is still free when a test starts a server there again."""
        self._listener = socket.create_server(("127.0.0.1", port or free_port("127.0.0.1")))
        self.port = self._listener.getsockname()[1]
        self.url, self._server, ready = f"http://127.0.0.1:{self.port}", None, threading.Event()

        async def serve():
            try:
                options = uvicorn.Config(await make_app(), log_config=None, lifespan="off", timeout_graceful_shutdown=0)
                self._server, self.loop = uvicorn.Server(options), asyncio.get_running_loop()
            finally:
                ready.set()
            await self._server.serve([self._listener])

        self._thread = threading.Thread(target=lambda: asyncio.run(serve()), daemon=True)
        self._thread.start()
        assert ready.wait(PATIENCE) and self._server

    def health(self):
        return httpx.get(f"{self.url}/health", timeout=PATIENCE).json()

    def close(self):
        self._server.should_exit = True
        self._thread.join(PATIENCE)


def native_server(model, *overrides, key=None, port=None):
    return Server(lambda: open_app(context_of(model, *overrides), key), port)


class Launcher:
    """Hands out servers that run already."""

    def __init__(self, *urls, colocated=False, key="unasked", ended=lambda: None):
        self.urls, self.colocated, self.key, self._ended = urls, colocated, key, ended

    def start_engine(self, index, command):
        return SimpleNamespace(url=self.urls[index], ended=self._ended)


class SyncedLearner:
    """A real learner, its engines and the sync between them."""

    def __init__(self, context, launcher, folder):
        self.context, self.folder, self.learner = context, folder, build_plain(context, "policy", trains=False)
        self.engines = Engines(context, launcher)
        self.router, self.sender = self.engines.engine(), Sender(self.learner, True)
        self.sync = self.engines.weight_sync(lambda order: self.sender(order), folder / "sync")
        self.references = {}

    async def publish(self, version, scale=0.05):
        self.move(version, scale)
        return await self.sync.publish(version)

    def move(self, version, scale=0.05):
        """Changes the learner's weights, and keeps them as transformers loads them."""
        generator = torch.Generator().manual_seed(version)
        with torch.no_grad():
            for parameter in self.learner.model.parameters():
                if parameter.requires_grad:
                    parameter += scale * torch.randn(parameter.shape, generator=generator).to(parameter.device)
        self.learner.export(self.folder / f"export-{version}")
        self.references[version] = families.stock(self.folder / f"export-{version}")

    @torch.no_grad()
    def expected(self, version, prompt, ids, temperature=1.0):
        targets = range(len(prompt), len(prompt) + len(ids))
        return tiny.stock_logprobs(self.references[version], [*prompt, *ids], targets, temperature or 1.0)

    async def check(self, version, prompt=PROMPT, tolerance=1e-4, **params):
        """A reply drawn now is of this version, by its labels and by its logprobs."""
        params = SamplingParams(**{"max_tokens": 6, "temperature": 0.7, "seed": version, **params})
        sample = await self.router.sample(prompt, params)
        assert sample.versions == [version] * len(sample.ids)
        expected = self.expected(version, prompt, sample.ids, params.temperature)
        torch.testing.assert_close(torch.tensor(sample.logprobs), expected, atol=tolerance, rtol=0)
        return sample

    def close(self):
        self.engines.close()


@contextlib.contextmanager
def policy_on(servers, model, folder, *overrides, **launching):
    context = context_of(model, f"generator.num_inference_engines={len(servers)}", *overrides)
    with contextlib.closing(
        SyncedLearner(context, Launcher(*(one.url for one in servers), **launching), folder)
    ) as policy:
        yield policy


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0.01)
