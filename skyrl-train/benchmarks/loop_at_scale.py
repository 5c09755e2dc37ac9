"""The loop's own time and traffic for one large step, beside an estimate of it on GPUs. It needs the `ray` extra.

    python benchmarks/loop_at_scale.py 8 64 512 [--plays] [--sync ipc] [--engine-gpus 8] [--episodes 8192]

It is a real synchronous run of GRPO with SmolLM2's tokenizer, but for three stand-ins:

- The ranks, a replica each, read their shares and answer with the sampler's logprobs. Their time is left out.
- The engines are one HTTP server in another process that answers at once.
- Environment workers have their episodes ready, pickled as Ray sends them. With `--plays` there are none, and the
  loop's own process plays every episode against the engines.
"""

import argparse
import asyncio
import collections
import contextlib
import functools
import json
import multiprocessing
import pickle
import resource
import socket
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from skyrl_gym.envs.base_text_env import BaseTextEnv
from skyrl_gym.rollout import Context, Sample, Trajectory, Turn
from skyrl_train import load_config, train
from skyrl_train.compute import finished, tune_allocator
from skyrl_train.entrypoints import training
from skyrl_train.learners.base import Execution, ForwardOutput
from skyrl_train.learners.dealer import Dealer
from skyrl_train.learners.passes import Passes
from skyrl_train.learners.remote import share_files, wire
from skyrl_train.learners.remote.client import RemoteLearner
from skyrl_train.methods.rl import Reinforcement
from skyrl_train.models.cost import Cost
from skyrl_train.placement.env_workers import packed
from skyrl_train.sequences import Packed
from skyrl_train.setup import engines
from skyrl_train.setup.run import Learners
from skyrl_train.trainer import Trainer

TOKENIZER, VOCABULARY = "HuggingFaceTB/SmolLM2-135M-Instruct", 49_152
GROUP, PROMPT, REPLY, WORKERS = 8, 1000, 7000, 64
# Qwen3-8B on H100s, which train at 40% of their peak and decode at 70% of their memory's bandwidth.
QWEN, WEIGHT_BYTES, KV_BYTES, TENSORS = Cost(6_945_767_424, 622_329_856, 36 * 2 * 4096), 16.4e9, 147_456, 399
FLOPS, BANDWIDTH, KV_ROOM = 0.4 * 989e12, 0.7 * 3.35e12, 55e9
BUDGET = functools.partial(Execution().budget, torch.device("cuda"))

figures = collections.Counter()


def gpu_seconds(ranks, episodes, engine_gpus):
    """Sampling and then training on the same GPUs, with no straggler, no weight sync and no other wait."""
    groups, length = episodes // GROUP, PROMPT + REPLY
    pairs = groups * PROMPT**2 // 2 + episodes * (length**2 - PROMPT**2) // 2
    training = 3 * QWEN.forward(groups * PROMPT + episodes * REPLY, episodes * REPLY, pairs) / (ranks * FLOPS)
    prefill = QWEN.forward(groups * PROMPT, 0, groups * PROMPT**2 // 2) / (ranks * FLOPS)
    cache = episodes / ranks * KV_BYTES * (PROMPT + REPLY / 2)  # that a GPU reads for each token of its replies
    decoding = REPLY * (cache + max(1, cache / KV_ROOM) * WEIGHT_BYTES / engine_gpus) / BANDWIDTH
    return training + prefill + decoding


def made_up(random, count):
    """Ids by Zipf's law, and their logprobs."""
    ids = (np.exp(random.uniform(0, np.log(VOCABULARY - 100), count)) + 99).astype(np.int32)
    return ids, -random.exponential(0.5, count).astype(np.float32)


class Anything(BaseTextEnv):
    never_blocks = True

    def __init__(self, env_config, extras):
        super().__init__()

    @classmethod
    def generate_rows(cls, split, count):
        return ({"prompt": f"{row}" + " word" * (PROMPT - 35)} for row in range(count))

    def step(self, action):
        return {"observations": [], "reward": np.random.random(), "done": True}


class Workers:
    """Stands in for the environment workers."""

    answers = []

    def __init__(self, *unused):
        pass

    @classmethod
    def prepare(cls, episodes):
        random, groups = np.random.default_rng(0), []
        for row in range(episodes // GROUP):
            context, group = Context(Packed.of([made_up(random, PROMPT)[0]], "i")), []
            for _ in range(GROUP):
                ids, logprobs = (Packed.of([each], each.dtype.char) for each in made_up(random, REPLY))
                turn = Turn(context, Sample(ids, logprobs, np.zeros(REPLY, np.int32), "stop"), random.random())
                messages = [{"role": "user", "content": f"{row}" + " word" * PROMPT}]
                messages.append({"role": "assistant", "content": random.bytes(2 * REPLY).hex()})
                group.append(packed(Trajectory([turn], messages)))
            groups.append(group)
            if len(groups) * GROUP * WORKERS >= episodes:
                cls.answers.append(pickle.dumps(sum(groups, []), 5))
                groups = []

    async def generate(self, batch):
        size = len(batch["prompts"]) // len(self.answers)
        for first in range(0, len(batch["prompts"]), size):
            part = {
                name: each[first : first + size] if isinstance(each, list) else each for name, each in batch.items()
            }
            figures["bytes out"] += len(pickle.dumps(part))
        figures["bytes in"] += sum(map(len, self.answers))
        return [each for answer in self.answers for each in pickle.loads(answer)]


class Ranks:
    """Stands in for the connection to the ranks."""

    def __init__(self, count):
        self.count, self.buckets, self.peak_memory_gb = count, 0, 0.0

    def check(self):
        pass

    def call(self, method, role, **fields):
        started = time.perf_counter()
        answer = getattr(self, method, lambda **unused: 1.0)(**fields)
        figures["stand-ins"] += time.perf_counter() - started
        return wire.Message({"answer": answer, "updates": 0}, {})

    def forward_backward(self, handout, objective):
        figures["bytes out"] += handout["offsets"][-1]
        figures["most bytes to a rank"] = int(np.diff(handout["offsets"]).max())
        for replica in range(self.count):
            started = time.perf_counter()
            share = share_files.read_share(handout, replica)
            totals, scores = wire.pack_pass(ForwardOutput([each.sampler_logprobs for each in share], 1, 1))
            share_files.write_scores(handout, replica, scores)
            if replica == 0:  # all ranks do this side by side
                Passes(None, QWEN, BUDGET)._pack(share)
                figures["a rank's own"] = time.perf_counter() - started
        figures["bytes in"] += sum(path.stat().st_size for path in Path(handout["folder"]).glob("scores-*"))
        return totals

    def send(self, order):
        if order["do"] == "open":
            self.buckets = self.all_buckets = -int(-WEIGHT_BYTES // order["reading"]["bucket_bytes"])
        if order["do"] == "next":
            count, self.buckets = (self.buckets > 0) * max(1, TENSORS // self.all_buckets), self.buckets - 1
            names = [f"model.layers.{at}.self_attn.q_proj.weight" for at in range(count)]
            return {
                "bucket": {"names": names, "dtypes": ["bfloat16"] * count, "shapes": [[4096] * 2] * count},
                "bytes": 0,
            }
        if order["do"] == "share":
            Path(order["folder"]).mkdir(parents=True)
            for rank in range(order["ranks"]):
                Path(order["folder"], f"{rank}.json").write_text(json.dumps({"handles": "x" * 1500}))
        return {"bytes": 0}


def serve_engines(listener):
    """Stands in for every engine, each under a path of its own."""
    ids, logprobs = made_up(np.random.default_rng(1), REPLY)
    reply = {"ids": ids.tolist(), "logprobs": logprobs.tolist(), "versions": [0] * REPLY, "stop_reason": "stop"}
    models = {"data": [{"id": TOKENIZER, "owned_by": "skyrl", "max_model_len": 2**14}]}
    answers = {b"/generate": json.dumps(reply | {"computed_tokens": REPLY}), b"/v1/models": json.dumps(models)}

    async def answer(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.IncompleteReadError):
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            await reader.readexactly(int(head.partition(b"content-length:")[2].partition(b"\r")[0] or 0))
            body = next((body for path, body in answers.items() if head.split()[1].endswith(path)), "{}").encode()
            writer.write(b"HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body))
            await writer.drain()

    async def serve():
        await (await asyncio.start_server(answer, sock=listener, backlog=2**14)).serve_forever()

    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    asyncio.run(serve())


def timed(owner, method, name):
    """Counts a method's time, less the stand-in ranks', from the first step on."""
    original = getattr(owner, method)

    @contextlib.contextmanager
    def timing():
        started, others = time.perf_counter(), figures["stand-ins"]
        figures["begun"] |= name == "step"
        yield
        figures[name] += figures["begun"] * (time.perf_counter() - started - (figures["stand-ins"] - others))

    async def awaited(*arguments, **options):
        with timing():
            return await original(*arguments, **options)

    def called(*arguments):
        with timing():
            return original(*arguments)

    return mock.patch.object(owner, method, awaited if asyncio.iscoroutinefunction(original) else called)


def measure(ranks, given, url):
    figures.clear()
    urls = ",".join(f"{url}/{engine}" for engine in range(max(1, ranks // given.engine_gpus)))
    settings = [
        f"trainer.policy.model.path={TOKENIZER}",
        f"environment.env_class={__name__}:Anything",
        "trainer.device=cpu",
    ]
    settings += [f"trainer.train_batch_size={given.episodes // GROUP}", f"generator.n_samples_per_prompt={GROUP}"]
    settings += [f"generator.remote_inference_engine_urls=[{urls}]", "generator.weight_sync_check=false"]
    settings += [f"generator.sampling_params.max_generate_length={REPLY}", "generator.env_workers=0"]
    settings += ["trainer.max_training_steps=1", "trainer.ckpt_interval=0", "trainer.max_prompt_length=1100"]
    settings += [f"generator.weight_sync_bucket_mb={given.bucket_mb}"]
    settings += [] if given.plays else [f"generator.generator_class={__name__}:Workers"]

    def start_learners(context, resources, folder, held):
        policy = RemoteLearner(connection := Ranks(ranks), "policy", Dealer(ranks, BUDGET, QWEN), folder)
        return lambda: Learners({"policy": policy}, torch.device("cpu"), [connection])

    with tempfile.TemporaryDirectory(dir=given.folder) as folder, contextlib.ExitStack() as patches:
        rows = Path(folder, "rows.jsonl")
        rows.write_text("".join(json.dumps(row) + "\n" for row in Anything.generate_rows("", given.episodes // GROUP)))
        for patch in (
            mock.patch.object(training, "start_learners", start_learners),
            mock.patch.object(engines, "sync_method", lambda *unused: given.sync),
            mock.patch.object(Reinforcement, "export", lambda *unused: None),
            mock.patch.object(Reinforcement, "save", lambda *unused, **more: [finished()]),
            timed(Trainer, "_take_step", "step"),
            timed(Reinforcement, "collect", "collect"),
            timed(Reinforcement, "update", "update"),
            timed(Reinforcement, "publish", "sync"),
            timed(Trainer, "_save", "episodes"),  # which waits for them
        ):
            patches.enter_context(patch)
        [line] = train(load_config([*settings, f"data.train_data={rows}", f"trainer.output_dir={folder}/run"])).metrics
        assert line["tokens/sampled"] == given.episodes * REPLY and line["policy/logprob_gap"] == 0, line
        kept = sum(path.stat().st_size for path in Path(folder, "run/episodes").iterdir())
    own, estimate = figures["step"] + figures["a rank's own"], gpu_seconds(ranks, given.episodes, given.engine_gpus)
    seconds = [figures[name] for name in ("collect", "update", "sync", "a rank's own")]
    cells = [ranks, *(f"{each:.1f} s" for each in (*seconds, own)), f"{estimate:.0f} s", f"{own / estimate:.1%}"]
    cells += [f"{figures[name] / 1e6:.0f} MB" for name in ("bytes in", "bytes out", "most bytes to a rank")]
    print("|", " | ".join(map(str, [*cells, f"{figures['episodes']:.0f} s, {kept / 1e6:.0f} MB"])), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ranks", type=int, nargs="+")
    parser.add_argument("--episodes", type=int, default=8192)
    parser.add_argument("--plays", action="store_true")
    parser.add_argument("--sync", choices=["disk", "ipc"], default="disk")
    parser.add_argument("--bucket-mb", type=int, default=256)
    parser.add_argument("--engine-gpus", type=int, default=1)
    parser.add_argument("--folder", type=Path, help="Where the run folder goes, such as on a shared disk")
    given, listener = parser.parse_args(), socket.create_server(("127.0.0.1", 0))
    server = multiprocessing.get_context("fork").Process(target=serve_engines, args=(listener,), daemon=True)
    server.start()
    tune_allocator()  # as the command does
    if not given.plays:
        Workers.prepare(given.episodes)
    columns = ["Ranks", "Collect", "Update", "Sync", "A rank's packing", "In all", "GPU step", "Share"]
    columns += ["Loop receives", "Loop sends", "A rank gets", "Episodes, in the background"]
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    for ranks in given.ranks:
        measure(ranks, given, f"http://127.0.0.1:{listener.getsockname()[1]}")
    held = sum(map(len, Workers.answers))
    print(f"peak memory, less the stand-in workers': {(resource.getrusage(0).ru_maxrss * 1024 - held) / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
