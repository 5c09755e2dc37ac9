"""A Ray cluster of two nodes on this machine's loopback."""

import contextlib
import itertools
import secrets
import tempfile
from pathlib import Path

import psutil
from huggingface_hub.constants import HF_HOME
from processes import until

from skyrl_train.placement.launcher import Child, Command, free_port
from skyrl_train.placement.ray_cluster import offline_variables

HEAD = "127.0.0.2"  # Ray would replace 127.0.0.1 with the machine's outer address
# Workers run this Python even if the tests were started by `uv run`.
VARIABLES = {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
VARIABLES["RAY_AUTH_TOKEN"] = secrets.token_hex(32)


@contextlib.contextmanager
def two_nodes(cpus):
    """Gives the address, the nodes, and a function that kills all of the second node and starts another."""
    with contextlib.ExitStack() as held:
        folder, port = Path(held.enter_context(tempfile.TemporaryDirectory())), free_port("127.0.0.1")
        head = ["--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={folder}"]
        head.append(f"--ray-client-server-port={free_port('127.0.0.1')}")
        variables, numbers = {**VARIABLES, **offline_variables(folder), "HF_HOME": HF_HOME}, itertools.count()

        def start(*own):
            index = next(numbers)
            words = ["{python}", "-m", "ray.scripts.scripts", "start", "--block", f"--num-cpus={cpus}", *own]
            words += ["--object-store-memory=100000000", "--dashboard-agent-listen-port={port}", "--num-gpus=0"]
            words += [f"--node-ip-address=127.0.0.{2 + index}", "--min-worker-port=0", "--max-worker-port=0"]
            node = Child(f"node {index}", Command(words), "127.0.0.1", folder, variables)
            held.callback(node.stop)
            until(lambda: node.ended() or "will now block" in (folder / f"node-{index}.log").read_text())
            assert node.ended() is None, node.ended()
            return node

        def replace_second():
            for process in (second := psutil.Process(nodes[1].pid), *second.children(recursive=True)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            nodes[1] = start(f"--address={HEAD}:{port}")

        nodes = [start(*head), start(f"--address={HEAD}:{port}")]
        yield f"{HEAD}:{port}", nodes, replace_second
