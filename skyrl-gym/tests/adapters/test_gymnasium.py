import gymnasium
import hostile
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from scripted import PROMPT, play

import skyrl_gym
from skyrl_gym.adapters import to_gymnasium
from skyrl_gym.data import Row, read_rows
from skyrl_gym.envs import EnvSpec
from skyrl_gym.error import ConfigError
from skyrl_gym.pictures import read_picture
from skyrl_gym.rollout.env_session import EnvSession


@pytest.mark.filterwarnings("error")
def test_every_built_in_environment_passes_gymnasiums_checker(tmp_path):
    environments = hostile.environments(tmp_path)
    assert environments.keys() == skyrl_gym.registry.keys() - {"gymnasium", "openenv"}
    for env_id, arguments in environments.items():
        rows = [Row([{"role": "user", "content": text}], None, arguments["extras"], "row") for text in ("é?", "b?")]
        with to_gymnasium(env_id, rows, arguments["env_config"]) as env:
            check_env(env, skip_render_check=True)


def test_an_episode_terminates_and_then_needs_a_reset():
    rows = read_rows("generated:wordle:train:5")
    env = to_gymnasium("wordle", rows)
    observation, info = env.reset(options={"row": 3})
    assert observation.startswith("Guess my word.") and info["row"] == 3
    assert env.step("xxxxx")[1:4] == (0, False, False)
    *_, terminated, truncated, info = env.step(rows[3].extras["reward_spec"]["ground_truth"])
    assert (terminated, truncated, info["success"]) == (True, False, True)
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step("again")


async def test_an_async_environment_is_truncated_at_max_turns_inside_a_running_loop():
    class Endless(skyrl_gym.Env):
        def __init__(self, env_config, extras):
            self.reward = extras["reward"]

        async def step(self, action):
            return {"observations": PROMPT, "reward": self.reward, "done": False}

    env = to_gymnasium(EnvSpec("endless", Endless), [Row(PROMPT, None, {"max_turns": 2, "reward": 0.5}, "row")])
    env.reset()
    assert [env.step("x")[:4] for _ in range(2)] == [("Go.", 0.5, False, False), ("Go.", 0.5, False, True)]


class Repeat(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Text(6, charset="0123456789")

    def __init__(self, prize=1.0):
        self.prize = prize

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.number = str(self.np_random.integers(10**6))
        return self.number, {}

    def step(self, action):
        return self.number, self.prize if action == self.number else -0.25, action == self.number, False, {}


gymnasium.register("Repeat-v0", Repeat, max_episode_steps=3)


async def test_a_gymnasium_environment_is_ours():
    row = read_rows("generated:gymnasium:validation:1")[0]
    number, _ = Repeat().reset(seed=row.extras["seed"])
    arguments = {"prompt": row.prompt, "extras": row.extras, "env_config": {"id": "Repeat-v0", "kwargs": {"prize": 2}}}
    won = await play("gymnasium", "1", "words", f"So: <action>{number}</action>", **arguments)
    assert ([turn.reward for turn in won.turns], won.success) == ([-0.25, 0, 2], True)
    assert [won.messages[1]["content"], won.messages[5]["content"]] == [number, "That is not an action here."]
    truncated = await play("gymnasium", "1", "1", "1", **arguments)
    assert (truncated.reward, truncated.success) == (-0.75, False)


class Corridor(gymnasium.Env):
    """A white dot must get to the right end. It draws every frame into the same array."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 1}
    observation_space, action_space = gymnasium.spaces.Discrete(3), gymnasium.spaces.Discrete(2, start=1)

    def __init__(self, render_mode=None):
        self.render_mode, self.frame = render_mode, np.zeros((1, 3, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = 0
        return self.place, {}

    def step(self, action):
        self.place = max(self.place + (1 if action == 2 else -1), 0)
        return self.place, float(self.place == 2), self.place == 2, False, {}

    def render(self):
        self.frame[:], self.frame[0, self.place] = 0, 255
        return self.frame


gymnasium.register("Corridor-v0", Corridor)


async def test_one_that_renders_is_played_from_its_frames():
    def dot_in(message):
        frame, choices = message["content"]
        assert choices["text"] == "Actions: left, right"
        return np.asarray(read_picture(frame["image_url"]["url"]).pixels())[0, :, 0].argmax()

    settings = {"id": "Corridor-v0", "frames": True, "actions": ["left", "right"]}
    session = EnvSession(skyrl_gym.spec("gymnasium"), 60)
    messages, _ = await session.start(PROMPT, {"seed": 0}, settings)
    steps = [await session.step(action) for action in ("Right.", "up", "<action>right</action>")]
    await session.close()
    assert (dot_in(messages[-1]), dot_in(*steps[0].observations)) == (0, 1)
    assert steps[1].observations[0]["content"] == "That is not an action here."
    assert (steps[2].reward, steps[2].done, steps[2].success) == (1, True, True)
    with pytest.raises(ConfigError, match="has 2 actions"):
        skyrl_gym.spec("gymnasium").check_row(settings | {"actions": ["left"]}, {})


@pytest.mark.parametrize(("env_id", "message"), [("CartPole-v1", "must be text"), ("Absent-v0", "cannot make")])
def test_one_that_cannot_be_played_is_refused_at_load(env_id, message):
    with pytest.raises(ConfigError, match=message):
        skyrl_gym.spec("gymnasium").check_row({"id": env_id}, {})
