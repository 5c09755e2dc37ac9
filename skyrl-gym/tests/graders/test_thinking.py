"""What a model writes while it thinks is no answer and no tool call."""

import pytest
from scripted import CHATML, ScriptedSampler, play, reward, tokenizer, truth

from skyrl_gym.envs.base_text_env import BaseTextEnv
from skyrl_gym.tags import after_thinking
from skyrl_gym.tools import parse_tool_calls

OPENS_THINKING = CHATML.replace("assistant\n{% endif", "assistant\n<think>\n{% endif")
RIGHT = {  # by environment: a ground truth, its answer, and the reward of no answer
    "aime": ("42", r"\boxed{42}", -1),
    "gsm8k": ("42", "#### 42\n", 0),
    "gsm8k_multi_turn": ("42", "#### 42\n", 0),
    "smallest_number": ("42", "42", 0),
    "reverse_text": ("cba", "<answer>cba</answer>", 0),
    "wordle": ("cat", "<guess>cat</guess>", 0),
    "wiki_search": ("Rome", "<answer>Rome</answer>", 0),
    "lcb": ([{"input": "", "output": "1"}], "\n```python\nprint(1)\n```\n", 0),
}
ONLY_THOUGHT = (
    "<think>Is it {}? No, let me",
    "Well. <think>Is it {}? No, let me",
    "<think>{}? No.</think>It is 17.",
    "{}? No.</think>It is 17.",
    "<think>Hm.</think><think>Is it {}? No, let me",
    "[THINK]Is it {}? No, let me",
    "<|channel>thought\nIs it {}? No, let me",
    "<|channel|>analysis<|message|>Is it {}? No, let me",
)


@pytest.mark.parametrize("env", RIGHT)
def test_an_answer_counts_only_after_the_thinking(env):
    gold, answer, nothing = RIGHT[env]
    assert reward(env, gold, f"<think>Is it 17? No.</think>{answer}") == 1
    assert [reward(env, gold, form.format(answer)) for form in ONLY_THOUGHT] == [nothing] * len(ONLY_THOUGHT)


@pytest.mark.parametrize("form", ONLY_THOUGHT)
def test_a_call_inside_thinking_is_none(form):
    assert parse_tool_calls(form.format('<tool_call>{"name": "f", "arguments": {}}</tool_call>')) == []


def test_a_mark_in_quotes_opens_no_thinking():
    call = '<tool_call>{"name": "grep", "arguments": {"text": "<think>"}}</tool_call>'
    assert after_thinking(call) == call and parse_tool_calls(call)[0].arguments == {"text": "<think>"}


@pytest.mark.parametrize(("reply", "score"), [(r"Is it \boxed{42}? No, let me", -1), (r"Yes.</think>\boxed{42}", 1)])
async def test_the_prompt_may_have_opened_the_thinking(reply, score):
    trajectory = await play("aime", reply, template=OPENS_THINKING, extras=truth("42"))
    assert (trajectory.reward, trajectory.messages[-1]["content"]) == (score, reply)


async def test_each_turn_is_read_by_its_own_prompt_and_the_added_mark_stays_out_of_the_context():
    class Echo(BaseTextEnv):
        def __init__(self, env_config, extras):
            super().__init__()

        def step(self, action):
            actions.append(action)
            observations = [{"role": "user", "content": "think" if len(actions) == 2 else "answer"}]
            return {
                "observations": observations,
                "reward": 0,
                "done": len(actions) == 3,
                "postprocessed_action": action,
            }

    actions, sampler = [], ScriptedSampler("one", "two", "three")
    template = CHATML + "{% if messages[-1].content != 'answer' %}<think>\n{% endif %}"
    await play(Echo, template=template, sampler=sampler)
    assert actions == ["<think>\none", "two", "<think>\nthree"]
    assert tokenizer().decode(sampler.seen[-1]).count("<think>") == 2
