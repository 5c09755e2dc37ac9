"""An agent that reads a long document in chunks and keeps only a running summary (Yu et al. 2025, "MemAgent")."""

import bisect
from collections.abc import Callable, Iterator
from typing import ClassVar

from skyrl_agent.agents.base import Agent
from skyrl_agent.config.section import Count
from skyrl_agent.episode.episode import Cut, Episode
from skyrl_agent.episode.policy import Prompt
from skyrl_agent.runtime import Runtime
from skyrl_agent.tasks.base import Assignment
from skyrl_gym.error import ConfigError
from skyrl_gym.tags import after_thinking

USUAL_CHUNK_TOKENS = 5000
_SLACK = 16  # tokens: texts may be tokenized differently once they are joined
_MOST_CHARACTERS_A_TOKEN = 12

READING = (
    "Text:\n{chunk}\n\nYour notes so far:\n{memory}\n\nQuestion: {question}\n\n"
    "Write your notes anew. Keep what helps to answer the question, and add what the text says about it."
)
ANSWERING = "Your notes:\n{memory}\n\nQuestion: {question}\n\n{instruction}"


class MemAgent(Agent):
    """Answers a question about a long document by rewriting its notes after each chunk.

    Each turn has a context of its own, and all share one trajectory and its reward.
    """

    usual_max_turns: ClassVar[int | None] = None  # the document's length bounds them
    takes_tools: ClassVar[bool] = False

    system_prompt: str = "You read a long document piece by piece, and remember only your notes."
    chunk_tokens: Count | None = None  # unset: what fits in the context
    memory_tokens: Count | None = None  # unset: as many as a reply may have

    async def run(self, episode: Episode, assignment: Assignment, runtime: Runtime) -> str:
        if assignment.document is None:
            raise ConfigError("memagent needs a task with a document; set task.name to memagent")
        memory, question = "(none yet)", assignment.question
        for chunk in chunks(assignment.document, self._chunk_tokens(episode, question), episode.policy.count_tokens):
            prompt = self._prompt(episode, READING.format(chunk=chunk, memory=memory, question=question))
            reply = await episode.ask(prompt, max_tokens=self.memory_tokens, answers=False)
            memory = after_thinking(reply.text).strip() or memory  # it may have been cut off while it was thinking
        last = ANSWERING.format(memory=memory, question=question, instruction=assignment.instruction)
        reply = await episode.ask(self._prompt(episode, last.strip()))
        if reply.cut_off:
            raise Cut("max_tokens", "generator.max_generate_length")
        return reply.text

    def _prompt(self, episode: Episode, text: str) -> Prompt:
        return episode.start([{"role": "system", "content": self.system_prompt}, {"role": "user", "content": text}])

    def _chunk_tokens(self, episode: Episode, question: str) -> int:
        if (context := episode.limits.max_sequence_length) is None:
            return self.chunk_tokens or USUAL_CHUNK_TOKENS
        memory = min(self.memory_tokens or episode.params.max_tokens, episode.params.max_tokens)
        frame = len(self._prompt(episode, READING.format(chunk="", memory="(none yet)", question=question)))
        room = context - frame - 2 * memory - _SLACK
        if room < (self.chunk_tokens or 1):
            raise ConfigError(
                f"a context of {context} tokens leaves {room} for a chunk, beside the question and the old and new "
                "notes; lower agent.chunk_tokens or agent.memory_tokens"
            )
        return self.chunk_tokens or min(room, USUAL_CHUNK_TOKENS)


def chunks(text: str, tokens: int, count: Callable[[str], int]) -> Iterator[str]:
    """Splits `text` into chunks of at most `tokens` tokens, which add up to the whole text.

    A chunk ends at the end of a line, a sentence or a word, if its last quarter has one.
    """
    start = 0
    while start < len(text):
        window = text[start : start + tokens * _MOST_CHARACTERS_A_TOKEN]
        size = max(1, bisect.bisect(range(1, len(window) + 1), tokens, key=lambda end: count(window[:end])))
        if start + size < len(text):
            ends = (window.rfind(mark, size * 3 // 4, size) + len(mark.rstrip(" ")) for mark in ("\n", ". ", " "))
            size = next((end for end in ends if end > size * 3 // 4), size)
        yield window[:size]
        start += size
