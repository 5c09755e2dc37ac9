"""The official clients, as programs in the sandbox, in training steps of a tiny model that likes to call a tool."""

import copy
import itertools
import json
import sys
from pathlib import Path

import pytest
from scripted import Scripted, call, play, tokenizer

from skyrl_agent import Task
from skyrl_agent.integrations.skyrl_train import AgentGenerator, train

pytestmark = pytest.mark.integrations

PROGRAM = {"name": "program", "files": str(Path(__file__).with_name("clients.py"))}
SANDBOX = {"environments": sys.prefix}


_REWARDS = itertools.count()


class Unequal(Task):
    def grade(self, runtime, row, submission):
        return next(_REWARDS)


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    """One of its tokens is a whole call. That and the end of the turn are likely after anything."""
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    (tokens := copy.deepcopy(tokenizer())).add_tokens([call("look")])
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = AutoModelForCausalLM.from_config(
        LlamaConfig(vocab_size=len(tokens), eos_token_id=tokens.eos_token_id, **sizes)
    )
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 0.2
        model.lm_head.weight[[tokens.eos_token_id, len(tokens) - 1], 0] = torch.tensor([1.05, 0.9])
    model.save_pretrained(folder := tmp_path_factory.mktemp("caller"))
    tokens.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("client", ["anthropic", "openai-agents"])
def test_a_client_uses_a_tool_streamed_and_not_and_trains_on_exact_tokens(client, caller, tmp_path, monkeypatch):
    played, generate = [], AgentGenerator.generate

    async def noting(self, batch):
        played.extend(trajectories := await generate(self, batch))
        return trajectories

    monkeypatch.setattr(AgentGenerator, "generate", noting)
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "Go."}))
    task = {
        "agent": PROGRAM | {"command": f'python "$SKYRL_FILES/clients.py" {client}'},
        "task": f"{__file__}:Unequal",
        "sandbox": SANDBOX,
        "data": {"train_data": str(tmp_path / "rows.jsonl")},
        "generator": {"model": caller, "n_samples_per_prompt": 2, "max_generate_length": 64},
        "trainer": {"output_dir": str(tmp_path / "run"), "train_batch_size": 1, "max_training_steps": 1},
    }
    [step] = train(task).metrics
    assert [(one.failure, one.ended_by) for one in played] == [(None, "done")] * 2
    assert step["policy/grad_norm"] > 0 and step["policy/logprob_gap"] < 1e-4
    for trajectory in played:
        contexts = [trajectory.context_ids(turn) for turn in range(len(trajectory.turns))]
        answered = [ids for ids in contexts if "dark" in tokenizer().decode(ids)]
        before = [ids + turn.reply.ids for ids, turn in zip(contexts, trajectory.turns, strict=True)]
        assert len(answered) >= 2 and all(any(ids[: len(one)] == one for one in before) for ids in answered)


async def test_an_invented_tool_ends_openai_agents_and_can_be_graded():
    agent = PROGRAM | {"command": 'python "$SKYRL_FILES/clients.py" openai-agents', "graded_exit_codes": "all"}
    result = await play({"agent": agent, "sandbox": SANDBOX}, sampler=Scripted(call("invented")))
    assert (result.outcome, result.reward, result.trajectory.masked) == ("wrong", 0, False)
    assert result.trajectory.metrics["exited_with_error"] == 1
