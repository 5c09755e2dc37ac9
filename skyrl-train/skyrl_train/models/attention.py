"""What a model asks of its attention function, and attention that honours all of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from skyrl_train.models.matmul import product_dtype

MASKED_QUERIES = 256  # at a time, for `masked_attention`
# Dropout is among them: the learner must compute what the sampler did.
_NO_EFFECT = ("dropout", "position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep")


@dataclass(frozen=True, eq=False)
class AttentionOptions:
    scale: float
    window: int | None = None  # a query sees itself and the tokens before it, so many in all
    softcap: float | None = None
    sinks: Float[Tensor, " heads"] | None = None  # a logit for each head, whose share of the softmax goes nowhere

    @classmethod
    def of(cls, query: Tensor, mask: Any, keywords: Mapping[str, Any]) -> "AttentionOptions":
        """Reads the arguments of a function in transformers' `AttentionInterface`. Raises for any that we lack."""
        rest = {name: value for name, value in keywords.items() if value is not None and name not in _NO_EFFECT}
        scale = rest.pop("scaling", query.shape[-1] ** -0.5)
        options = cls(scale, *(rest.pop(name, None) for name in ("sliding_window", "softcap", "s_aux")))
        unknown = [name for name, value in rest.items() if not name.startswith("output_") and name != "is_causal"]
        if unknown or mask is not None or not rest.get("is_causal", True):
            raise NotImplementedError(f"its attention takes {unknown[0] if unknown else 'a mask of its own'}")
        return options

    def is_plain(self, longest: int) -> bool:
        """Whether it is just causal attention, over sequences of at most `longest` tokens."""
        return not self.softcap and self.sinks is None and (self.window or longest) >= longest


def of_one_size(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """Gives the three one type, and pads their heads with zeros to one size, as the fast kernels need.

    Under autocast, the rotation leaves queries and keys in float32.
    """
    dtype, size = product_dtype(value), max(query.shape[-1], value.shape[-1])
    parts = [part.to(dtype) for part in (query, key, value)]
    return [part if part.shape[-1] == size else F.pad(part, (0, size - part.shape[-1])) for part in parts]


def masked_attention(
    query: Float[Tensor, "1 heads queries dim"],
    key: Float[Tensor, "1 kv_heads keys dim"],
    value: Float[Tensor, "1 kv_heads keys dim"],
    sees: Bool[Tensor, "queries keys"],
    options: AttentionOptions,
) -> Float[Tensor, "1 heads queries dim"]:
    """Attention by a mask, which has the window in it already. It may hold every score, so give it few queries."""
    if not options.softcap and options.sinks is None:
        return F.scaled_dot_product_attention(query, key, value, sees, scale=options.scale, enable_gqa=True)
    with torch.autocast(query.device.type, enabled=False):
        scores = query.unflatten(1, (key.shape[1], -1)).float() @ key[:, :, None].float().mT * options.scale
        scores = capped(scores, options.softcap).masked_fill(~sees, -torch.inf)
        out = (scores.softmax(-1).to(value.dtype) @ value[:, :, None]).flatten(1, 2)
        if options.sinks is None:
            return out
        return beside_sinks(out, scores.logsumexp(-1).flatten(1, 2), options.sinks[:, None])


def capped(scores: Tensor, cap: float | None) -> Tensor:
    return torch.tanh(scores / cap) * cap if cap else scores


def beside_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """Scales attention's output down to the share of the softmax that the sinks leave to the keys."""
    return (out * torch.sigmoid(lse - sinks)[..., None]).to(out.dtype)
