"""The commands in each recipe's README run, for one step, with a tiny model in SmolLM2's place."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import seeing
import tiny

import skyrl_train

EXAMPLES = Path(__file__).parents[1] / "examples"
COMMANDS = {"rl": skyrl_train.train, "sft": skyrl_train.sft}


@pytest.mark.parametrize(
    "recipe", ["reverse_text", "alphabet_sort", "wordle", "wiki_search", "distillation", "circles"]
)
def test_a_recipe(recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(EXAMPLES)
    tiny.save("HuggingFaceTB/SmolLM2-135M-Instruct", max_position_embeddings=4096)
    if recipe == "circles":
        seeing.save("HuggingFaceTB/SmolVLM-256M-Instruct", "idefics3")  # pragma: allowlist secret
    block = re.search(r"```bash\n(.*?)```", (EXAMPLES / recipe / "README.md").read_text(), re.DOTALL)[1]
    for program, command, *arguments in map(shlex.split, block.splitlines()):
        if program == "python":
            subprocess.run([sys.executable, command, *arguments], check=True)
            continue
        config = skyrl_train.load_config([*arguments, "trainer.max_training_steps=1", "trainer.train_batch_size=2"])
        few = tuple(re.sub(r":[12]00\b", ":4", source) for source in config.data.val_data)
        last = COMMANDS[command](config.model_copy(update={"data": config.data.model_copy(update={"val_data": few})}))
    line, env, episodes = (
        last.metrics[-1],
        config.environment.env_class.rpartition(":")[2],
        2 if recipe == "distillation" else 16,
    )
    assert line[f"episodes/{env}/scored"] == episodes and line[f"eval/{env.lower()}/failed"] == 0
