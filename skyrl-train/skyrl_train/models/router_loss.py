"""An MoE's load-balancing loss. Fedus et al. 2022, "Switch Transformers".

For each layer it is `experts * sum_e(f_e * P_e)`, where `f_e` is the share of tokens that were sent to expert `e` and
`P_e` is its mean probability. Both are over the whole mini-batch, and the layers are averaged. Once `f` is known,
that is a weighted sum over nodes, which no split can change.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from jaxtyping import Float, Int64
from torch import Tensor

from skyrl_train.error import ConfigError
from skyrl_train.models.anatomy import blocks, expert_counts, layer_configs, mixture_in, router_of

type Routes = dict[int, tuple[Tensor, Tensor]]


def check_router_loss(config: Any, coefficient: float) -> None:
    if coefficient and not expert_counts(config)[0]:
        raise ConfigError(f"trainer.policy.moe_aux_loss_coef is set, and a '{config.model_type}' model has no experts")


def routers_of(config: Any, coefficient: float) -> tuple[int, int]:
    """The layers and the experts whose loads a pass must count: none, if the loss is off."""
    check_router_loss(config, coefficient)
    return (len(layer_configs(config)), expert_counts(config)[0]) if coefficient else (0, 0)


@contextlib.contextmanager
def recorded_routes(model: Any, enabled: bool) -> Iterator[Routes]:
    """Records an MoE's routing within a block.

    For each layer of a transformers model it gives the router's logits, and the experts that it chose.
    """
    routes: Routes = {}
    mixtures = {at: each for at, each in enumerate(map(mixture_in, blocks(model).values() if enabled else ())) if each}
    seen: dict[int, list[Any]] = {at: [] for at in mixtures}  # what the router gave, and what the experts took

    def record(at: int, found: Any) -> None:
        seen[at] += found if isinstance(found, tuple) else [found]

    with contextlib.ExitStack() as hooks:
        for at, mixture in mixtures.items():
            if (router := router_of(mixture)) is not None:
                hooks.enter_context(router.register_forward_hook(lambda _, args, out, at=at: record(at, out)))
            hooks.enter_context(mixture.experts.register_forward_pre_hook(lambda _, args, at=at: record(at, args)))
        yield routes
    for at, tensors in seen.items():
        logits = tensors[0] if tensors and tensors[0].shape[-1] == expert_counts(model.config)[0] else None
        chosen = next((each for each in tensors if isinstance(each, Tensor) and each.dtype == torch.int64), None)
        if logits is None or chosen is None or not logits.is_floating_point():
            name = model.config.model_type
            raise ConfigError(f"trainer.policy.moe_aux_loss_coef is set, and a '{name}' model hides its routing")
        routes[at] = logits.flatten(0, -2), chosen.flatten(0, -2)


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
