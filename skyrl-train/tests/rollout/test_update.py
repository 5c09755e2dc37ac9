"""From trajectories to the examples that the learner is given."""

import math

import pytest
import tiny
import torch

from skyrl_gym.data import Row
from skyrl_gym.rollout import ChatFormat, Context, Sample, Trajectory, Turn
from skyrl_train import load_config
from skyrl_train.config.generator import SamplingConfig
from skyrl_train.generators.base import BatchMetadata
from skyrl_train.learners.base import ForwardOutput
from skyrl_train.methods.examples import to_scored_episode
from skyrl_train.methods.logprob_check import LogprobGapCheck
from skyrl_train.methods.policy_update import PolicyUpdate
from skyrl_train.rollout.groups import GroupSource
from skyrl_train.rollout.metrics import rollout_metrics

CENTRED = "trainer.algorithm.grpo_norm_by_std=false"


class Recorder:
    """Scores every token alike, and keeps the mini-batches."""

    def __init__(self, score=-1.0):
        self.score, self.mini_batches = score, []

    def forward(self, examples, temperature):
        return ForwardOutput([torch.full((len(example),), self.score) for example in examples], 1, 0)

    def forward_backward(self, examples, objective):
        self.mini_batches.append(examples)
        self.objective = objective
        return self.forward(examples, 1.0)

    def optim_step(self, lr):
        return 0.0


def episode(*turns, stop_reason="stop", ended_by="done"):
    """Each turn is its reward and its length."""
    trajectory, kept = Trajectory(ended_by=ended_by), 0
    for index, (reward, length) in enumerate(turns):
        reply = Sample([7] * length, [-1.0] * length, [0] * length, stop_reason)
        trajectory.turns.append(Turn(Context([5], index - 1 if index else None, kept), reply, reward))
        kept += 1 + length
    return trajectory


def update(groups, *settings, reference=None, critic=None, score=-1.0):
    config, learner = load_config(settings), Recorder(score)
    episodes = [[to_scored_episode(trajectory, config) for trajectory in group] for group in groups]
    PolicyUpdate(config, learner, reference, critic, LogprobGapCheck(config.trainer.logprob_gap, float32=True))(
        episodes, 1, 1
    )
    return learner


def advantages(group, *settings, **parts):
    [examples] = update([group], *settings, **parts).mini_batches
    return [[round(value, 5) for value in example.advantages.tolist()] for example in examples]


@pytest.mark.parametrize("bad", [math.nan, math.inf])
async def test_an_episode_that_cannot_be_scored_is_left_out_and_counted(bad):
    class Generator:
        async def generate(self, input_batch):
            return [episode((reward, 1)) for reward in (1, bad, 0)]

    source = GroupSource(Generator(), ChatFormat(tiny.tokenizer()), [Row([], "e", {}, "")], SamplingConfig(), 3)
    [group], _ = await source.roll_out([0], 0, BatchMetadata(1, "train"))
    assert advantages(group.scored, CENTRED) == [[0.5], [-0.5]]
    assert rollout_metrics([group], ())["rollout/failed"] == 1


def test_an_episode_of_several_turns_counts_once_in_its_baseline_also_step_wise():
    group = [episode((0, 1), (0, 2), (1, 1)), episode((0, 1))]
    assert advantages(group, CENTRED) == [[0.5] * 4, [-0.5]]
    assert advantages(group, CENTRED, "generator.step_wise_trajectories=true") == [[0.5], [0.5, 0.5], [0.5], [-0.5]]


def test_per_turn_rewards():
    assert advantages([episode((0.25, 2), (1, 1))], "trainer.algorithm.preset=reinforce") == [[1.25, 1.25, 1]]


def test_episodes_that_were_cut():
    group = [episode((1, 2), stop_reason="length"), episode((0.5, 1))]
    assert advantages(group, CENTRED) == [[0.25, 0.25], [-0.25]]
    assert advantages(group, CENTRED, "generator.apply_overlong_filtering=true") == [[-0.25]]
    assert advantages(group, CENTRED, "generator.zero_reward_on_non_stop=true") == [[-0.25, -0.25], [0.25]]
    assert advantages([episode((1, 2), ended_by="max_sequence_length"), group[1]], CENTRED) == [[-0.25]]


def test_the_length_penalty_grows_over_the_buffer():
    settings = [
        "trainer.algorithm.overlong_buffer={len: 4, penalty_factor: 2}",
        "generator.sampling_params.max_generate_length=10",
    ]
    assert [to_scored_episode(episode((1, length)), load_config(settings)).reward for length in (6, 7, 10)] == [
        1,
        0.5,
        -1,
    ]


def test_kl_goes_into_the_reward_or_the_loss():
    settings = ["trainer.algorithm={preset: reinforce, kl_loss_coef: 0.5, kl_estimator_type: k1}"]
    group, reference = [episode((1, 2))], Recorder(-1.5)
    assert advantages(group, *settings, "trainer.algorithm.use_kl_in_reward=true", reference=reference) == [[0.5, 0.75]]
    learner = update([group], *settings, "trainer.algorithm.use_kl_loss=true", reference=reference)
    assert learner.objective.kl_coef == 0.5 and learner.mini_batches[0][0].advantages.tolist() == [1, 1]


def test_the_critic_gives_the_baseline_and_learns_the_return():
    critic = Recorder(0.25)
    assert advantages([episode((1, 2))], "trainer.algorithm.advantage_estimator=gae", critic=critic) == [[0.75, 0.75]]
    assert critic.mini_batches[0][0].value_targets.tolist() == [1, 1]


def test_the_correction_is_the_old_policy_over_the_sampler():
    settings = ["trainer.algorithm.off_policy_correction.tis_ratio_type=token", "trainer.logprob_gap.stop=1"]
    [[example, _]] = update([[episode((1, 1)), episode((0, 1))]], *settings, score=-0.5).mini_batches
    assert example.corrections.tolist() == pytest.approx([math.exp(0.5)])


def test_mini_batches_are_whole_groups_and_epochs_repeat_them():
    groups = [[episode((0, length)), episode((1, length))] for length in (1, 2, 3)]
    learner = update(groups, "trainer.policy_mini_batch_size=2", "trainer.update_epochs_per_batch=2")
    assert [[*map(len, examples)] for examples in learner.mini_batches] == [[1, 1, 2, 2], [3, 3]] * 2
