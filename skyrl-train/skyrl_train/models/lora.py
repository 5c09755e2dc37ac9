"""Low-rank adapters, through peft."""

import importlib
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from skyrl_train.config.trainer import LoraConfig
from skyrl_train.error import ConfigError
from skyrl_train.models.anatomy import blocks, mixture_in, router_of, shape_of, text_weights
from skyrl_train.models.loading import import_bitsandbytes

EXPERTS = "experts"  # among the target modules, it stands for the stacked weights of an MoE's routed experts
_IN_MLP = re.compile(r"\.(mlp|feed_forward|ffn|\w*moe|shared_\w+|experts)\.")


def import_peft() -> Any:
    """peft is slow to import, so only a run with an adapter does."""
    import_bitsandbytes()
    return importlib.import_module("peft")


def adapted_layers(model: Any, config: LoraConfig) -> dict[str, nn.Module]:
    """The linear layers that get an adapter, by name. Unless it names others, an MoE's MLPs get none."""
    layers, usual = _adaptable(model)
    kinds = {_kind(name) for name in layers} | ({EXPERTS} if _stacked_experts(model) else set())
    if unknown := set(config.target_modules) - kinds:
        raise ConfigError(
            f"lora.target_modules: no layer '{min(unknown)}' can be adapted; there are {', '.join(sorted(kinds))}"
        )
    if not config.target_modules:
        return {name: layers[name] for name in usual}
    return {name: layer for name, layer in layers.items() if _kind(name) in config.target_modules}


def adapted_experts(model: Any, config: LoraConfig) -> dict[str, Tensor]:
    """The stacked weights of experts that get an adapter for each expert, by name."""
    return _stacked_experts(model) if EXPERTS in config.target_modules else {}


def adapter_parameters(model: Any, config: LoraConfig) -> int:
    linear = sum(sum(shape_of(layer.get_parameter("weight"))) for layer in adapted_layers(model, config).values())
    return config.rank * (
        linear + sum(len(each) * sum(each.shape[1:]) for each in adapted_experts(model, config).values())
    )


def add_adapter(model: Any, config: LoraConfig, seed: int) -> Any:
    """Adds a LoRA adapter to `model` in place, and returns peft's wrapper around it."""
    peft = import_peft()
    layers, experts = adapted_layers(model, config), adapted_experts(model, config)
    kinds = {_kind(name) for name in layers}
    # peft matches the ends of names, and takes the name of an expert's projection to mean the stacked weights too.
    everything = (*dict(model.named_modules()), *_stacked_experts(model))
    unambiguous = all(name in layers for name in everything if _kind(name) in kinds)
    targets = sorted(kinds if unambiguous else layers)
    settings = peft.LoraConfig(
        r=config.rank,
        lora_alpha=config.alpha or config.rank,
        target_modules=targets,
        target_parameters=sorted(experts) or None,
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
        task_type="CAUSAL_LM",
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        adapter = peft.get_peft_model(model, settings)
    adapter.active_peft_config.target_modules = set(targets)  # peft shortens a long list, and would misread its own
    model.eval()
    return adapter


def add_adapter_to_skeleton(model: Any, config: LoraConfig, seed: int) -> Any:
    """Adds an adapter to a model that has no weights yet, with the values that it would get in one process.

    peft puts an adapter where its layer's weight is, so each layer has one number in host memory for a while.
    """
    names = [*(f"{name}.weight" for name in adapted_layers(model, config)), *adapted_experts(model, config)]
    places = [(model.get_submodule(name.rpartition(".")[0]), _kind(name)) for name in names]
    for module, name in places:
        setattr(module, name, nn.Parameter(torch.zeros(()).expand(getattr(module, name).shape)))
    adapter = add_adapter(model, config, seed)
    for module, name in places:
        setattr(module, name, nn.Parameter(torch.empty(getattr(module, name).shape, device="meta"), False))
    return adapter


def base_name(name: str) -> str:
    """A parameter's name before an adapter was put around its layer."""
    return name.replace(".base_layer", "")


def adapter_off(model: Any) -> AbstractContextManager[None]:
    """Turns the adapter off within a block, by scaling it to zero.

    peft's `disable_adapter` also freezes the adapter, and FSDP would take that for good on its first pass.
    """
    from peft.helpers import rescale_adapter_scale

    return rescale_adapter_scale(model, 0.0)


class MergedWeights(Mapping[str, Tensor]):
    """A model's `text_weights`, dequantized and with its adapters merged in, so that a plain model computes the same.

    Each is merged when it is asked for.
    """

    def __init__(self, model: Any, read: Callable[[str], Tensor] | None = None) -> None:
        """`read` gives a whole weight of `model` by its name, if the model holds only a part."""
        held = text_weights(model)
        self._model, self._read = model, read or (lambda name: held[name].detach())
        self._base = {base_name(name): name for name in held if ".lora_" not in name}
        self._quantized = {name for name, each in held.items() if hasattr(each, "quant_state") or hasattr(each, "SCB")}
        self._adapters = {
            f"{base_name(name)}.{getattr(each, 'parameter_name', 'weight')}": (name, each)
            for name, each in model.named_modules()
            if hasattr(each, "lora_A")
        }

    def __getitem__(self, name: str) -> Tensor:
        if (held := self._base[name]) not in self._quantized:
            return self._merged(name, self._read(held))
        from peft.utils.integrations import dequantize_module_weight

        layer = self._model.get_submodule(held.removesuffix(".weight"))
        merged = self._merged(name, dequantize_module_weight(layer))
        return merged.T.contiguous() if layer.source_cls is Conv1D else merged  # it was transposed to be quantized

    def _merged(self, name: str, base: Tensor) -> Tensor:
        if name not in self._adapters:
            return base
        layer, adapter = self._adapters[name]
        down, up = (self._read(f"{layer}.lora_{half}.default.weight") for half in "AB")
        if base.dim() == 2:
            change = (up @ down).T if getattr(adapter, "fan_in_fan_out", False) else up @ down
        else:  # peft holds the experts' factors end to end in A, and interleaved in B
            change = up.unflatten(1, (-1, len(base))).permute(2, 0, 1) @ down.unflatten(0, (len(base), -1))
            change = change if adapter._did_swap_in_out_features else change.mT
        return change.mul_(adapter.scaling["default"]).add_(base).contiguous()

    def __contains__(self, name: object) -> bool:
        return name in self._base

    def __iter__(self) -> Iterator[str]:
        return iter(self._base)

    def __len__(self) -> int:
        return len(self._base)


def _adaptable(model: Any) -> tuple[dict[str, nn.Module], list[str]]:
    """The linear layers that can have an adapter, and the names of those that have one by default."""
    layers: dict[str, nn.Module] = {}
    of_mixtures: set[nn.Module] = set()
    for prefix, block in blocks(model).items():
        left_out: set[Any] = set()
        if (mixture := mixture_in(block)) is not None:
            of_mixtures.update(() if mixture is block else mixture.modules())
            left_out.update(router.modules() if (router := router_of(mixture)) else ())
        for name, module in block.named_modules(prefix=prefix):
            if hasattr(module, "A_log") and hasattr(module, "D"):  # Mamba's kernels read these weights past an adapter
                left_out.update(getattr(module, each, None) for each in ("out_proj", "dt_proj"))
            if isinstance(module, nn.Linear | Conv1D) and module not in left_out:
                layers[name] = module
    is_moe = any(map(mixture_in, blocks(model).values()))
    return layers, [name for name in layers if not is_moe or not (layers[name] in of_mixtures or _IN_MLP.search(name))]


def _stacked_experts(model: Any) -> dict[str, Tensor]:
    return {name: each for name, each in text_weights(model).items() if f".{EXPERTS}." in name and each.dim() == 3}


def _kind(name: str) -> str:
    return name.rpartition(".")[2]
