"""Splits each layer among ranks with DTensor, as the model's own `tp_plan` in transformers says.

Outside the modules that the plan splits, those ranks divide the tokens instead (Korthikanti et al. 2022, "Reducing
Activation Recomputation"). So no rank repeats another's work at the norms, the experts or the head, and a tied head
needs no care.
"""

import functools
import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from skyrl_train.error import ConfigError
from skyrl_train.models.anatomy import blocks, layer_configs
from skyrl_train.models.matmul import FastLinear

_TOKENS = Shard(-2)
_BY_COLUMNS = {"colwise": Shard(-1), "colwise_gather_output": Replicate()}  # and how the output is divided
_BY_ROWS = {"rowwise": Shard(-1), "rowwise_split_input": Replicate()}  # and the input
_ON_OWN_HEADS = "replicated_with_grad_allreduce"  # a whole module, which sees only a rank's heads


def plan_of(model: Any) -> dict[str, str]:
    """The style of each module that the plan names in the language model's layers, outside an MoE's experts."""
    styles = {_any_layer(name): style for name, style in (model.tp_plan or {}).items()}
    names = (name for prefix, block in blocks(model).items() for name, _ in block.named_modules(prefix=prefix))
    return {name: styles[_any_layer(name)] for name in names if _any_layer(name) in styles and ".experts" not in name}


def _any_layer(name: str) -> str:
    return re.sub(r"\.\d+(?=\.|$)", ".*", name)


def _owners(plan: dict[str, str]) -> list[str]:
    """The modules that are split as a whole, such as an attention or an MLP."""
    return [*dict.fromkeys(name.rpartition(".")[0] for name, style in plan.items() if style in _BY_ROWS)]


def check_plan(model: Any, path: str, size: int, key: str) -> None:
    """Refuses a model whose plan we cannot follow, or that `size` ranks do not divide. `key` is the size's."""
    plan, kind = plan_of(model), model.config.model_type
    if (problem := _problem_with(model, plan)) is not None:
        raise ConfigError(f"'{path}' is a '{kind}' model, {problem}; leave out {key}")
    sizes = list[tuple[str, int]]()
    if any(style == "colwise" and name.endswith("k_proj") for name, style in plan.items()):
        for name in ("num_key_value_heads", "num_attention_heads"):
            sizes += [(name, getattr(config, name, None) or 0) for config in layer_configs(model.config)]
    for name, style in plan.items():
        if style != _ON_OWN_HEADS:
            sizes.append((f"width at {name}", model.get_submodule(name).weight.shape[style in _BY_ROWS]))
    for name, value in sizes:
        if value % size:
            raise ConfigError(f"{key} ({size}) must divide the model's {name} ({value})")


def _problem_with(model: Any, plan: dict[str, str]) -> str | None:
    if not (owners := _owners(plan)):
        return "which has no tp_plan for its layers in transformers"
    for name, style in plan.items():
        splits = style in _BY_COLUMNS | _BY_ROWS and isinstance(model.get_submodule(name), nn.Linear)
        if not (splits or style == _ON_OWN_HEADS) or name.rpartition(".")[0] not in set(owners) - blocks(model).keys():
            return f"whose tp_plan has '{style}' for {name}, which we cannot follow"
    for owner in owners:
        gathers = any(style == "rowwise_split_input" and name.startswith(f"{owner}.") for name, style in plan.items())
        for name, weight in model.get_submodule(owner).named_parameters(owner):
            if name.rpartition(".")[0] not in plan and (weight.dim() > 1 or not gathers):
                return f"whose tp_plan says nothing of {name}"
    return None


def split_layers(model: Any, mesh: DeviceMesh, dtype: torch.dtype) -> set[str]:
    """Splits a model on the meta device in place, with any adapter.

    Returns the names of the layers' parameters that stay whole, and whose gradient is a sum over the ranks.
    """
    plan, complete = plan_of(model), set[nn.Parameter]()
    for owner in map(model.get_submodule, _owners(plan)):
        owner.register_forward_pre_hook(functools.partial(_with_all_tokens, mesh, dtype), with_kwargs=True)
        complete.update(owner.parameters())  # what the plan does not name there runs alike on every rank
    for name, style in plan.items():
        complete.difference_update((module := model.get_submodule(name)).parameters())
        if style != _ON_OWN_HEADS:
            _split_linear(module, style, mesh)
    named = (each for prefix, block in blocks(model).items() for each in block.named_parameters(prefix))
    return {name for name, weight in named if not isinstance(weight, DTensor) and weight not in complete}


def _split_linear(module: Any, style: str, mesh: DeviceMesh) -> None:
    """An adapter's factor on the side that is split is split too, and the other stays whole."""
    for linear in module.modules():
        if type(linear) is FastLinear:  # its kernels take no DTensor
            linear.__class__ = nn.Linear  # type: ignore[assignment]
    base = getattr(module, "base_layer", module)
    downs, ups = (getattr(module, f"lora_{half}", {}).values() for half in "AB")
    if style in _BY_ROWS:
        for linear in (base, *downs):
            parallelize_module(linear, mesh, RowwiseParallel(input_layouts=_BY_ROWS[style], output_layouts=_TOKENS))
        return
    for linear in (base, *ups):
        parallelize_module(linear, mesh, ColwiseParallel(output_layouts=_BY_COLUMNS[style]))
    for linear in downs:
        distribute_module(linear, mesh)


def _with_all_tokens(
    mesh: DeviceMesh, dtype: torch.dtype, module: nn.Module, args: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    def gathered(hidden: Tensor) -> Tensor:
        return DTensor.from_local(hidden.to(dtype), mesh, [_TOKENS]).redistribute(placements=[Replicate()])

    if args:
        return (gathered(args[0]), *args[1:]), keywords
    return args, keywords | {"hidden_states": gathered(keywords["hidden_states"])}
