"""Finds the parts of any of transformers' language models by their structure, without a list of families."""

import copy
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedModel

UNLIMITED_CONTEXT = 2**17  # tokens, for a model whose config states no limit, such as a purely recurrent one


class Heads(NamedTuple):
    """The sizes of one layer's attention."""

    queries: int
    keys: int
    size: int


def text_config(config: Any) -> Any:
    """The language model's own config, which a multimodal model wraps in another."""
    return config.get_text_config(decoder=True) if config.sub_configs else config


def with_trained_tower(config: Any) -> Any:
    """A multimodal config with a mark, by which its model is built, synced and saved with the vision tower in it."""
    (config := copy.deepcopy(config)).trains_tower = True
    return config


def trains_tower(config: Any) -> bool:
    return getattr(config, "trains_tower", False)


def context_length(config: Any) -> int:
    """The most tokens that a sequence may have.

    Past its original length, LongRoPE rotates every token anew, even those that were already sampled. So it ends there.
    """
    text = layer_configs(config)[0]
    rope = getattr(text, "rope_parameters", None) or {}
    kinds = [rope, *(each for each in rope.values() if isinstance(each, dict))]  # some have one for each kind of layer
    limits = [each.get("original_max_position_embeddings") for each in kinds if each.get("rope_type") == "longrope"]
    limits += [getattr(text, name, None) for name in ("max_position_embeddings", "max_seq_len")]
    return min((limit for limit in limits if limit and limit > 0), default=UNLIMITED_CONTEXT)


def layer_configs(config: Any) -> list[Any]:
    """A config for each layer, since in some models their sizes differ."""
    text = text_config(config)
    if getattr(text, "is_heterogeneous", False):
        return list(text.per_layer_config)
    return [text] * getattr(text, "num_hidden_layers", 1)


def attention_heads(config: Any) -> list[Heads]:
    """The heads of each layer that has attention, as far as the config tells. It serves estimates, not results."""
    text, found = text_config(config), []
    kinds = getattr(text, "layer_types", None) or getattr(text, "layers_block_type", None) or ()
    for at, layer in enumerate(layer_configs(config)):
        kind = kinds[at] if at < len(kinds) else "attention"
        attends = "hybrid" in kind or "attention" in kind and kind != "linear_attention"
        if not attends or not (heads := _number(layer, "num_attention_heads")):
            continue
        if latent := _number(layer, "qk_head_dim"):  # we cache its keys and values at their full size
            found.append(Heads(heads, heads, latent))
        else:
            size = _number(layer, "head_dim") or layer.hidden_size // heads
            found.append(Heads(heads, _number(layer, "num_key_value_heads") or heads, size))
    return found


def expert_counts(config: Any) -> tuple[int, int]:
    """An MoE's experts in a layer, and how many of them a token is sent to. Zeros for a dense model."""
    text = layer_configs(config)[-1]
    experts = _number(text, "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
    return experts, experts and _number(text, "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")


def _number(config: Any, *names: str) -> int:
    return next((value for name in names if isinstance(value := getattr(config, name, None), int) and value), 0)


def text_parts(model: Any) -> list[nn.Module]:
    """The language model and its head. They leave out a multimodal model's towers and what joins them to the text."""
    if text_config(model.config) is model.config:
        return [model]
    return [model.get_decoder(), model.get_output_embeddings()]


def modules_for_text(model: Any) -> dict[str, nn.Module]:
    """The modules that a pass over text may need, by name: all but those of the towers, unless they are trained."""
    if trains_tower(model.config):
        return dict(model.named_modules(remove_duplicate=False))
    decoder = text_parts(model)[0]
    others = [each for each in model.modules() if isinstance(each, PreTrainedModel) and decoder not in each.modules()]
    towers = {module for other in others for module in other.modules()} - set(decoder.modules())
    return {name: module for name, module in model.named_modules(remove_duplicate=False) if module not in towers}


def text_weights(model: Any) -> dict[str, Tensor]:
    """The parameters and the stored buffers of `modules_for_text`. A tied weight is there under each of its names."""
    found: dict[str, Tensor] = {}
    for prefix, module in modules_for_text(model).items():
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and name not in module._non_persistent_buffers_set:
                found[f"{prefix}.{name}".lstrip(".")] = tensor
    return found


def blocks(model: Any) -> dict[str, nn.Module]:
    """The language model's repeated layers, by name."""
    text, found = set(text_parts(model)[0].modules()), dict[str, nn.Module]()
    inside: set[nn.Module] = set()
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and module in text and module not in inside:
            found |= {f"{name}.{at}": block for at, block in module.named_children() if any(block.children())}
            inside.update(module.modules())
    return found


def mixture_in(block: nn.Module) -> Any:
    """The module of a block that has its `experts` and their router, or None."""
    return next((each for each in block.modules() if isinstance(getattr(each, "experts", None), nn.Module)), None)


def router_of(mixture: Any) -> nn.Module | None:
    return getattr(mixture, "gate", None) or getattr(mixture, "router", None)


def is_recurrent(module: nn.Module) -> bool:
    """Whether a module mixes tokens by a convolution or a recurrence."""
    return any(isinstance(child, nn.Conv1d) for child in module.children())


def shape_of(weight: Tensor) -> Any:
    """A weight's shape, which for one in 4 bits is not that of its storage."""
    return getattr(getattr(weight, "quant_state", None), "shape", weight.shape)
