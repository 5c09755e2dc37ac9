"""A Ray cluster of two nodes on this machine's loopback."""

import contextlib
import secrets
import tempfile
from pathlib import Path

from huggingface_hub.constants import HF_HOME
from processes import until

from skyrl_train.placement.launcher import Child, Command, free_port
from skyrl_train.placement.ray_cluster import offline_variables

HEAD, OTHER = "127.0.0.2", "127.0.0.3"  # Ray would replace 127.0.0.1 with the machine's outer address
# Workers run this Python even if the tests were started by `uv run`.
VARIABLES = {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
VARIABLES["RAY_AUTH_TOKEN"] = secrets.token_hex(32)


@contextlib.contextmanager
def two_nodes(cpus):
    """Gives the address and the nodes."""
    with contextlib.ExitStack() as held:
        folder, port = Path(held.enter_context(tempfile.TemporaryDirectory())), free_port("127.0.0.1")
        head = ["--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={folder}"]
        head.append(f"--ray-client-server-port={free_port('127.0.0.1')}")
        nodes, variables = [], {**VARIABLES, **offline_variables(folder), "HF_HOME": HF_HOME}
        for index, own in enumerate((head, [f"--address={HEAD}:{port}"])):
            words = ["{python}", "-m", "ray.scripts.scripts", "start", "--block", f"--num-cpus={cpus}", *own]
            words += ["--object-store-memory=100000000", "--dashboard-agent-listen-port={port}", "--num-gpus=0"]
            words += [f"--node-ip-address={(HEAD, OTHER)[index]}", "--min-worker-port=0", "--max-worker-port=0"]
            nodes.append(node := Child(f"node {index}", Command(words), "127.0.0.1", folder, variables))
            held.callback(node.stop)
            log = folder / f"node-{index}.log"
            until(lambda node=node, log=log: node.ended() or "will now block" in log.read_text())
            assert node.ended() is None, node.ended()
        yield f"{HEAD}:{port}", nodes
