"""The time that the proxy adds to a turn, with many episodes in flight.

    python benchmarks/proxy.py [--episodes 200] [--turns 30] [--seconds 2] [--api chat responses messages]

The sampler sleeps for `--seconds` and then writes a tool call. The added time is what the client waited, less that.
The clients are in a process of their own, and send their whole history with every request.
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median, quantiles
from typing import Any

from skyrl_agent.auto import token_policy
from skyrl_agent.config.schema import GeneratorConfig
from skyrl_agent.proxy.server import serving
from skyrl_agent.proxy.standalone import Episodes, collect_rarely
from skyrl_gym.chat import listen
from skyrl_gym.rollout import Sample, SamplingParams

type Json = dict[str, Any]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATHS = {"chat": "chat/completions", "responses": "responses", "messages": "messages"}
SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]}
SENTENCE = "the file has a test that fails when value is none so we read its source and look for return"


def words(count: int) -> str:
    return " ".join(random.choices(SENTENCE.split(), k=count))


class Sleeper:
    def __init__(self, tokenizer: Any, seconds: float) -> None:
        calls = (json.dumps({"name": "bash", "arguments": {"command": words(10)}}) for _ in range(100))
        texts = [f"{words(60)}<tool_call>{call}</tool_call><|im_end|>" for call in calls]
        self.replies = [json.dumps(tokenizer.encode(text)) for text in texts]  # as an engine sends them
        self.seconds, self.longest = seconds, 0

    async def sample(self, prompt_ids: list[int], params: SamplingParams) -> Sample:
        await asyncio.sleep(self.seconds)
        ids, self.longest = json.loads(random.choice(self.replies)), max(self.longest, len(prompt_ids))
        return Sample(ids, [-1.0] * len(ids), [0] * len(ids), "stop")


def request(api: str, history: list[Json]) -> Json:
    if api == "chat":
        return {
            "messages": history,
            "tools": [{"type": "function", "function": {"name": "bash", "parameters": SCHEMA}}],
        }
    if api == "responses":
        return {"input": history, "tools": [{"type": "function", "name": "bash", "parameters": SCHEMA}]}
    return {"messages": history, "max_tokens": 1024, "tools": [{"name": "bash", "input_schema": SCHEMA}]}


def answered(api: str, body: Json, result: str) -> list[Json]:
    """The reply, and the result of its call."""
    if api == "chat":
        said = body["choices"][0]["message"]
        return [said, {"role": "tool", "tool_call_id": said["tool_calls"][0]["id"], "content": result}]
    if api == "responses":
        output = {"type": "function_call_output", "call_id": body["output"][-1]["call_id"], "output": result}
        return [*body["output"], output]
    block = {"type": "tool_result", "tool_use_id": body["content"][-1]["id"], "content": result}
    return [{"role": "assistant", "content": body["content"]}, {"role": "user", "content": [block]}]


async def episode(api: str, port: int, number: int, options: argparse.Namespace) -> list[float]:
    """Plain sockets, since an HTTP library would add more to a turn than the proxy does."""
    await asyncio.sleep(random.uniform(0, options.seconds))
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    history, added = [{"role": "user", "content": words(1000)}], []
    for _ in range(options.turns):
        body = json.dumps({"model": "any", **request(api, history)}).encode()
        head = f"POST /episodes/{number}/v1/{PATHS[api]} HTTP/1.1\r\nhost: proxy\r\ncontent-length: {len(body)}\r\n\r\n"
        began = time.perf_counter()
        writer.write(head.encode() + body)
        head = (await reader.readuntil(b"\r\n\r\n")).decode()
        body = await reader.readexactly(int(re.findall(r"content-length: (\d+)", head)[0]))
        added.append(time.perf_counter() - began - options.seconds)
        if not head.startswith("HTTP/1.1 200"):
            raise RuntimeError(body.decode())
        history += answered(api, json.loads(body), words(300))
    writer.close()
    return added


def play(api: str, port: int, options: argparse.Namespace) -> list[list[float]]:
    async def together() -> list[list[float]]:
        return await asyncio.gather(*(episode(api, port, number, options) for number in range(options.episodes)))

    return asyncio.run(together())


async def measure(api: str, tokenizer: Any, options: argparse.Namespace) -> str:
    sampler, listener = Sleeper(tokenizer, options.seconds), listen("127.0.0.1", 0, None)
    limits = GeneratorConfig(max_turns=options.turns, max_sequence_length=2**20)
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        episodes = Episodes(token_policy(sampler, tokenizer, False), limits, MODEL, Path(folder))
        async with serving(episodes.routes(None), listener):
            began = time.process_time()
            played = await asyncio.wrap_future(pool.submit(play, api, listener.getsockname()[1], options))
            worked = time.process_time() - began
    added = [seconds for one in played for seconds in one]
    figures = median(added), quantiles(added, n=100)[-1], median(one[-1] for one in played), worked / len(added)
    return f"| {api} | {' | '.join(f'{1000 * one:.1f}' for one in figures)} | {sampler.longest:,} |"


def main() -> None:
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=200)
    parser.add_argument("--turns", type=int, default=30)
    parser.add_argument("--seconds", type=float, default=2.0)
    parser.add_argument("--api", nargs="+", choices=PATHS, default=list(PATHS))
    options, tokenizer = parser.parse_args(), AutoTokenizer.from_pretrained(MODEL)
    collect_rarely()  # as `skyrl-agent proxy` does
    print("| API | Median ms | 99th percentile | Median of the last turn | CPU ms a turn | Longest prompt |")
    for api in options.api:
        print(asyncio.run(measure(api, tokenizer, options)), flush=True)


if __name__ == "__main__":
    main()
