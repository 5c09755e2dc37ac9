"""A real `tx serve` on loopback, and short ways to talk to it."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import time
import urllib.request
from collections import Counter
from pathlib import Path

import httpx
import numpy as np
import psutil
import safetensors.numpy
import tinker
from prometheus_client.parser import text_string_to_metric_families
from tinker.proto.request_conv import forward_backward_request_to_proto

TX = str(Path(sys.executable).with_name("tx"))
WAIT = 180  # seconds


def tx(*arguments, **options):
    return subprocess.run([TX, *map(str, arguments)], capture_output=True, text=True, timeout=WAIT, **options)


class Server:
    def __init__(self, model, state_dir, *flags, others=(), env=None):
        self.model, self.state_dir = str(model), Path(state_dir)
        self.flags = (*flags, *(word for other in others for word in ("--base-model", other)))
        self.env, self.clients = os.environ | (env or {}), []
        self.log = self.state_dir.with_suffix(".log")

    def __enter__(self):
        # Bound but never listening: the server can share the port, and the kernel gives it to nobody between restarts.
        self.reservation = socket.socket()
        self.reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.reservation.bind(("127.0.0.1", 0))
        self.port = self.reservation.getsockname()[1]
        self.start()
        return self

    def __exit__(self, *error):
        try:
            for client in self.clients if self.process.poll() is None else ():
                client.close("success").result(WAIT)
        finally:
            self.kill()
            self.reservation.close()
            print(self.log.read_text()[-20_000:])

    def start(self):
        command = [TX, "serve", "--base-model", self.model, "--state-dir", self.state_dir, "--port", self.port]
        with self.log.open("w") as log:
            self.process = subprocess.Popen([*map(str, [*command, *self.flags])], stderr=log, env=self.env)
        try:
            found = until(lambda: re.search(r"at (http://\S+)\n", self.log.read_text()) or self._died())
        except BaseException:
            self.kill()
            raise
        self.url = found[1]

    def _died(self):
        assert self.process.poll() is None, self.log.read_text()

    def engine(self):
        return until(lambda: psutil.Process(self.process.pid).children())[0]

    def kill(self):
        engines = psutil.Process(self.process.pid).children() if self.process.poll() is None else []
        self.process.kill()
        self.process.wait()
        for engine in engines:
            with contextlib.suppress(psutil.NoSuchProcess):
                engine.kill()

    def client(self, key="tml-one"):
        self.clients.append(tinker.ServiceClient(base_url=self.url, api_key=key))
        return self.clients[-1]

    def rest(self, key="tml-one"):
        return tinker.RestClient(base_url=self.url, api_key=key)

    def http(self, key="tml-one"):
        return httpx.Client(base_url=f"{self.url}/api/v1", headers={"X-API-Key": key}, timeout=60, trust_env=False)

    def trainer(self, key="tml-one", rank=4, seed=0, model=None, **options):
        client = self.client(key)
        return client.create_lora_training_client(str(model or self.model), rank=rank, seed=seed, **options).result(
            WAIT
        )

    def metrics(self):
        """The samples that a scraper sees, by their name and the values of their labels in the labels' order."""
        families = text_string_to_metric_families(httpx.get(f"{self.url}/metrics", trust_env=False).text)
        samples = [each for family in families for each in family.samples]
        return Counter(
            {(each.name, *(each.labels[key] for key in sorted(each.labels))): each.value for each in samples}
        )

    def download(self, trainer, folder, key="tml-one"):
        """Writes the adapter's peft files, and returns its tensors."""
        path = trainer.save_weights_external(folder.name).result(WAIT).path
        folder.mkdir()
        for name, url in self.rest(key).get_external_weights_urls(path).result(WAIT).urls.items():
            urllib.request.urlretrieve(url, folder / name)
        return safetensors.numpy.load_file(folder / "adapter_model.safetensors")


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:  # it was reaped between the two questions
        return True


def until(condition):
    deadline = time.monotonic() + WAIT
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def datum(tokens, **inputs):
    inputs = {"target_tokens": np.array(tokens[1:]), **(inputs or {"weights": np.ones(len(tokens) - 1, np.float32)})}
    return tinker.Datum(model_input=tinker.ModelInput.from_ints(tokens[:-1]), loss_fn_inputs=inputs)


def logprobs_of(output):
    return np.concatenate([each["logprobs"].to_numpy() for each in output.loss_fn_outputs])


def score(trainer, batch):
    return logprobs_of(trainer.forward([*map(datum, batch)], "cross_entropy").result(WAIT))


def train(trainer, batch, rate=1e-2):
    output = trainer.forward_backward([*map(datum, batch)], "cross_entropy")
    trainer.optim_step(tinker.AdamParams(learning_rate=rate, eps=1e-6)).result(WAIT)
    return output.result(WAIT)


def sample(sampler, prompt, count=1, options=None, **params):
    params = tinker.SamplingParams(**{"max_tokens": 6, "seed": 1, "stop": [], **params})
    return sampler.sample(tinker.ModelInput.from_ints(prompt), count, params, **(options or {})).result(WAIT)


def pass_body(model_id, seq_id):
    data = tinker.types.ForwardBackwardInput(data=[datum([1, 2, 3, 4])], loss_fn="cross_entropy", loss_fn_config=None)
    request = tinker.types.ForwardBackwardRequest(forward_backward_input=data, model_id=model_id, seq_id=seq_id)
    return forward_backward_request_to_proto(request).SerializeToString()
