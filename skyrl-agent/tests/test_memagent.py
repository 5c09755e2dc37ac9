import random
import re

import pytest
from scripted import Scripted, play

from skyrl_agent.agents.memagent import chunks
from skyrl_gym.error import DataError

FILLER = "The grass is green. The sky is blue.\n" * 120
ROW = {"question": "What is the code?", "context": f"{FILLER}The code is 7341.\n{FILLER}", "answer": "7341"}
TASK = {"task": "memagent", "generator": {"max_sequence_length": 800, "max_generate_length": 40}}


def reader(prompt):
    """It knows only what this one context shows."""
    found = re.search(r"code is (\d+)", prompt)
    if "Text:" in prompt:
        return f"The code is {found[1]}" if found else "Nothing yet."
    return f"<answer>{found[1] if found else 'unknown'}</answer>"


async def test_a_fact_crosses_a_document_ten_times_the_context_in_the_notes_alone():
    result = await play(TASK, sampler=(sampler := Scripted(reader)), row=ROW)
    turns = result.trajectory.turns
    assert len(ROW["context"]) > 10 * 800 and result.outcome == "solved"
    assert max(len(turn.context) + len(turn.reply.ids) for turn in turns) <= 800
    assert [result.trajectory.context_ids(turn) for turn in range(len(turns))] == sampler.seen
    texts = [message["content"] for message in result.trajectory.messages if message["role"] == "user"]
    assert (
        "".join(text.removeprefix("Text:\n").partition("\n\nYour notes so far")[0] for text in texts[:-1])
        == ROW["context"]
    )


@pytest.mark.parametrize("seed", range(20))
def test_chunks_add_up_to_the_text_and_fit(seed):
    draw = random.Random(seed)
    text, size = "".join(draw.choices(["a", "語", " ", ". ", "\n", "x" * 50], k=300)), draw.randint(3, 200)
    pieces = list(chunks(text, size, lambda piece: len(piece.encode())))
    assert "".join(pieces) == text and all(0 < len(piece.encode()) <= size for piece in pieces)


async def test_notes_are_no_answer_when_the_episode_is_cut():
    task = {**TASK, "generator": {**TASK["generator"], "max_turns": 2}}
    result = await play(task, "<answer>7341</answer>", row=ROW)
    assert (result.outcome, result.reward) == ("cut", 0)


async def test_what_cannot_work_is_named():
    result = await play({**TASK, "agent": {"chunk_tokens": 700}}, row=ROW)
    assert "lower agent.chunk_tokens" in result.trajectory.failure.message
    with pytest.raises(DataError, match="'document' or 'context'"):
        await play(TASK)
