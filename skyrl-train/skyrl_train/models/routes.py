"""Records which experts an MoE's tokens are sent to, and sends them to the same ones again.

Ma et al. 2025, "Stabilizing MoE Reinforcement Learning by Aligning Training and Inference Routers". Only the choice is
replayed. The router's own code works out the chosen experts' weights, so it still learns.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from jaxtyping import Int, Int64
from torch import Tensor
from torch.overrides import TorchFunctionMode

from skyrl_train.error import ConfigError
from skyrl_train.models.anatomy import blocks, expert_counts, layer_configs, mixture_in, router_of
from skyrl_train.models.calls import replaced_forward

KEY = "generator.enable_return_routed_experts"


def route_shape(config: Any) -> tuple[int, int]:
    """The shape of a token's routes: all the layers, dense ones too, by the experts that it is sent to in each."""
    if not (top_k := expert_counts(config)[1]):
        raise ConfigError(f"{KEY} is set, and a '{config.model_type}' model has no experts")
    return len(layer_configs(config)), top_k


def no_routes(config: Any, ids: Tensor) -> Int[Tensor, "tokens layers top_k"]:
    return torch.full((ids.numel(), *route_shape(config)), -1, dtype=torch.int16, device=ids.device)


@contextlib.contextmanager
def recording(model: Any, routes: Int[Tensor, "tokens layers top_k"]) -> Iterator[None]:
    """Writes the choices of one call of the model into `routes`."""

    def record(layer: int, experts: Any, arguments: Sequence[Any]) -> None:
        if (chosen := _chosen_among(arguments, routes[:, layer].shape)) is None:
            raise _hidden(model.config.model_type)
        routes[:, layer] = chosen

    with contextlib.ExitStack() as hooks:
        for layer, _, mixture in _mixtures(model):
            hooks.enter_context(mixture.experts.register_forward_pre_hook(functools.partial(record, layer)))
        yield


@contextlib.contextmanager
def replaying(model: Any, routes: Int64[Tensor, "tokens layers top_k"]) -> Iterator[None]:
    """Makes one call of the model take these routes.

    They are bound to each block's `forward`, so a block that the backward pass runs again takes them too.
    """
    with contextlib.ExitStack() as replaced:
        for layer, block, mixture in _mixtures(model):
            forced = ForcedChoice(routes[:, layer], expert_counts(model.config)[0])
            start = mixture if mixture is not block else router_of(mixture)
            run = functools.partial(_run_block, block.forward, start, mixture.experts, forced, model.config.model_type)
            replaced.enter_context(replaced_forward(block, run))
        yield


class ForcedChoice(TorchFunctionMode):
    """Makes a router's `topk` over its experts pick the given ones. A token whose routes are negative picks freely."""

    def __init__(self, routes: Int64[Tensor, "tokens top_k"], experts: int) -> None:
        super().__init__()
        self.routes, self._experts = routes, experts
        self.chosen: Tensor | None = None

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if function not in (torch.topk, Tensor.topk):
            return result
        scores, own = args[0], result.indices
        if scores.shape != (len(self.routes), self._experts) or own.shape != self.routes.shape:
            return result  # a choice among groups of experts
        self.chosen = torch.where(self.routes >= 0, self.routes, own)
        return torch.return_types.topk((scores.gather(1, self.chosen), self.chosen))


def _run_block(
    forward: Callable[..., Any], start: Any, experts: Any, forced: ForcedChoice, name: str, *args: Any, **keywords: Any
) -> Any:
    def begin(*unused: Any) -> None:
        routing.enter_context(forced)

    def end(module: Any, arguments: Sequence[Any]) -> None:
        routing.close()
        taken = _chosen_among(arguments, forced.routes.shape)
        if taken is None or forced.chosen is None or taken is not forced.chosen and not taken.equal(forced.chosen):
            raise _hidden(name)

    routing = contextlib.ExitStack()
    with start.register_forward_pre_hook(begin), experts.register_forward_pre_hook(end), routing:
        return forward(*args, **keywords)


def _mixtures(model: Any) -> Iterator[tuple[int, Any, Any]]:
    return ((at, block, found) for at, block in enumerate(blocks(model).values()) if (found := mixture_in(block)))


def _chosen_among(arguments: Sequence[Any], shape: torch.Size) -> Tensor | None:
    indices = (each for each in arguments if isinstance(each, Tensor) and each.dtype == torch.int64)
    return next((each.flatten(0, -2) for each in indices if each.numel() == shape.numel() and each.dim() > 1), None)


def _hidden(name: str) -> ConfigError:
    return ConfigError(f"{KEY} is set, and a '{name}' model hides its routing")
