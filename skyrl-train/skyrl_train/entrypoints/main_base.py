"""Public SkyRL's entry point: `python -m skyrl_train.entrypoints.main_base key=value ...`, and `BasePPOExp`."""

if __name__ == "__main__":  # before the imports below start a thread
    from skyrl_train.compute import tune_allocator

    tune_allocator()

import functools
import logging
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from skyrl_gym import spec
from skyrl_gym.data import Row, read_rows
from skyrl_gym.error import DataError
from skyrl_train.config import SkyRLConfig, load_config
from skyrl_train.dataset.prompts import Prompts, unused_env_configs
from skyrl_train.dataset.rows import Rows
from skyrl_train.entrypoints.api import dry_run, run_plan
from skyrl_train.entrypoints.result import RunResult
from skyrl_train.entrypoints.terminal import as_command, print_training
from skyrl_train.generators.base import GeneratorInterface
from skyrl_train.setup.plan import Plan, Settings, checked_config, default_generator, required

__all__ = ["BasePPOExp"]

logger = logging.getLogger("skyrl_train.entrypoints.main_base")  # __name__ may be __main__


class BasePPOExp:
    """Runs `train` as a class with methods to override, as in public SkyRL.

    Launch scripts set many keys that have no effect, so here those only get a notice.
    """

    def __init__(self, cfg: Settings) -> None:
        self.cfg = checked_config("rl", cfg, refuse=False)

    @functools.cached_property
    def tokenizer(self) -> Any:
        from skyrl_train.setup.context import open_context

        return open_context(self.cfg).chat.tokenizer

    def get_train_dataset(self) -> Sequence[Any]:
        """The rows to train on.

        Each item is a `Row`, a dict of columns, or a tuple `(prompt, env_class, extras, uid)`.
        """
        return Rows([read_rows(name, self.cfg.data.columns) for name in required(self.cfg, "train_data")])

    def get_eval_dataset(self) -> Sequence[Any] | None:
        return Rows([read_rows(name, self.cfg.data.columns) for name in self.cfg.data.val_data])

    def get_generator(self, cfg: SkyRLConfig, tokenizer: Any, inference_engine_client: Any) -> GeneratorInterface:
        return default_generator(cfg, tokenizer, inference_engine_client)

    def run(self) -> RunResult:
        return run_plan(self._plan())

    def _plan(self) -> Plan[Prompts]:
        own_generator = type(self).get_generator is not BasePPOExp.get_generator
        training, validation = (
            Prompts([_as_rows(items, name)], self.cfg, own_generator=own_generator)
            for name, items in (
                ("get_train_dataset", self.get_train_dataset()),
                ("get_eval_dataset", self.get_eval_dataset()),
            )
        )
        if not len(training):
            raise DataError("get_train_dataset gave no rows")
        if unused := unused_env_configs(self.cfg, training, validation):
            logger.warning("%s", unused)
        return Plan("rl", self.cfg, training, validation, self.get_generator)


def _as_rows(items: Any, method: str) -> Sequence[Row]:
    if isinstance(items, Rows):
        return items
    return [_as_row(items[at], f"{method}, item {at}") for at in range(0 if items is None else len(items))]


def _as_row(item: Any, origin: str) -> Row:
    if isinstance(item, Row):
        return item
    if isinstance(item, Mapping) and "prompt" in item:
        extras = {name: value for name, value in item.items() if name not in ("prompt", "env_class")}
        item = (item["prompt"], item.get("env_class"), extras)
    if not isinstance(item, tuple) or len(item) not in (3, 4):
        raise DataError(f"{origin}: give a Row, a dict with a 'prompt', or a tuple (prompt, env_class, extras, uid)")
    prompt = [{"role": "user", "content": item[0]}] if isinstance(item[0], str) else list(item[0])
    if not prompt or not all(isinstance(message, dict) and "role" in message for message in prompt):
        raise DataError(f"{origin}: the prompt must be text, or messages with a 'role' and a 'content'")
    return Row(prompt, item[1] and spec(item[1]).id, dict(item[2] or {}), origin)


def main(arguments: Sequence[str]) -> None:
    if not arguments or "--help" in arguments:
        print("usage: python -m skyrl_train.entrypoints.main_base [--dry-run] [@ FILE]... [KEY=VALUE]...")
        return
    with as_command():
        experiment = BasePPOExp(load_config(word for word in arguments if word != "--dry-run"))
        plan = replace(experiment._plan(), shares_state=False)
        if "--dry-run" in arguments:
            dry_run(plan)
        else:
            print_training(run_plan(plan))


if __name__ == "__main__":
    main(sys.argv[1:])
