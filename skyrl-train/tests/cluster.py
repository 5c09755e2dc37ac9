"""A Ray cluster of two nodes on this machine's loopback."""

import contextlib
import tempfile
from pathlib import Path

from processes import until

from skyrl_train.placement.child import Child, free_port
from skyrl_train.placement.launcher import Command
from skyrl_train.placement.ray_cluster import offline_variables

# Ray keeps to loopback, and workers run this Python even if the tests were started by `uv run`.
VARIABLES = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}


@contextlib.contextmanager
def two_nodes(cpus):
    """Gives the address and the nodes."""
    with contextlib.ExitStack() as held:
        folder, port = Path(held.enter_context(tempfile.TemporaryDirectory())), free_port("127.0.0.1")
        head = ["--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={folder}"]
        head.append(f"--ray-client-server-port={free_port('127.0.0.1')}")
        nodes, variables = [], {**VARIABLES, **offline_variables(folder), "HF_HOME": str(hub_cache())}
        for index, own in enumerate((head, [f"--address=127.0.0.1:{port}"])):
            words = ["{python}", "-m", "ray.scripts.scripts", "start", "--block", f"--num-cpus={cpus}", *own]
            words += ["--object-store-memory=100000000", "--dashboard-agent-listen-port={port}", "--num-gpus=0"]
            words += ["--min-worker-port=0", "--max-worker-port=0"]
            nodes.append(node := Child(f"node {index}", Command(words), "127.0.0.1", folder, variables))
            held.callback(node.stop)
            log = folder / f"node-{index}.log"
            until(lambda node=node, log=log: node.ended() or "will now block" in log.read_text())
            assert node.ended() is None
        yield f"127.0.0.1:{port}", nodes


def hub_cache():
    from huggingface_hub.constants import HF_HOME

    return HF_HOME
