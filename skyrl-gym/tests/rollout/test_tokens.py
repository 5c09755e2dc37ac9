"""A trained token is the id that was sampled, after exactly the ids that the sampler saw."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scripted import CHATML, DROPS_THINKING, PROMPT, ScriptedSampler, ids_of, play, tokenizer, truth

from skyrl_gym.envs.base_text_env import BaseTextEnv
from skyrl_gym.error import ConfigError
from skyrl_gym.rollout import ChatFormat, EpisodeLimits, SamplingParams

END = "<|im_end|>"


class Chatter(BaseTextEnv):
    def __init__(self, env_config, extras):
        super().__init__()
        self.max_turns, self.replacement = extras["max_turns"], env_config.get("replacement")

    def step(self, action):
        self.turns += 1
        done = self.turns == self.max_turns
        observations = [] if done else [{"role": "user", "content": f"Heard {len(action)}."}]
        return {"observations": observations, "reward": 1, "done": done, "postprocessed_action": self.replacement}


async def converse(*replies, template=CHATML, retokenize=False, end_ids=None, **arguments):
    sampler = ScriptedSampler(*replies)
    chat = ChatFormat(tokenizer(template), retokenize_chat_history=retokenize, end_ids=end_ids)
    trajectory = await play(Chatter, sampler=sampler, chat=chat, extras={"max_turns": len(replies)}, **arguments)
    assert trajectory.failure is None
    assert [trajectory.context_ids(turn) for turn in range(len(trajectory.turns))] == sampler.seen
    return trajectory, sampler


def rendering(messages, template=CHATML):
    return tokenizer(template).apply_chat_template(messages, add_generation_prompt=True, tokenize=False)


@pytest.mark.parametrize("retokenize", [False, True])
async def test_two_sampled_ids_are_not_merged(retokenize):
    assert tokenizer().encode("ab") == ids_of("ab")
    trajectory, sampler = await converse(ids_of("a", "b", END), "x", retokenize=retokenize)
    start = len(sampler.seen[0])
    assert sampler.seen[1][start : start + 3] == trajectory.turns[0].reply.ids == ids_of("a", "b", END)


async def test_turns_of_three_and_two_tokens_hold_five():
    trajectory, _ = await converse(ids_of("x", "y", END), ids_of("z", END))
    assert [turn.reply.ids for turn in trajectory.turns] == [ids_of("x", "y", END), ids_of("z", END)]


async def test_a_padding_id_in_the_prompt_and_the_reply_is_kept():
    trajectory, _ = await converse(ids_of("x", END))
    assert trajectory.context_ids(0).count(tokenizer().pad_token_id) == 2
    assert trajectory.turns[0].reply.ids[-1] == tokenizer().pad_token_id


async def test_appended_turns_decode_to_the_templates_rendering():
    trajectory, sampler = await converse("one", "two", "three")
    text = tokenizer().decode(sampler.seen[2])
    assert text == rendering(trajectory.messages[:-1])
    assert text.count("Be brief.") == 1
    assert f"one{END}\n<|im_start|>user" in text


async def test_a_reply_without_an_end_of_turn_gets_the_templates():
    trajectory, sampler = await converse(ids_of("<", "/", "a", ">"), "x", params=SamplingParams(stop=("</a>",)))
    assert trajectory.turns[0].reply.ids == ids_of("<", "/", "a", ">")
    assert tokenizer().decode(sampler.seen[1]) == rendering(trajectory.messages[:-1])


async def test_another_end_token_takes_the_templates_place_in_the_context_and_stays_out_of_the_action():
    trajectory, sampler = await converse(ids_of("x", "<|other_end|>"), "y", end_ids=ids_of("<|other_end|>"))
    assert trajectory.messages[1]["content"] == "x"
    assert "x<|other_end|>\n<|im_start|>user" in tokenizer().decode(sampler.seen[1])
    assert set(sampler.params[0].stop_token_ids) == set(ids_of(END, "<|other_end|>"))


async def test_dropped_thinking_makes_a_branch():
    trajectory, sampler = await converse("<think>hm</think>yes", "no", template=DROPS_THINKING, retokenize=True)
    assert tokenizer().decode(sampler.seen[1]) == rendering(trajectory.messages[:-1], DROPS_THINKING)
    assert "hm" not in tokenizer().decode(sampler.seen[1])
    assert trajectory.turns[1].context.kept == len(sampler.seen[0])


async def test_a_postprocessed_action_stands_for_the_reply_in_later_turns_only():
    trajectory, sampler = await converse("long-winded", "x", env_config={"replacement": "short"})
    assert tokenizer().decode(trajectory.turns[0].reply.ids) == f"long-winded{END}"
    assert f"assistant\nshort{END}" in tokenizer().decode(sampler.seen[1])


async def test_memory_is_linear_in_the_episode():
    trajectory, sampler = await converse(*["word"] * 30)
    stored = sum(len(turn.context.new_ids) + len(turn.reply.ids) for turn in trajectory.turns)
    assert stored == len(sampler.seen[-1]) + len(trajectory.turns[-1].reply.ids)


@given(st.lists(st.lists(st.integers(0, 256), max_size=6), min_size=1, max_size=4), st.booleans(), st.booleans())
def test_any_sampled_ids_reach_every_later_context(replies, ended, retokenize):
    """Random bytes are seldom valid UTF-8, so encoding their text again would give other ids."""
    replies = [reply + ids_of(END) if ended or not reply else reply for reply in replies]
    _, sampler = asyncio.run(converse(*replies, retokenize=retokenize))
    for before, reply, after in zip(sampler.seen, replies, sampler.seen[1:], strict=False):
        assert after[: len(before) + len(reply)] == before + reply


async def test_seeds_differ_by_turn_and_repeat_by_episode():
    seeds = []
    for seed in (1, 1, 2):
        _, sampler = await converse("x", "y", params=SamplingParams(seed=seed))
        seeds.append([params.seed for params in sampler.params])
    assert seeds[0] == seeds[1]
    assert len({*seeds[0], *seeds[2]}) == 4


async def test_each_limit_ends_the_episode_by_name():
    prompt = len(tokenizer().encode(rendering(PROMPT)))
    cut, _ = await converse("too long", "x", limits=EpisodeLimits(max_sequence_length=prompt + 3))
    assert (cut.ended_by, [len(turn.reply.ids) for turn in cut.turns]) == ("max_sequence_length", [3])
    full, _ = await converse("x", "y", limits=EpisodeLimits(max_input_length=prompt))
    assert (full.ended_by, len(full.turns)) == ("max_input_length", 1)
    refused = await play(Chatter, "x", limits=EpisodeLimits(max_input_length=prompt - 1))
    assert (refused.failure.kind, refused.turns) == ("prompt_too_long", [])


async def test_max_turns_ends_an_environment_that_ignores_it():
    class Endless(Chatter):
        def step(self, action):
            return {**super().step(action), "done": False}

    trajectory = await play(Endless, "x", "y", "z", limits=EpisodeLimits(max_turns=2))
    assert (trajectory.ended_by, trajectory.reward) == ("max_turns", 2)


async def test_a_template_that_refuses_is_a_failure():
    trajectory = await play(Chatter, "x", template="{{ raise_exception('roles must alternate') }}")
    assert trajectory.failure.kind == "template"
    assert "roles must alternate" in trajectory.failure.message


async def test_the_work_of_an_episode_is_in_proportion_to_its_turns(monkeypatch):
    rendered, render = [], ChatFormat.render
    monkeypatch.setattr(ChatFormat, "render", lambda *given: rendered.append(len(given[1])) or render(*given))
    await converse(*["word"] * 10)
    few, rendered[:] = sum(rendered), []
    trajectory, sampler = await converse(*["word"] * 200)
    assert sum(rendered) <= 25 * few
    assert tokenizer().decode(sampler.seen[-1]) == rendering(trajectory.messages[:-1])


@pytest.mark.parametrize("header", ["{{ m.role }} {{ loop.index }}", "{{ m.role }}{{ '!' if loop.index > 6 }}"])
async def test_a_template_that_counts_its_turns_gets_the_whole_history(header):
    template = CHATML.replace("{{ m.role }}", "{% if m.role == 'user' %}" + header + "{% else %}assistant{% endif %}:")
    template = template.replace("assistant\n{% endif", "assistant:\n{% endif")
    trajectory, sampler = await converse(*["word"] * 12, template=template)
    assert tokenizer().decode(sampler.seen[-1]) == rendering(trajectory.messages[:-1], template)


async def test_in_one_message_observations_follow_the_reply_directly():
    sampler = ScriptedSampler(ids_of("a", "b", END), ids_of("x"), "last")
    chat = ChatFormat(tokenizer()).in_one_message()
    trajectory = await play(Chatter, sampler=sampler, chat=chat, extras={"max_turns": 3})
    said = [*ids_of("a", "b"), *tokenizer().encode("Heard 2."), *ids_of("x"), *tokenizer().encode("Heard 1.")]
    assert sampler.seen[2] == tokenizer().encode(rendering(PROMPT)) + said
    assert [trajectory.context_ids(turn) for turn in range(3)] == sampler.seen
    assert trajectory.turns[0].reply.ids == ids_of("a", "b", END)  # the end is trained, though no later turn sees it
    with pytest.raises(ConfigError, match="retokenize_chat_history"):
        ChatFormat(tokenizer(), retokenize_chat_history=True).in_one_message()


async def test_in_one_message_thinking_goes_on_across_an_observation():
    sampler = ScriptedSampler("<think>Hm", "#### 42", "</think>#### 42")
    chat = ChatFormat(tokenizer()).in_one_message()
    trajectory = await play("gsm8k_multi_turn", sampler=sampler, chat=chat, extras=truth("42"))
    assert [turn.reward for turn in trajectory.turns] == [0, 0, 1]
