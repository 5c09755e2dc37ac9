"""Low-rank adapters, through peft."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from skyrl_train.config.trainer import LoraConfig
from skyrl_train.error import ConfigError


def adapted_layers(model: Any, config: LoraConfig) -> dict[str, nn.Linear]:
    """The linear layers that get an adapter, by name. An MoE is adapted in its attention alone."""
    within = ".self_attn." if model.config.model_type == "qwen3_moe" else ".layers."
    layers = {name: layer for name, layer in model.named_modules() if within in name and isinstance(layer, nn.Linear)}
    kinds = sorted({name.rpartition(".")[2] for name in layers})
    if unknown := set(config.target_modules) - set(kinds):
        raise ConfigError(
            f"lora.target_modules: no layer '{min(unknown)}' can be adapted; there are {', '.join(kinds)}"
        )
    return {
        name: layer for name, layer in layers.items() if name.rpartition(".")[2] in (config.target_modules or kinds)
    }


def add_adapter(model: Any, config: LoraConfig, seed: int) -> Any:
    """Adds a LoRA adapter to `model` in place, and returns peft's wrapper around it."""
    import peft  # slow to import

    kinds = sorted({name.rpartition(".")[2] for name in adapted_layers(model, config)})
    alpha: Any = config.alpha or config.rank  # peft's annotation says int, and it only divides by the rank
    settings = peft.LoraConfig(r=config.rank, lora_alpha=alpha, target_modules=kinds, task_type="CAUSAL_LM")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return peft.get_peft_model(model, settings)


def add_adapter_to_skeleton(model: Any, config: LoraConfig, seed: int) -> Any:
    """Adds an adapter to a model that has no weights yet, with the values that it would get in one process.

    peft puts an adapter where its layer's weight is, so each layer has one number in host memory for a while.
    """
    layers = adapted_layers(model, config).values()
    for layer in layers:
        layer.weight = nn.Parameter(torch.zeros(()).expand(layer.weight.shape))
    adapter = add_adapter(model, config, seed)
    for layer in layers:
        layer.weight = nn.Parameter(torch.empty(layer.weight.shape, device="meta"), requires_grad=False)
    return adapter


def base_name(name: str) -> str:
    """A parameter's name before an adapter was put around its layer."""
    return name.replace(".base_layer.", ".")


def adapter_off(model: Any) -> AbstractContextManager[None]:
    """Turns the adapter off within a block, by scaling it to zero.

    peft's `disable_adapter` also freezes the adapter, and FSDP would take that for good on its first pass.
    """
    from peft.helpers import rescale_adapter_scale

    return rescale_adapter_scale(model, 0.0)


class MergedWeights(Mapping[str, Tensor]):
    """A model's weights with its adapters merged in, so that a plain model computes the same.

    Each is merged when it is asked for.
    """

    def __init__(self, model: Any, read: Callable[[str], Tensor]) -> None:
        """`read` gives a whole parameter of `model` by its name."""
        names = [name for name, _ in model.named_parameters(remove_duplicate=False) if ".lora_" not in name]
        self._base, self._read = {base_name(name): name for name in names}, read
        self._scales = {
            name: each.scaling["default"] for name, each in model.named_modules() if hasattr(each, "lora_A")
        }

    def __getitem__(self, name: str) -> Tensor:
        base, layer = self._read(self._base[name]), name.removesuffix(".weight")
        if layer not in self._scales:
            return base
        down, up = (self._read(f"{layer}.lora_{half}.default.weight") for half in "AB")
        return (up @ down).mul_(self._scales[layer]).add_(base)

    def __contains__(self, name: object) -> bool:
        return name in self._base

    def __iter__(self) -> Iterator[str]:
        return iter(self._base)

    def __len__(self) -> int:
        return len(self._base)
