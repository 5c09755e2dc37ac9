"""The commands in each recipe's README run, for one step, with a tiny model in SmolLM2's place."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

import skyrl_train

EXAMPLES = Path(__file__).parents[1] / "examples"
COMMANDS = {"rl": skyrl_train.train, "sft": skyrl_train.sft}


@pytest.mark.parametrize("recipe", ["reverse_text", "alphabet_sort", "wordle", "wiki_search"])
def test_a_recipe(recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(EXAMPLES)
    tiny.save("HuggingFaceTB/SmolLM2-135M-Instruct", max_position_embeddings=4096)
    block = re.search(r"```bash\n(.*?)```", (EXAMPLES / recipe / "README.md").read_text(), re.DOTALL)[1]
    for program, command, *arguments in map(shlex.split, block.splitlines()):
        if program == "python":
            subprocess.run([sys.executable, command, *arguments], check=True)
            continue
        config = skyrl_train.load_config([*arguments, "trainer.max_training_steps=1", "trainer.train_batch_size=2"])
        few = tuple(source.replace(":100:", ":4:") for source in config.data.val_data)
        last = COMMANDS[command](config.model_copy(update={"data": config.data.model_copy(update={"val_data": few})}))
    assert last.metrics[-1][f"episodes/{recipe}/scored"] == 16 and last.metrics[-1][f"eval/{recipe}/failed"] == 0
