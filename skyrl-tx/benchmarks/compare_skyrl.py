"""Times tx beside public SkyRL's JAX server, both in float32. docs/benchmarks.md has the method and the figures."""

import argparse
import functools
import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median

from servers import MODEL, ours, serving

PEER_PROJECT = """[project]
name = "peer"
version = "0"
requires-python = "==3.12.*"
dependencies = ["skyrl[tinker,jax]==0.5.0"]

[project.optional-dependencies]
tinker = []
jax = []

[tool.uv]
exclude-newer = "2026-12-20T00:00:00Z"
environments = ["sys_platform == 'linux'"]
"""
WORKLOADS = ["forward_backward", "sample"]


def prepare(folder: Path) -> str:
    """Installs the peer, and returns the folder of a float32 copy of the model, since the peer takes its dtype."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "pyproject.toml").write_text(PEER_PROJECT)
    subprocess.run(["uv", "sync", "--quiet", "--compile-bytecode"], cwd=folder, check=True)
    if not ((model := folder.resolve() / "model") / "tokenizer.json").exists():
        from transformers import AutoModelForCausalLM, AutoTokenizer

        AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32").save_pretrained(model)
        AutoTokenizer.from_pretrained(MODEL).save_pretrained(model)
    return str(model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path, help="a folder outside this repository, for the peer's environment")
    parser.add_argument("--tenants", type=int, default=1, help="clients that send the same request at once")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--sides", nargs="*", choices=["tx", "peer"], default=["tx", "peer"])
    parser.add_argument("--rounds", type=int, default=2, help="times that the two sides alternate")
    parser.add_argument("--repeats", type=int, default=3, help="timed calls a round, after one that warms up")
    parser.add_argument("--peer-settings", type=json.loads, default={}, help="JSON to add to its --backend-config")
    options = parser.parse_args()
    model = prepare(options.peer)
    # Its time grows with its slots and their rank, so it gets just those that the tenants and the base model need.
    settings = {"max_lora_adapters": 1 + options.tenants, "max_lora_rank": 32} | options.peer_settings

    def peer(folder: str, port: int) -> list[str]:
        flags = ["--backend", "jax", "--base-model", model, "--host", "127.0.0.1", "--port", str(port)]
        flags += ["--backend-config", json.dumps(settings)]
        flags += ["--checkpoints-base", folder, "--database-url", f"sqlite:///{folder}/peer.db"]
        return ["uv", "run", "-m", "skyrl.tinker.api", *flags]

    sides = {
        "tx": (functools.partial(ours, model=model), sys.executable),
        "peer": (peer, options.peer.resolve() / ".venv" / "bin" / "python"),
    }
    figures: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    logprobs = {}
    for side in options.sides * options.rounds:
        command, python = sides[side]
        with serving(command, options.peer) as (url, peak):
            client = [python, Path(__file__).with_name("workload.py").resolve(), url, model]
            client += [str(options.tenants), str(options.repeats), *options.workloads]
            found = json.loads(subprocess.check_output(client, timeout=1800).splitlines()[-1])
            print(side, found["seconds"], file=sys.stderr)
            logprobs[side] = found["logprobs"]
            for name, (first, *warm) in found["seconds"].items():
                figures[f"first {name}, seconds"][side].append(first)
                figures[f"{name}, seconds"][side] += warm
            figures["peak memory, GB"][side].append(peak())
    if len(logprobs) < len(sides):
        return
    print("| | tx | public SkyRL | ratio |\n|---|---|---|---|")
    for name, both in figures.items():
        if both["tx"]:
            mine, theirs = median(both["tx"]), median(both["peer"])
            print(f"| {name} | {mine:.2f} | {theirs:.2f} | {theirs / mine:.2f} |")
    if gaps := [abs(mine - theirs) for mine, theirs in zip(*logprobs.values(), strict=True)]:
        print(f"\nThe two sides' logprobs differ by at most {max(gaps):.1e}. In bfloat16 that would be about 0.1.")


if __name__ == "__main__":
    main()
