"""How large a run's models are, from their configs alone."""

import functools

from skyrl_train.assembly.parts import Parts
from skyrl_train.assembly.roles import has_critic
from skyrl_train.config.trainer import LoraConfig
from skyrl_train.models.loading import ModelSource, skeleton
from skyrl_train.models.lora import adapted_layers


@functools.lru_cache(maxsize=8)  # fitting a run to its GPUs asks dozens of times
def parameters(source: ModelSource, lora: LoraConfig) -> tuple[int, int]:
    """All of them, and those that are trained."""
    model = skeleton(source.config)
    weights = sum(parameter.numel() for parameter in model.parameters())
    adapters = sum(lora.rank * sum(layer.weight.shape) for layer in adapted_layers(model, lora).values())
    return weights + adapters, adapters or weights


def checkpoint_bytes(parts: Parts, command: str) -> int:
    """A trained weight and its two moments, in float32."""
    trainer = parts.config.trainer
    if trainer.strategy == "tinker":
        return 0
    trained = parameters(parts.model, trainer.policy.model.lora)[1]
    if has_critic(parts.config, command):
        trained += parameters(parts.source("critic"), trainer.critic.model.lora)[1]
    return 12 * trained
