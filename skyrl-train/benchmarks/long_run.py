"""The memory of a run of many steps of long episodes. Run `python benchmarks/long_run.py [STEPS]`.

The loop, the learner and the tracker are real, on a tiny model. Each episode samples a few tokens, and its trajectory
is then given 100 messages of 400 characters, since sampling those would take hours.
"""

import json
import re
import sys
import tempfile
from pathlib import Path

from skyrl_gym.envs import reward_env
from skyrl_train import load_config
from skyrl_train.entrypoints.main_base import BasePPOExp
from skyrl_train.generators.skyrl_gym_generator import SkyRLGymGenerator

sys.path.append(str(Path(__file__).parents[1] / "tests"))

variety = reward_env(lambda reply: sum(map(ord, reply)) % 97 / 97)
RESIDENT = {}  # MB, by step


class LongEpisodes(SkyRLGymGenerator):
    async def generate(self, input_batch):
        step = input_batch["batch_metadata"].global_step
        RESIDENT[step] = int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6
        trajectories = await super().generate(input_batch)
        for trajectory in trajectories:
            trajectory.messages += [{"role": "user", "content": f"{step} {at} ".ljust(400, "x")} for at in range(100)]
        return trajectories


class Experiment(BasePPOExp):
    def get_generator(self, cfg, tokenizer, inference_engine_client):
        return LongEpisodes(cfg.generator, {}, inference_engine_client, tokenizer)


def main(steps):
    import tiny

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rows.jsonl").write_text("".join(json.dumps({"prompt": f"say {n}"}) + "\n" for n in range(100)))
        settings = {
            "data.train_data": f"{folder}/rows.jsonl",
            "environment.env_class": "__main__:variety",
            "trainer.policy.model.path": tiny.save(f"{folder}/model"),
            "trainer.output_dir": f"{folder}/run",
            "trainer.max_training_steps": steps,
            "trainer.train_batch_size": 1,
            "trainer.ckpt_interval": 100,
            "generator.n_samples_per_prompt": 2,
            "generator.sampling_params.max_generate_length": 2,
            "generator.kv_cache_tokens": 1024,
        }
        Experiment(load_config(f"{key}={value}" for key, value in settings.items())).run()
        print(f"samples.jsonl: {Path(folder, 'run/samples.jsonl').stat().st_size / 1e6:.0f} MB")
    shown = [steps * share // 20 for share in (1, 5, 10, 15, 20)]
    print("resident MB: " + ", ".join(f"{RESIDENT[step]:.0f} at step {step}" for step in shown))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 2000)
