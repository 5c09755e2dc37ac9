"""A proxy on loopback, and the fixtures that start it."""

import contextlib
from dataclasses import dataclass

import httpx
import pytest
from scripted import CHATML, Scripted, ids_of, tokenizer

from skyrl_agent import load_result
from skyrl_agent.auto import token_policy
from skyrl_agent.config.schema import GeneratorConfig
from skyrl_agent.proxy.server import serving
from skyrl_agent.proxy.standalone import Episodes
from skyrl_gym.chat import listen

TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}]
APART = [*ids_of("a", "b"), tokenizer().eos_token_id]  # encoding its text would give the one token "ab"


def user(text):
    return {"role": "user", "content": text}


def contexts(result):
    return [result.trajectory.context_ids(turn) for turn in range(len(result.trajectory.turns))]


@dataclass
class Proxy:
    url: str
    sampler: Scripted
    episodes: Episodes

    def openai(self, episode="one", key="any"):
        import openai

        return openai.AsyncOpenAI(base_url=f"{self.url}/{episode}/v1", api_key=key, max_retries=0)

    def anthropic(self, episode="one", key="any"):
        import anthropic  # here, since verl's environment has only this package's own dependencies

        return anthropic.AsyncAnthropic(base_url=f"{self.url}/{episode}", api_key=key, max_retries=0)

    async def ask(self, *messages, episode="one", key="any", **options):
        async with self.openai(episode, key) as client:
            answer = await client.chat.completions.create(model="any", messages=messages, **options)
            return [chunk async for chunk in answer] if options.get("stream") else answer.choices[0].message.to_dict()

    async def post(self, path, **options):
        async with httpx.AsyncClient(trust_env=False, timeout=120) as client:
            return await client.post(f"{self.url}/{path}", **options)

    def continued(self):
        """Whether each prompt began with the one before it."""
        seen = self.sampler.seen
        return all(later[: len(first)] == first for first, later in zip(seen, seen[1:], strict=False))


@pytest.fixture
async def start(tmp_path):
    async with contextlib.AsyncExitStack() as stack:

        async def started(*replies, key=None, template=CHATML, sampler=None, tokens=None, **limits):
            sampler, listener = sampler or Scripted(*replies), listen("127.0.0.1", 0, key)
            policy = token_policy(sampler, tokens or tokenizer(template), False)
            episodes = Episodes(policy, GeneratorConfig(**limits), "m", tmp_path)
            url = f"http://127.0.0.1:{listener.getsockname()[1]}/episodes"
            await stack.enter_async_context(serving(episodes.routes(key), listener))
            return Proxy(url, sampler, episodes)

        yield started


@pytest.fixture
def finish(tmp_path):
    async def saved(proxy, episode="one", **verdict):
        assert (await proxy.post(f"{episode}/finish", json=verdict or {"reward": 1})).status_code == 200
        return load_result(tmp_path / f"{episode}.json")

    return saved
