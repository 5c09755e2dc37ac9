"""The learning rate over a run."""

import math

from skyrl_train.config.trainer import OptimizerConfig


def learning_rate(config: OptimizerConfig, step: int, last_step: int) -> float:
    """The learning rate at a step. Steps count from 1, and none is wasted on a rate of zero."""
    if step <= config.num_warmup_steps:
        return config.lr * step / config.num_warmup_steps
    done = (step - 1 - config.num_warmup_steps) / (max(last_step, step) - config.num_warmup_steps)
    left = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[config.scheduler]
    return config.lr * (config.min_lr_ratio + (1 - config.min_lr_ratio) * left)
