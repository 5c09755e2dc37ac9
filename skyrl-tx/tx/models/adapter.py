"""One LoRA adapter, in the host's memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel, ConfigDict

from tx.models.architecture import Architecture

ALPHA = 32
HEAD = "lm_head"

# By "{target}.a" and "{target}.b": [layers that have the target, (experts,) in, rank] and [..., rank, out].
type Tensors = dict[str, np.ndarray]


class LoraConfig(BaseModel):
    model_config = ConfigDict(frozen=True)

    rank: int
    train_attn: bool = True
    train_mlp: bool = True
    train_unembed: bool = True


@dataclass(frozen=True, eq=False)
class Adapter:
    """The config and weights of a LoRA adapter. It is never changed in place: an optimizer step makes a new one."""

    config: LoraConfig
    tensors: Tensors

    @property
    def scale(self) -> float:
        return ALPHA / self.config.rank


def new_adapter(architecture: Architecture, config: LoraConfig, seed: int) -> Adapter:
    """Initializes an adapter as peft does: A uniform, and B zero."""
    random, tensors = np.random.default_rng(seed), {}
    for target, (*leading, out, size) in _shapes(architecture, config):
        uniform = random.random((*leading, size, config.rank), np.float32)
        tensors[f"{target}.a"] = (2 * uniform - 1) * np.float32(size**-0.5)
        tensors[f"{target}.b"] = np.zeros((*leading, config.rank, out), np.float32)
    return Adapter(config, tensors)


def parameter_count(architecture: Architecture, config: LoraConfig) -> int:
    return sum(math.prod(shape[:-2]) * sum(shape[-2:]) * config.rank for _, shape in _shapes(architecture, config))


def layers_with(model: Architecture, target: str) -> list[int]:
    """Lists the indices of the layers that have the module `target`. The head counts as a layer after the last."""
    if target == HEAD:
        return [len(model.sparse)]
    module = target.rpartition(".")[0]
    kinds, wanted = (model.recurrent, module == "linear_attn") if "attn" in module else (model.sparse, module != "mlp")
    return [at for at, kind in enumerate(kinds) if kind == wanted]


def _shapes(model: Architecture, config: LoraConfig) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yields each target with its weight's shape, [layers, (experts,) out, in]. A seed's adapter follows this order."""
    shapes: dict[str, tuple[int, ...]] = {}
    if config.train_attn:
        queries = model.heads * (2 if model.gated_attention else 1)
        for name, heads in (("q", queries), ("k", model.kv_heads), ("v", model.kv_heads)):
            shapes[f"self_attn.{name}_proj"] = (heads * model.head_size, model.hidden)
        shapes["self_attn.o_proj"] = (model.hidden, model.heads * model.head_size)
        shapes["linear_attn.in_proj_qkv"] = (2 * model.delta_keys + model.delta_values, model.hidden)
        shapes["linear_attn.in_proj_z"] = (model.delta_values, model.hidden)
        shapes["linear_attn.out_proj"] = (model.hidden, model.delta_values)
    if config.train_mlp:
        for prefix, experts, width in (
            ("mlp", (), model.intermediate),
            ("mlp.experts", (model.experts,), model.expert_intermediate),
            ("mlp.shared_expert", (), model.shared_intermediate),
        ):
            shapes[f"{prefix}.gate_proj"] = shapes[f"{prefix}.up_proj"] = (*experts, width, model.hidden)
            shapes[f"{prefix}.down_proj"] = (*experts, model.hidden, width)
    if config.train_unembed:
        shapes[HEAD] = (model.vocabulary, model.hidden)
    for target, shape in shapes.items():
        if all(shape) and (layers := layers_with(model, target)):
            yield target, (len(layers), *shape)
