"""A real tokenizer that is built in memory, and samplers that say what they are told to."""

import asyncio
import functools
import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from skyrl_agent import AutoAgentRunner
from skyrl_agent.plan import Plan
from skyrl_gym.rollout import Sample

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WITH_TOOLS = "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}" + CHATML
ROW = {"question": "What is 6 times 7?", "answer": "42"}


@functools.cache
def tokenizer(template=CHATML):
    """Bytes, and the one merge "ab"."""
    vocabulary = {token: id for id, token in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"])}
    core = Tokenizer(models.BPE(vocabulary, [("a", "b")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", pad_token="<|im_end|>", chat_template=template
    )


def ids_of(*tokens):
    return tokenizer().convert_tokens_to_ids(list(tokens))


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


class Scripted:
    """Gives the replies in order, and then the last again. A reply is text, ids, or a function of the prompt's text."""

    def __init__(self, *replies):
        self.replies, self.seen, self.params = replies, [], []

    async def sample(self, prompt_ids, params):
        reply = self.replies[min(len(self.seen), len(self.replies) - 1)]
        self.seen.append(list(prompt_ids))
        self.params.append(params)
        reply = reply(tokenizer().decode(list(prompt_ids))) if callable(reply) else reply
        reply = await reply if hasattr(reply, "__await__") else reply
        if isinstance(reply, str):
            ends = [reply.index(stop) + len(stop) for stop in params.stop if stop in reply]
            reply = tokenizer().encode(reply[: min(ends)] if ends else reply + "<|im_end|>")
        ids = reply[: params.max_tokens]
        return Sample(ids, [-1.0] * len(ids), [0] * len(ids), "stop" if ids == reply else "length")


class Streaming(Scripted):
    """Gives out a token at a time. After its first `pause` tokens it waits until `go_on` is set."""

    def __init__(self, *replies, pause=None):
        super().__init__(*replies)
        self.pause, self.go_on = pause, asyncio.Event()

    async def sample_in_parts(self, prompt_ids, params, on_part):
        sample = await self.sample(prompt_ids, params)
        for at, token in enumerate(sample.ids):
            await (self.go_on.wait() if at == self.pause else asyncio.sleep(0))
            on_part(Sample([token], [-1.0], [0], sample.stop_reason))
        return sample


async def play(task, *replies, row=ROW, sampler=None, template=CHATML):
    """The result of one episode of a task file, given as a dict."""
    runner = AutoAgentRunner.from_task(task, sampler or Scripted(*replies), tokenizer(template))
    return await runner.play(Plan(task).row(row, "the test"))


def observations(result):
    messages = result.trajectory.messages
    first = next(at for at, message in enumerate(messages) if message["role"] == "assistant")
    return [message["content"] for message in messages[first:] if message["role"] != "assistant"]
