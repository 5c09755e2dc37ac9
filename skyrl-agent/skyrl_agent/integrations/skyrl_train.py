"""Training through skyrl-train, on its own learners or on a Tinker server."""

import json
import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from skyrl_agent.auto import AutoAgentRunner, token_policy
from skyrl_agent.config.reading import TaskSource, load_task
from skyrl_agent.config.schema import TaskFile
from skyrl_agent.episode.result import VERSION, changed_keys, read_versioned, write_whole
from skyrl_agent.integrations.backends import backend_of
from skyrl_agent.plan import Plan
from skyrl_gym.data import Row
from skyrl_gym.error import ConfigError
from skyrl_gym.rollout import Sampler, Trajectory
from skyrl_train import RunResult, SkyRLConfig, load_config
from skyrl_train.entrypoints.main_base import BasePPOExp
from skyrl_train.generators.base import GeneratorInput, GeneratorInterface

__all__ = ["AgentGenerator", "train"]

logger = logging.getLogger(__name__)

_DECIDING = {"agent", "task", "tools", "generator"}
_INCIDENTAL = {"generator": {"env_workers", "env_memory_gb"}}


class AgentGenerator(GeneratorInterface):
    """A skyrl-train generator that runs a task file's agent.

    It takes any number of batches at once, as asynchronous training gives them.
    """

    def __init__(self, task_yaml: TaskSource, config: SkyRLConfig, tokenizer: Any, engine: Sampler) -> None:
        plan = Plan(task_yaml)
        policy = token_policy(engine, tokenizer, plan.file.generator.retokenize_chat_history)
        policy = policy.with_template_kwargs(config.generator.chat_template_kwargs, config.generator.chat_template_date)
        self._runner = AutoAgentRunner(plan, policy, config.generator.max_sequence_length)

    async def generate(self, input_batch: GeneratorInput) -> list[Trajectory]:
        return await self._runner.run(input_batch)


def train(task_yaml: TaskSource, overrides: Iterable[str] = ()) -> RunResult:
    """Trains on a task file, as `skyrl-agent train` does. Calling it again resumes the run."""
    return run_training(load_task(task_yaml, overrides), workers=0)


def run_training(file: TaskFile, *, workers: int) -> RunResult:
    """Trains with this many worker processes for the task and the tools, unless the file says otherwise."""
    return _Experiment(file, file.generator.worker_count(workers)).run()


class _Experiment(BasePPOExp):
    def __init__(self, file: TaskFile, workers: int) -> None:
        if not file.data.train_data:
            raise ConfigError("the key 'data.train_data' is required for training")
        memory = json.dumps(file.generator.env_memory_gb)
        hosting = [f"generator.env_workers={workers}", f"generator.env_memory_gb={memory}"]
        super().__init__(load_config([*_settings(file), *hosting]))
        self._file = file
        # A resumed run notices a change in the code of the classes that its experiment holds.
        own = [choice for choice in (file.agent, file.task, *file.tools) if ":" in choice.name]
        self._classes = [choice.find("class", {}, file.folder) for choice in own]

    def get_train_dataset(self) -> Sequence[Row]:
        return self._rows("train_data")

    def get_eval_dataset(self) -> Sequence[Row]:
        return self._rows("val_data")

    def get_generator(self, cfg: SkyRLConfig, tokenizer: Any, inference_engine_client: Any) -> GeneratorInterface:
        if cfg.trainer.output_dir is not None:
            _note_task(self._file, Path(cfg.trainer.output_dir).expanduser() / "task.json")
        return AgentGenerator(self._file, cfg, tokenizer, inference_engine_client)

    def _rows(self, key: Literal["train_data", "val_data"]) -> list[Row]:
        return [replace(row, env_class=None) for row in Plan(self._file).rows(key)]  # the task grades them


def _note_task(file: TaskFile, path: Path) -> None:
    """Saves the task file's settings with the run, and warns if a resumed run has changed them.

    skyrl-train cannot notice that itself, because its config holds none of these keys.
    """
    ours = {"version": VERSION, **file.for_comparison(include=_DECIDING, exclude=_INCIDENTAL)}
    theirs = read_versioned(path) if path.exists() else ours
    if changed := changed_keys(ours, theirs):
        logger.warning("the run goes on with another %s than it had in %s", ", ".join(changed), path.parent)
    if changed or not path.exists():
        write_whole(path, json.dumps(ours, indent=2) + "\n")


def _settings(file: TaskFile) -> list[str]:
    """Translates a task file into skyrl-train's config overrides. A later override wins over an earlier one."""
    generator = file.generator
    keys = {
        "trainer.seed": generator.seed,
        "trainer.policy.model.path": file.model,
        "trainer": file.trainer,
        "data.train_data": file.data.train_data,
        "generator.n_samples_per_prompt": generator.n_samples_per_prompt,
        "generator.max_sequence_length": generator.max_sequence_length,
        "generator.chat_template_kwargs": generator.chat_template_kwargs,
        "generator.sampling_params": _sampling(file, training=True),
    }
    if file.data.val_data:
        keys["data.val_data"] = file.data.val_data
        keys["generator.eval_n_samples_per_prompt"] = generator.eval_n_samples_per_prompt
        keys["generator.eval_sampling_params"] = _sampling(file, training=False)
    written = [f"{key}={json.dumps(value, default=str, ensure_ascii=False)}" for key, value in keys.items()]
    return [*written, *backend_of(file).trainer_settings()]


def _sampling(file: TaskFile, *, training: bool) -> dict[str, Any]:
    params = file.generator.sampling(training=training)
    same = {name: getattr(params, name) for name in ("temperature", "top_p", "stop")}
    return {**same, "max_generate_length": params.max_tokens, "top_k": params.top_k or -1}
