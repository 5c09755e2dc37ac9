"""Builds a model's twin: a tiny random model with the same code and kinds of layer, on which a shortcut is proved.

A short probe crosses no real window and reaches no real clamp, so the twin's are small enough that it does.
"""

import contextlib
import copy
import json
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers.utils import logging as transformers_logging

from skyrl_train.error import first_line
from skyrl_train.models.anatomy import blocks, modules_for_text, text_config, text_parts, trains_tower
from skyrl_train.models.loading import skeleton

VOCABULARY = 256
TOLERANCES = (2e-4, 5e-3)  # the least and the most of a twin's own; a wrong window or a lost state goes far over
FEWEST_LAYERS = 4
MOST_WEIGHTS = 10**8
SEEDS = (0, 1)  # rounding can flip a router's choice, so a shortcut has two tries

_HEADS = r"num_attention_heads|n_heads?|attention_heads|decoder_attention_heads"
_HIDDEN = r"hidden_size|n_embd|d_model|emb_dim"
_REACH = {  # the most that the twin has of each key that matches
    r".*window.*|attention_chunk_size|local_attention|floor_scale|index(er)?_(topk|budget)": 8,
    r"(mamba_)?chunk_size": 8,
    r"att(n|ention)_logits?_(softcapping|cap)|.*_limit|clip_qkv": 1,
}
_SIZES = {
    r".*(intermediate|ffn|inner|mlp)_?(hidden_)?(size|dim)?.*|d_ff|dff": 32,
    r".*lora_rank|hidden_size_per_layer_input|moe_latent_size|.*state_size|.*d_state": 16,
    r"(num|n|moe_num)_(local_|routed_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|top_k_experts|moe_(top_?)?k|experts_per_token": 2,
    r"n_groups?|topk_group|mamba_n_groups|num_expert_group": 1,
    r"linear_num_(key_|value_)?heads": 2,
    r"linear_(key_|value_)?head_dim": 16,
}
_TWINS: dict[tuple[type, str], "Twins"] = {}


def twins_of(config: Any) -> "Twins":
    """The twins of a config. They are one object for all equal configs, so a probe's result can be cached by it."""
    settings = json.dumps(config.to_dict() | {"_name_or_path": None}, sort_keys=True, default=str)
    return _TWINS.setdefault((type(config), settings), Twins(copy.deepcopy(config)))


class Twins:
    """A model's twin for each seed, built when it is first needed."""

    def __init__(self, config: Any) -> None:
        self._config, self._built = config, dict[int, Any]()

    def __getitem__(self, seed: int) -> Any:
        if seed not in self._built:
            self._built[seed] = build_twin(self._config, seed)
        return self._built[seed]

    def discard(self) -> None:
        self._built.clear()

    def fault(self, check: Callable[[Any], str | None]) -> str | None:
        """Why a shortcut is not exact, or None if it is. `check` answers that for one twin, or raises."""
        fault = None
        for seed in SEEDS:
            try:
                fault = check(self[seed])
            except Exception as error:
                return first_line(error)
            if fault is None:
                break
        return fault


@contextlib.contextmanager
def probing(twins: Twins) -> Iterator[None]:
    """Keeps a probe from moving torch's random numbers, from warning of what only a twin does, and from keeping one."""
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"), torch.enable_grad():
            yield
    finally:
        twins.discard()
        transformers_logging.set_verbosity(verbosity)


def build_twin(config: Any, seed: int) -> Any:
    """In float32 on the CPU, with the `tolerance` that its rounding needs.

    A model that cannot be made smaller is its own twin's size, if that is small enough.
    """
    try:
        return _runnable(_shallow(_shrunk(config, sizes=True)), seed)
    except Exception:
        if _weights(skeleton(config)) > MOST_WEIGHTS:
            raise
        return _runnable(_shrunk(config, sizes=False), seed)


def _shrunk(config: Any, *, sizes: bool) -> Any:
    config = copy.deepcopy(config)
    if trains_tower(config):
        config.trains_tower = False  # the same class of model, with the tower left blank
    keys = vars(text_config(config))
    _lower(keys, _REACH)
    rope = keys.get("rope_parameters") or {}
    if rope.get("llama_4_scaling_beta"):  # queries grow with each multiple of the original length
        rope["original_max_position_embeddings"] = 8
    if sizes:
        _narrow(keys)
        _lower(keys, _SIZES)
        keys |= {name: 0 for name, value in keys.items() if name.endswith("token_id") and isinstance(value, int)}
    vocabularies = {
        name: size for name, size in keys.items() if "vocab_size" in name and isinstance(size, int) and size
    }
    for name, size in vocabularies.items():  # a smaller one stays so, since a head may cut its padding off
        if sizes or size < VOCABULARY:
            keys[name] = VOCABULARY - 8 * (size < vocabularies.get("vocab_size", 0))
    return config


def _shallow(config: Any) -> Any:
    """The config with as few of its first layers as still have every kind of layer, since depth costs time."""
    kinds = _kinds_of_layer(config)
    own = kinds[: len(kinds) - getattr(text_config(config), "num_kv_shared_layers", 0)]  # the last reuse earlier KV
    least = max([FEWEST_LAYERS, *(own.index(kind) + 1 for kind in own if own.count(kind) > 1)])
    for depth in (depth for depth in (least, 2 * least) if depth < len(kinds)):
        with contextlib.suppress(Exception):
            if set(_kinds_of_layer(cut := _first_layers(config, depth, len(kinds)))) == set(kinds):
                return cut
    return config


def _first_layers(config: Any, depth: int, of: int) -> Any:
    text = text_config(config := copy.deepcopy(config))
    own = text.to_dict().get("per_layer_config")
    keys = vars(text)
    keys |= {
        name: value[:depth] for name, value in keys.items() if isinstance(value, list | tuple) and len(value) == of
    }
    keys |= {"num_kv_shared_layers": depth // 2} if keys.get("num_kv_shared_layers") else {}
    text.num_hidden_layers = depth
    if own:
        text.per_layer_config = {at: changes for at, changes in own.items() if int(at) < depth}
    return config


def _kinds_of_layer(config: Any) -> list[str]:
    """Describes each layer by its modules, their settings but for its own index, and its entries in the config."""
    layers = list(blocks(skeleton(config)).values())
    lists = [each for each in vars(text_config(config)).values() if isinstance(each, list) and len(each) == len(layers)]

    def settings(module: Any) -> list[Any]:
        plain = [pair for pair in vars(module).items() if isinstance(pair[1], bool | int | float | str | None)]
        return [type(module).__name__, *(pair for pair in plain if not re.search(r"layer_(idx|id|number)", pair[0]))]

    return [repr([*map(settings, layer.modules()), *(each[at] for each in lists)]) for at, layer in enumerate(layers)]


def _lower(keys: dict[str, Any], limits: dict[str, int]) -> None:
    def lowered(value: Any, most: int) -> Any:
        if isinstance(value, list):
            return [lowered(each, most) for each in value]
        return type(value)(most) if type(value) in (int, float) and most < value < torch.inf else value

    for name, value in keys.items():
        for pattern, most in limits.items():
            if re.fullmatch(pattern, name) and "layers" not in name:
                keys[name] = value = lowered(value, most)


def _narrow(keys: dict[str, Any]) -> None:
    """Keeps two heads of the model's own size, so that its rotations stay valid."""
    widths, counts = ([name for name in keys if re.fullmatch(pattern, name)] for pattern in (_HIDDEN, _HEADS))
    old, heads = keys[widths[0]], keys[counts[0]] if counts else 0
    size = keys.get("head_dim") or old // max(heads, 1)
    new = min(old, 2 * size if size * heads == old else 64)
    keys |= {name: new for name in (*widths, "word_embed_proj_dim", "embedding_size", "lru_width") if keys.get(name)}
    for name in keys:
        if re.fullmatch(r"num_(global_)?(key_value|kv)_heads", name) and keys[name]:
            keys[name] = min(heads, 2) if keys[name] == heads else 1
    keys |= dict.fromkeys(counts, min(heads, 2))
    if expand := keys.get("mamba_expand") or keys.get("expand"):  # a Mamba layer's heads must fill its width
        inner = int(expand * new)
        mamba = {"mamba_d_ssm": inner, "mamba_d_head": inner // 2, "mamba_head_dim": inner // 2}
        mamba |= {"mamba_n_heads": 2, "mamba_num_heads": 2, "n_mamba_heads": 2, "mamba_headdim": inner // 2}
        mamba |= {} if counts else {"num_heads": 2, "head_dim": inner // 2, "intermediate_size": inner}
        keys |= {name: value for name, value in mamba.items() if keys.get(name)}


def _weights(model: Any) -> int:
    return sum(parameter.numel() for part in text_parts(model) for parameter in part.parameters())


@torch.no_grad()
def _runnable(config: Any, seed: int) -> Any:
    """Its weights get noise on top of their usual start, where a gate of zero or a norm of one could hide a fault."""
    model = skeleton(config)
    if _weights(model) > MOST_WEIGHTS:
        raise ValueError("its config has sizes that we do not know how to shrink")
    torch.default_generator.manual_seed(seed)
    for module in modules_for_text(model).values():
        module.to_empty(device="cpu", recurse=False)
    tensors = [each for each in (*model.parameters(), *model.buffers()) if not each.is_meta]
    for tensor in tensors:
        tensor.zero_()
    model.initialize_weights()
    model.tie_weights()
    for parameter in model.parameters():
        if parameter.is_floating_point() and not parameter.is_meta:
            parameter += torch.randn_like(parameter) * (
                0.5 * parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 0.1
            )
    model.tolerance = min(max(TOLERANCES[0], 50 * _rounding(model)), TOLERANCES[1])
    return model


def _rounding(model: Any) -> float:
    """How far the logits move when each embedding is off in its last bit. Some models amplify that a thousandfold."""
    ids, table = torch.arange(3, 40)[None], model.get_input_embeddings().weight
    before = model(ids, use_cache=False).logits
    table *= 1 + 2.0**-23 * torch.randn_like(table)
    if not (moved := (model(ids, use_cache=False).logits - before).abs().max()).isfinite():
        raise ValueError("its logits are not finite")
    return float(moved)
