"""Choosing a token from logits, on the host."""

import numpy as np

from tx.error import TxError
from tx.sampling.params import SampleParams

BLOCK = 128  # tokens


def log_softmax(logits: np.ndarray) -> np.ndarray:
    top = logits.max(-1, keepdims=True)
    if not np.isfinite(top).all():
        raise TxError("the adapter gives logits that are not finite; its weights have diverged")
    shifted = logits - top
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def likeliest(scores: np.ndarray, count: int) -> np.ndarray:
    """Returns the ids of the `count` highest scores, best first."""
    ids = np.argpartition(scores, -count)[-count:] if count < len(scores) else np.arange(len(scores))
    return ids[np.lexsort((ids, -scores[ids]))].astype(np.int32)


def distribution(logprobs: np.ndarray, params: SampleParams) -> np.ndarray:
    """Returns the probabilities to sample from, after the temperature, top-k and top-p, in that order."""
    if params.temperature == 0:
        return (np.arange(len(logprobs)) == logprobs.argmax()).astype(np.float64)
    with np.errstate(over="ignore"):
        shares = np.exp((logprobs - logprobs.max()).astype(np.float64) / params.temperature)
    if params.top_k or params.top_p < 1:
        # Together, the tokens under this floor hold less than top-p leaves out, so they need no sorting.
        floor = 0 if params.top_k else (1 - params.top_p) * shares.sum() / len(shares)
        ids = likeliest(shares, params.top_k or max(1, int((shares >= floor).sum())))
        whole = shares[ids].sum() if params.top_k else shares.sum()
        ids = ids[: 1 + np.searchsorted(np.cumsum(shares[ids]), params.top_p * whole)]
        shares, kept = np.zeros_like(shares), shares[ids]
        shares[ids] = kept
    return shares / shares.sum()


def draw(shares: np.ndarray, uniform: float) -> int:
    """Draws a token id from the probabilities `shares`, by inverting their cumulative distribution at `uniform`.

    It finds the block of tokens first, since a running sum over the whole vocabulary would be slow.
    """
    blocks = np.concatenate([[0], np.cumsum(np.add.reduceat(shares, np.arange(0, len(shares), BLOCK)))])
    goal = uniform * blocks[-1]
    block = int(np.searchsorted(blocks, goal, "right")) - 1
    within = np.cumsum(shares[block * BLOCK : (block + 1) * BLOCK])
    goal = min(goal - blocks[block], np.nextafter(within[-1], 0))  # the two sums round differently
    return block * BLOCK + int(np.searchsorted(within, goal, "right"))
