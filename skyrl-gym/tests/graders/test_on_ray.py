import os
import subprocess
import sys

import pytest

SCRIPT = """
import ray
from skyrl_gym.graders.math import math_equal

@ray.remote(max_concurrency=2)  # so that its methods run off the main thread, where signals cannot be used
class Grader:
    def grade(self, answer):
        return math_equal(answer, 0.5)

ray.init(address="local", num_cpus=1, include_dashboard=False, object_store_memory=10**8, _node_ip_address="127.0.0.1")
grader = Grader.remote()
print(ray.get([grader.grade.remote(answer) for answer in ("1/2", r"\\frac12", r"\\sqrt{1/4}", r"\\frac13")]))
"""


@pytest.mark.integrations
def test_a_half_scores_on_a_ray_actor(tmp_path):
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks the clouds' metadata services where it is
    # Ray looks for a cluster's network. In its own it finds only loopback.
    command = [
        "bwrap",
        "--dev-bind",
        "/",
        "/",
        "--unshare-net",
        "--unshare-pid",
        "--proc",
        "/proc",
        "--die-with-parent",
    ]
    env = {**os.environ, "HOME": str(tmp_path), "RAY_USAGE_STATS_ENABLED": "0"}
    done = subprocess.run(
        [*command, sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=300, env=env
    )
    assert "[True, True, True, False]" in done.stdout, done.stderr
