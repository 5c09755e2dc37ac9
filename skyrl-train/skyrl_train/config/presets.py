"""Named algorithms, as the keys that each one sets."""

from collections.abc import Mapping
from typing import Any, Literal

from skyrl_train.config.trees import look_up, merge, nest, plain

PresetName = Literal[
    "grpo", "dr_grpo", "dapo", "gspo", "cispo", "aipo", "rloo", "opo", "reinforce", "reinforce++", "ppo"
]
PRESET_KEY = "trainer.algorithm.preset"


def _preset(estimator: str, loss: str = "regular", **keys: Any) -> dict[str, Any]:
    named = {"advantage_estimator": estimator, "policy_loss_type": loss, **keys}
    return {f"trainer.algorithm.{name.replace('__', '.')}": value for name, value in named.items()}


PRESETS: dict[str, dict[str, Any]] = {
    "grpo": _preset("grpo"),
    "dr_grpo": _preset("grpo", grpo_norm_by_std=False, loss_reduction="seq_mean_token_sum_norm"),
    "dapo": _preset(
        "grpo",
        eps_clip_high=0.28,
        loss_reduction="token_mean",
        dynamic_sampling__type="filter",
        overlong_buffer__penalty_factor=1.0,
    )
    | {"generator.apply_overlong_filtering": True},
    "gspo": _preset("grpo", "gspo", eps_clip_low=3e-4, eps_clip_high=4e-4, loss_reduction="sequence_mean"),
    "cispo": _preset("grpo", "cispo"),
    "aipo": _preset("grpo", "aipo", grpo_norm_by_std=False),
    "rloo": _preset("rloo"),
    "opo": _preset("opo"),
    "reinforce": _preset("reinforce"),
    "reinforce++": _preset("reinforce++"),
    "ppo": _preset("gae", advantage_batch_normalize=True),
}


def with_preset(given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, laid over those of their preset."""
    given, tree = plain(given), dict[str, Any]()
    for key, value in _keys_of(given).items():
        merge(tree, nest(key.split("."), value))
    merge(tree, given)
    return tree


def make_way_for_preset(tree: dict[str, Any], layer: Mapping[str, Any]) -> None:
    """Clears the keys that a layer's preset will set.

    Later wins: a layer that names a preset undoes what earlier ones said of its keys, and of the last preset's.
    """
    if look_up(layer, PRESET_KEY) not in (None, look_up(tree, PRESET_KEY)):
        for key in (*_keys_of(tree), *_keys_of(layer)):
            section, _, name = key.rpartition(".")
            if isinstance(settings := look_up(tree, section), dict):
                settings.pop(name, None)


def _keys_of(tree: Mapping[str, Any]) -> dict[str, Any]:
    return PRESETS.get(str(look_up(tree, PRESET_KEY)), {})
