import math

import pytest
import tiny

from skyrl_gym.rollout import ChatFormat
from skyrl_train.error import TrainingError
from skyrl_train.generators.base import to_trajectories
from skyrl_train.methods.examples import paths_of
from skyrl_train.packing import TokenSequence

OUTPUT = {
    "prompt_token_ids": [[5, 6]],
    "response_ids": [[7, 8, 9, 10, 11]],
    "loss_masks": [[1, 1, 0, 1, 0]],
    "rewards": [2.0],
}


def convert(**changes):
    return to_trajectories(OUTPUT | changes, [[]], ChatFormat(tiny.tokenizer()))[0]


def test_each_run_of_the_mask_is_a_turn():
    trajectory = convert(rollout_logprobs=[[-1, -2, 0, -3, 0]], stop_reasons=["length"])
    assert paths_of(trajectory) == [TokenSequence([5, 6, 7, 8, 9, 10], [2, 3, 5])]
    assert [(turn.reply.logprobs, turn.reply.stop_reason, turn.reward) for turn in trajectory.turns] == [
        ([-1, -2], "stop", 0),
        ([-3], "length", 2),
    ]


def test_token_rewards_go_to_their_turns_and_none_is_lost():
    assert [turn.reward for turn in convert(rewards=[[0, 1, 0.5, 0, 4]]).turns] == [1.5, 4]
    masked = convert(loss_masks=[[0] * 5])
    assert masked.reward == 2 and paths_of(masked) == []


@pytest.mark.parametrize("reward", [math.nan, None, [0, 0, 0, 0, math.inf]])
def test_a_reward_that_is_no_number_is_a_failure(reward):
    assert convert(rewards=[reward]).failure.kind == "reward"


@pytest.mark.parametrize("change", [{"rewards": []}, {"loss_masks": None}, {"loss_masks": [[1]]}, {"rewards": [[1]]}])
def test_an_output_of_the_wrong_shape_is_refused(change):
    with pytest.raises(TrainingError, match="the generator's"):
        convert(**change)
