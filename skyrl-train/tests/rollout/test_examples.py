import tiny

from skyrl_gym.envs import EnvSpec
from skyrl_gym.envs.base_text_env import BaseTextEnv
from skyrl_gym.rollout import ChatFormat, Context, Sample, Trajectory, Turn, run_episode
from skyrl_train.methods.examples import paths_of
from skyrl_train.packing import TokenSequence


def turn(context, reply):
    return Turn(context, Sample(reply, [-1.0] * len(reply), [0] * len(reply), "stop"))


def test_the_mask_comes_from_lengths_when_padding_and_end_of_turn_are_one_id():
    assert paths_of(Trajectory([turn(Context([5, 2, 6]), [7, 2])])) == [TokenSequence([5, 2, 6, 7, 2], [3, 4])]


def test_a_turn_that_drops_history_is_a_branch_with_its_true_context():
    turns = [turn(Context([5, 6]), [7, 8, 2]), turn(Context([9], 0, 3), [10]), turn(Context([11], 1, 5), [12])]
    assert paths_of(Trajectory(turns)) == [
        TokenSequence([5, 6, 7, 8, 2], [2, 3, 4]),
        TokenSequence([5, 6, 7, 9, 10, 11, 12], [4, 6]),
    ]


async def test_two_turns_that_sample_three_and_two_tokens_train_exactly_five():
    class TwoTurns(BaseTextEnv):
        def step(self, action):
            self.turns += 1
            return {"observations": [{"role": "user", "content": "more"}], "reward": 0, "done": self.turns == 2}

    class Scripted:
        replies, seen = [[7, 8, tiny.EOS], [9, tiny.EOS]], []

        async def sample(self, prompt_ids, params):
            self.seen.append(list(prompt_ids))
            return turn(None, self.replies[len(self.seen) - 1]).reply

    sampler, prompt = Scripted(), [{"role": "user", "content": "go"}]
    env = EnvSpec("two", lambda **_: TwoTurns())
    [path] = paths_of(await run_episode(env, prompt, sampler=sampler, chat=ChatFormat(tiny.tokenizer())))
    assert [path.ids[target] for target in path.targets] == [7, 8, tiny.EOS, 9, tiny.EOS]
    assert [path.ids[: path.targets[0]], path.ids[: path.targets[3]]] == sampler.seen
