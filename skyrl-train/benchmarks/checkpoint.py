"""What a checkpoint costs each of FSDP2's ranks, and how long a step waits for it. Linux only.

    torchrun --nproc-per-node 4 benchmarks/checkpoint.py [--layers 8] [--folder SHARED]

The model is a random Llama of width 1,024 with a vocabulary of 32,000. Memory is the rise in a rank's peak resident
size. The first save also warms the libraries up, and every save is shown.
"""

import argparse
import re
import shutil
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, LlamaConfig

from skyrl_train.config.placement import Parallelism
from skyrl_train.config.trainer import LoraConfig, OptimizerConfig
from skyrl_train.learners.base import Execution
from skyrl_train.learners.fsdp.loading import ShardedLoader
from skyrl_train.learners.torch_learner import TorchLearner
from skyrl_train.models.distributed import Ranks
from skyrl_train.models.loading import read_config


def counter(file, name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self", file).read_text())[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--saves", type=int, default=4)
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir()))
    given = parser.parse_args()
    dist.init_process_group("gloo")
    ranks = Ranks.world()
    folder = Path(ranks.first(tempfile.mkdtemp(dir=given.folder).encode() if ranks.rank == 0 else b"")[1].decode())
    if ranks.rank == 0:
        sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8, "vocab_size": 32_000}
        AutoModelForCausalLM.from_config(LlamaConfig(num_hidden_layers=given.layers, **sizes)).save_pretrained(folder)
    dist.barrier()
    loader = ShardedLoader(str(folder), read_config(str(folder)), Parallelism(), torch.device("cpu"), torch.float32)
    model, _, sharding = loader.trainable(LoraConfig(), seed=0)
    learner = TorchLearner(model, OptimizerConfig(), Execution(), sharding=sharding)
    for parameter in model.parameters():
        parameter.grad.to_local().normal_()
    learner.optim_step(1e-6)
    share = 12 * sum(parameter.numel() for parameter in model.parameters()) / ranks.count
    if ranks.rank == 0:
        print(f"{ranks.count} ranks, with an even share of {share / 1e6:.0f} MB. The most of any rank:")
        print("| Memory, in shares | Bytes written, in shares | The step waits | The write takes | Ratio |")
    for save in range(given.saves):
        dist.barrier()
        Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
        memory, written, started = counter("status", "VmRSS"), counter("io", "wchar"), time.perf_counter()
        writing = learner.save(folder / str(save), background=True)
        waited = time.perf_counter() - started
        writing.result()
        own = [1024 * (counter("status", "VmHWM") - memory) / share, (counter("io", "wchar") - written) / share]
        most = torch.tensor([*own, waited, time.perf_counter() - started - waited])
        dist.all_reduce(most, dist.ReduceOp.MAX)
        if ranks.rank == 0:
            print("| {:.2f} | {:.3f} | {:.2f} s | {:.2f} s | {:.2f} |".format(*most, most[2] / most[3]), flush=True)
    dist.barrier()
    if ranks.rank == 0:
        shutil.rmtree(folder)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
