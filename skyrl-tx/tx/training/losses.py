"""The inputs and settings of Tinker's losses. The API checks requests by these, and so they need no JAX."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Loss:
    inputs: tuple[str, ...]
    defaults: Mapping[str, float] = field(default_factory=dict)
    whole_sequences: bool = False  # a token's term depends on the rest of its sequence


_POLICY = ("logprobs", "advantages")
_PPO_CLIP = {"clip_low_threshold": 0.8, "clip_high_threshold": 1.2}

LOSSES = {
    "cross_entropy": Loss(("weights",)),
    "importance_sampling": Loss(_POLICY),
    "ppo": Loss(_POLICY, _PPO_CLIP),
    "cispo": Loss(_POLICY, {"clip_low_threshold": 0.0, "clip_high_threshold": 4.0}),
    "gspo": Loss((*_POLICY, "sequence_ratio_mask"), _PPO_CLIP, whole_sequences=True),
    "dro": Loss(_POLICY, {"beta": 0.05}),
    "stable_reinforce": Loss(("advantages",)),
}
