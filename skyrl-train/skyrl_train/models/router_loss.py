"""An MoE's load-balancing loss. Fedus et al. 2022, "Switch Transformers".

For each layer it is `experts * sum_e(f_e * P_e)`, where `f_e` is the share of tokens that were sent to expert `e` and
`P_e` is its mean probability. Both are over the whole mini-batch, and the layers are averaged. Once `f` is known,
that is a weighted sum over nodes, which no split can change.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from jaxtyping import Float, Int64
from torch import Tensor

from skyrl_train.error import ConfigError


def check_router_loss(config: Any, coefficient: float) -> None:
    if coefficient and not getattr(config, "num_experts", 0):
        raise ConfigError(f"trainer.policy.moe_aux_loss_coef is set, and a '{config.model_type}' model has no experts")


def routers_of(config: Any, coefficient: float) -> tuple[int, int]:
    """The layers and the experts whose loads a pass must count: none, if the loss is off."""
    check_router_loss(config, coefficient)
    return (config.num_hidden_layers, config.num_experts) if coefficient else (0, 0)


@contextlib.contextmanager
def recorded_routes(model: Any, enabled: bool) -> Iterator[dict[int, tuple[Tensor, Tensor]]]:
    """Records an MoE's routing within a block.

    For each layer of a transformers model it gives the router's logits, and the experts that it chose.
    """
    routes: dict[int, tuple[Tensor, Tensor]] = {}

    def record(layer: int, router: Any, inputs: Any, outputs: tuple[Tensor, Tensor, Tensor]) -> None:
        routes[layer] = outputs[0], outputs[2]

    with contextlib.ExitStack() as hooks:
        for at, layer in enumerate(model.model.layers if enabled else ()):
            if hasattr(layer.mlp, "gate"):
                hooks.enter_context(layer.mlp.gate.register_forward_hook(functools.partial(record, at)))
        yield routes


def expert_loads(
    chosen: Int64[Tensor, "nodes top_k"], uses: Int64[Tensor, " nodes"], experts: int
) -> Int64[Tensor, " experts"]:
    """Counts the tokens that one layer sent to each expert. A node counts once for each sequence through it."""
    loads = torch.zeros(experts, dtype=torch.int64, device=chosen.device)
    return loads.index_add_(0, chosen.flatten(), uses.repeat_interleave(chosen.shape[1])).cpu()


class RouterLoss:
    def __init__(self, coefficient: float, loads: Int64[Tensor, "layers experts"], tokens: int) -> None:
        """`loads` and `tokens` are the whole mini-batch's. A dense layer's row is zero."""
        layers = int(loads.any(1).sum())
        self._weights = (loads.double() * (coefficient * loads.shape[1] / max(layers * tokens**2, 1))).float()

    def part(self, layer: int, logits: Float[Tensor, "nodes experts"], uses: Int64[Tensor, " nodes"]) -> Tensor:
        probabilities = logits.float().softmax(-1)
        return (probabilities * uses[:, None] * self._weights[layer].to(logits.device)).sum()
