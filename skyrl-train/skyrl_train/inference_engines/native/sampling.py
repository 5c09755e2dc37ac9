"""From logits to tokens."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int64
from torch import Tensor

from skyrl_gym.rollout import SamplingParams

BLOCK = 128  # tokens; it divides the vocabularies of the Llama and Qwen families


@torch.inference_mode()
def draw(
    logits: Float[Tensor, "rows vocabulary"],
    rows: Sequence[int],
    params: Sequence[SamplingParams],
    uniforms: Sequence[float],
) -> list[tuple[int, float]]:
    """A token and its logprob for each request, given its row of logits and one uniform number in [0, 1)."""
    alike = defaultdict(list)
    for index, each in enumerate(params):
        alike[each.temperature, each.top_k, each.top_p].append(index)
    drawn: dict[int, tuple[int, float]] = {}
    for (temperature, top_k, top_p), indices in alike.items():
        picked = [rows[index] for index in indices]
        scaled = logits if picked == list(range(len(logits))) else logits[picked]
        if temperature not in (0, 1):
            scaled = (scaled - scaled.amax(-1, keepdim=True)) / temperature
        probs = scaled.softmax(-1)
        if temperature == 0:
            tokens = scaled.argmax(-1, keepdim=True)
        else:
            tokens = _draw(probs, top_k, top_p, probs.new_tensor([uniforms[index] for index in indices])[:, None])
        logprobs = probs.gather(1, tokens).log()
        drawn.update(zip(indices, zip(tokens[:, 0].tolist(), logprobs[:, 0].tolist(), strict=True), strict=True))
    return [drawn[index] for index in range(len(params))]


def _draw(probs: Tensor, top_k: int | None, top_p: float, uniforms: Tensor) -> Int64[Tensor, "rows 1"]:
    if top_k is None and top_p == 1:
        return _invert_cdf_by_blocks(probs, uniforms)
    # As in transformers, top-p is a share of what top-k leaves, and keeps the token that crosses it.
    probs, tokens = probs.topk(min(top_k or probs.shape[1], probs.shape[1]))
    if top_p < 1:
        mass = probs.cumsum(-1)
        probs[:, 1:] *= mass[:, :-1] < top_p * mass[:, -1:]
    mass = probs.cumsum(-1)
    return tokens.gather(1, _find(mass, uniforms * mass[:, -1:]))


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
