"""From logits to tokens."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int64
from numpy.typing import NDArray
from torch import Tensor

from skyrl_gym.rollout import SamplingParams

BLOCK = 128  # tokens; it divides the vocabularies of the Llama and Qwen families


class Drawn(NamedTuple):
    token: int
    logprob: float  # over the support, if it has one
    support: NDArray[np.int32] | None = None


@torch.inference_mode()
def draw(
    logits: Float[Tensor, "rows vocabulary"],
    rows: Sequence[int],
    params: Sequence[SamplingParams],
    uniforms: Sequence[float],
    traced: Collection[int] = (),
    forced: Mapping[int, int] | None = None,
) -> list[Drawn]:
    """A token and its logprob for each request, given its row of logits and one uniform number in [0, 1).

    The requests whose indices are `traced` get their support too. Those in `forced` take the token that it gives.
    """
    alike, forced = defaultdict(list), forced or {}
    for index, each in enumerate(params):
        alike[each.temperature, each.top_k, each.top_p, index in traced, index in forced].append(index)

    def sent(values: Sequence[float], dtype: torch.dtype) -> Tensor:
        return torch.tensor(values, dtype=dtype).to(logits.device, non_blocking=True)

    order, pairs, supports = list[int](), list[Tensor](), dict[int, NDArray[np.int32]]()
    for (temperature, top_k, top_p, has_support, is_forced), indices in alike.items():
        picked, order = [rows[index] for index in indices], order + indices
        scaled = logits if picked == list(range(len(logits))) else logits[sent(picked, torch.int64)]
        if temperature not in (0, 1):
            scaled = (scaled - scaled.amax(-1, keepdim=True)) / temperature
        if is_forced:  # such a token may be too unlikely for a probability in float32
            tokens = sent([forced[index] for index in indices], torch.int64)[:, None]
            pairs.append(torch.cat([tokens.double(), scaled.log_softmax(-1).gather(1, tokens)], 1))
            continue
        probs = scaled.softmax(-1)
        points = sent([uniforms[index] for index in indices], probs.dtype)[:, None]
        if temperature == 0:
            tokens = scaled.argmax(-1, keepdim=True)
        elif top_k is None and top_p == 1:
            tokens = _invert_cdf_by_blocks(probs, points)
        else:
            kept, candidates = _truncate(probs, top_k, top_p)
            mass = kept.cumsum(-1)
            tokens = candidates.gather(1, _find(mass, points * mass[:, -1:]))
        chosen = probs.gather(1, tokens)
        if has_support:
            chosen = chosen / mass[:, -1:]
            supports.update(zip(indices, _members(kept, candidates), strict=True))
        pairs.append(torch.cat([tokens.double(), chosen.log()], 1))
    found = dict(zip(order, torch.cat(pairs).cpu().tolist(), strict=True))  # the step's one wait for the device
    return [Drawn(int(found[index][0]), found[index][1], supports.get(index)) for index in range(len(params))]


def _truncate(probs: Tensor, top_k: int | None, top_p: float) -> tuple[Tensor, Tensor]:
    """The likeliest tokens' probabilities, falling, with zeros for those that top-p leaves out; and those tokens."""
    # As in transformers, top-p is a share of what top-k leaves, and keeps the token that crosses it.
    probs, tokens = probs.topk(min(top_k or probs.shape[1], probs.shape[1]))
    if top_p < 1:
        mass = probs.cumsum(-1)
        probs[:, 1:] *= mass[:, :-1] < top_p * mass[:, -1:]
    return probs, tokens


def _members(kept: Tensor, candidates: Tensor) -> list[Any]:
    sizes = (kept > 0).sum(-1).tolist()
    rows = candidates[:, : max(sizes)].to("cpu", torch.int32).numpy()
    return [row[:size].copy() for row, size in zip(rows, sizes, strict=True)]


def _invert_cdf_by_blocks(weights: Tensor, uniforms: Tensor) -> Int64[Tensor, "rows 1"]:
    """Draws a token by finding its block, and then the token in it.

    A running sum is slow, so it takes none over the vocabulary.
    """
    blocks = weights.unflatten(1, (-1, math.gcd(weights.shape[1], BLOCK)))
    mass = blocks.sum(-1).cumsum(-1)
    block = _find(mass, point := uniforms * mass[:, -1:])
    within = blocks[torch.arange(len(blocks), device=block.device), block[:, 0]].cumsum(-1)
    return block * blocks.shape[2] + _find(within, point - F.pad(mass, (1, 0)).gather(1, block))


def _find(mass: Tensor, point: Tensor) -> Int64[Tensor, "rows 1"]:
    total = mass[:, -1:]
    # Strictly under the total, so that rounding cannot choose a token of no weight.
    point = torch.minimum(point, total.nextafter(torch.zeros_like(total)))
    return torch.searchsorted(mass, point, right=True).clamp_(max=mass.shape[1] - 1)  # NaN sorts past the end
