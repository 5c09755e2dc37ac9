"""A user's environment with a tool group, in a file outside the repository, trains through the command."""

import json
import re
import shlex
from pathlib import Path

import pytest

# It uses only the names that environments for public SkyRL use.
DOOR = """
from skyrl_gym.envs.base_text_env import BaseTextEnv, BaseTextEnvStepOutput
from skyrl_gym.tools.core import ToolGroup, tool


class Keyhole(ToolGroup):
    def __init__(self, letter):
        super().__init__(name="keyhole")
        self.letter = letter

    @tool
    def peek(self, times):
        return self.letter * times


class Door(BaseTextEnv):
    '''A question mark in the first reply shows the letter. The second reply must be that letter.'''

    def __init__(self, env_config, extras):
        super().__init__()
        self.max_turns, self.times = extras["max_turns"], env_config.times
        self.letter = extras["reward_spec"]["ground_truth"]
        self.init_tool_groups([Keyhole(self.letter)])

    def step(self, action):
        self.turns += 1
        if self.turns == self.max_turns:
            # The other letter costs what this one earns, so that always naming one of them does not pay.
            reward = 1.0 if action == self.letter else -1.0 if action in ("x", "y") else 0.0
            return BaseTextEnvStepOutput(observations=[], reward=reward, done=True, metadata={})
        if "?" not in action:
            return BaseTextEnvStepOutput(observations=[], reward=-2.0, done=True, metadata={})
        seen = {"role": "user", "content": self._execute_tool("keyhole", "peek", [self.times])}
        return BaseTextEnvStepOutput(observations=[seen], reward=0.0, done=False, metadata={})
"""


def metrics(folder):
    return [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]


@pytest.mark.slow
def test_a_model_learns_to_call_a_users_tool_and_to_use_its_result(command, arguments, write_rows, tmp_path):
    (tmp_path / "door.py").write_text(DOOR)
    rows = write_rows([{"prompt": "open", "reward_spec": {"ground_truth": letter}} for letter in "xy"])
    result = command(
        "rl",
        *arguments,
        *(f"data.{split}_data={rows}" for split in ("train", "val")),
        "environment.env_class=door.py:Door",
        "environment.skyrl_gym.Door.times=60",
        "generator.max_turns=2",
        "generator.n_samples_per_prompt=32",
        "generator.kv_cache_tokens=16384",
        "generator.sampling_params.max_generate_length=1",
        "trainer.policy.optimizer_config.lr=3e-3",
        "trainer.max_training_steps=80",
        cwd=tmp_path,
    )
    assert result.returncode == 0, result.stderr
    lines = metrics(tmp_path)
    assert lines[1]["environment/tool_calls"] < 0.2 and lines[-1]["environment/tool_calls"] > 0.9
    # The two rows have the same prompt, so only the tool's result can lift the score above a half.
    assert lines[0]["eval/all/avg_score"] <= 0.5 and lines[-1]["eval/all/avg_score"] == 1


def test_the_walk_through_runs_as_it_is_written(command, tiny_model, tmp_path):
    page = (Path(__file__).parents[2] / "docs/writing-environments.md").read_text()
    (tmp_path / "warehouse.py").write_text(re.search(r"```python\n(# warehouse.py.*?)```", page, re.DOTALL)[1])
    words = shlex.split(re.search(r"```bash\nskyrl-train (.*?)```", page, re.DOTALL)[1].replace("\\\n", ""))
    smaller = [f"trainer.policy.model.path={tiny_model()}", "trainer.max_training_steps=1", "trainer.device=cpu"]
    result = command(*words, *smaller, "generator.kv_cache_tokens=16384", "trainer.output_dir=run", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert metrics(tmp_path)[-1].items() >= {"rollout/failed": 0, "environment/tool_calls": 0}.items()
