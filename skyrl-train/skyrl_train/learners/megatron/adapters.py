"""peft's low-rank adapters on Megatron-Core's linear layers."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import (
    RowParallelLinear,
    gather_from_sequence_parallel_region,
    reduce_scatter_to_sequence_parallel_region,
)
from torch import Tensor, nn

from skyrl_train.learners.megatron.conversion import Block
from skyrl_train.learners.megatron.model import on_every_tensor_rank

_FUSED = {
    "self_attention.linear_qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "self_attention.linear_proj": ("self_attn.o_proj",),
    "mlp.linear_fc1": ("mlp.gate_proj", "mlp.up_proj"),
    "mlp.linear_fc2": ("mlp.down_proj",),
}


def add_adapters(model: Any, stock: Any, blocks: dict[nn.Parameter, list[Block]]) -> None:
    """Gives a Megatron-Core model the adapters of `stock`.

    It freezes what is frozen in `stock`, mirrors its adapters at zero, and enters them in `blocks`.
    """
    trained = {name for name, weight in stock.named_parameters() if weight.requires_grad}
    for parameter, parts in blocks.items():
        parameter.requires_grad_(any(block.name in trained for block in parts))
    if model.pre_process:  # a recomputed layer has a gradient only if its input has
        model.embedding.register_forward_hook(lambda _, inputs, output: output.requires_grad_(torch.is_grad_enabled()))
    modules = dict(stock.named_modules())
    for layer in model.decoder.layers:
        for ours, theirs in _FUSED.items():
            names = [f"model.layers.{layer.layer_number - 1}.{name}" for name in theirs]
            if adapted := {name: modules[name] for name in names if hasattr(modules.get(name), "lora_A")}:
                linear = layer.get_submodule(ours)
                linear.adapter = on_every_tensor_rank(_Adapter(adapted, blocks[linear.weight]).to(linear.weight.device))
                linear.register_forward_hook(_add_adapter)
                blocks |= linear.adapter.blocks()


def _add_adapter(linear: Any, inputs: tuple[Tensor], output: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
    change = linear.adapter.after_rows if isinstance(linear, RowParallelLinear) else linear.adapter.after_columns
    return output[0] + change(inputs[0], linear), output[1]


class _Adapter(nn.Module):
    """The adapters of the layers that one Megatron-Core layer fuses.

    Each rank has them whole, in float32, and uses a part.
    """

    def __init__(self, stock: dict[str, Any], base: list[Block]) -> None:
        super().__init__()
        self._stock, self._base = stock, base
        self.downs = nn.ParameterList(torch.zeros(layer.lora_A["default"].weight.shape) for layer in stock.values())
        self.ups = nn.ParameterList(torch.zeros(layer.lora_B["default"].weight.shape) for layer in stock.values())

    def blocks(self) -> dict[nn.Parameter, list[Block]]:
        return {
            parameter: [Block(slice(None), f"{name}.lora_{half}.default.weight", (slice(None),))]
            for half, parameters in (("A", self.downs), ("B", self.ups))
            for name, parameter in zip(self._stock, parameters, strict=True)
        }

    def after_columns(self, x: Tensor, linear: Any) -> Tensor:
        """What the adapter adds to a column-parallel layer: from this rank's nodes, to its features of all nodes."""
        low = gather_from_sequence_parallel_region(
            F.linear(x, torch.cat([*self.downs]).to(x.dtype)), group=linear.tp_group
        )
        ups = [self._own_rows(name, up, len(linear.weight)) for name, up in self._scaled_ups().items()]
        return F.linear(low, torch.cat(ups, 1).to(x.dtype))

    def after_rows(self, x: Tensor, linear: Any) -> Tensor:
        """What the adapter adds to a row-parallel layer: from this rank's features of all nodes, to its own nodes."""
        (down,), (up,) = self.downs, self._scaled_ups().values()
        low = F.linear(x, down[self._base[0].region].to(x.dtype))
        return F.linear(reduce_scatter_to_sequence_parallel_region(low, group=linear.tp_group), up.to(x.dtype))

    def _scaled_ups(self) -> dict[str, Tensor]:
        """Each adapter's up projection, times its scale.

        The scale is read each time, since `adapter_off` sets it to zero.
        """
        layers = zip(self._stock.items(), self.ups, strict=True)
        return {name: up * layer.scaling["default"] for (name, layer), up in layers}

    def _own_rows(self, name: str, up: Tensor, rows: int) -> Tensor:
        """This rank's rows of an up projection, laid out like the fused weight, with zeros for the other layers."""
        own = up.new_zeros(rows, up.shape[1])
        for block in self._base:
            if block.name == f"{name}.weight":
                own[block.rows] = up[block.region]
        return own
