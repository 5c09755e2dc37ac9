"""AdamW (Loshchilov and Hutter 2019), as torch computes it, with its parameters given at each step."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tx.error import TxError
from tx.models.adapter import Adapter
from tx.training.state import AdamParams, TrainingState


def adamw_step(state: TrainingState, params: AdamParams, scale: float = 1.0) -> tuple[TrainingState, float]:
    """Takes one AdamW step.

    Returns the next state, and the norm of `scale` times the gradient before clipping. `state` is left as it was.
    """
    weights = state.adapter.tensors
    gradient, first, second = (
        {name: held[name] if name in held else np.zeros_like(weight) for name, weight in weights.items()}
        for held in (state.gradient, state.first_moment, state.second_moment)
    )
    moments = optax.ScaleByAdamState(np.int32(state.steps), first, second)
    weights, moments, norm, finite = jax.device_get(_step(weights, gradient, moments, params.model_dump(), scale))
    if not finite:
        raise TxError("the step is not finite, so it was not taken and its gradient was dropped")
    adapter = Adapter(state.adapter.config, weights)
    return TrainingState(adapter, state.steps + 1, moments.mu, moments.nu, course=state.course), float(norm)


@jax.jit
def _step(weights: Any, gradient: Any, moments: Any, params: dict[str, Any], scale: Any) -> tuple[Any, ...]:
    norm, limit = optax.tree.norm(gradient) * scale, params["grad_clip_norm"]
    scale *= jnp.where(limit > 0, jnp.minimum(1, limit / (norm + 1e-6)), 1)
    adam = optax.scale_by_adam(params["beta1"], params["beta2"], params["eps"])
    updates, moments = adam.update(optax.tree.scale(scale, gradient), moments)
    rate, decay = params["learning_rate"], params["weight_decay"]
    weights = jax.tree.map(lambda weight, update: weight * (1 - rate * decay) - rate * update, weights, updates)
    finite = jnp.stack([jnp.isfinite(each).all() for each in (norm, *weights.values())]).all()
    return weights, moments, norm, finite
