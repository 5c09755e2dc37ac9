"""Where each row of a rank's Megatron-Core parameters lies in transformers' tensors. It serves both directions."""

import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"

_OUTSIDE_LAYERS = {
    "embedding.word_embeddings.weight": EMBEDDING,
    "decoder.final_layernorm.weight": "model.norm.weight",
    "output_layer.weight": HEAD,
    "output_layer.bias": "lm_head.bias",
}
_RENAMED = {
    "input_layernorm": "input_layernorm",
    "self_attention.q_layernorm": "self_attn.q_norm",
    "self_attention.k_layernorm": "self_attn.k_norm",
    "self_attention.linear_proj": "self_attn.o_proj",
    "pre_mlp_layernorm": "post_attention_layernorm",
    "mlp.linear_fc2": "mlp.down_proj",
    "mlp.router": "mlp.gate",
}

type Region = tuple[int | slice, ...]  # in a layer's experts, it starts with the index of one


class Block(NamedTuple):
    """Maps some rows of a parameter to a tensor of transformers: `parameter[rows]` is `tensors[name][region]`."""

    rows: slice
    name: str
    region: Region


def find_blocks(model: Any, stock: Any) -> dict[nn.Parameter, list[Block]]:
    """Finds the blocks of each parameter of this rank's `model`. Rows that pad the vocabulary are in no block."""
    found = {}
    for name, parameter in model.named_parameters():
        if inside := re.fullmatch(r"decoder\.layers\.(\d+)\.(.+)\.(weight|bias)", name):
            layer = model.decoder.layers[int(inside[1])]
            prefix = f"model.layers.{layer.layer_number - 1}."
            blocks = _in_layer(layer, inside[2], inside[3], parameter)
            found[parameter] = [block._replace(name=prefix + block.name) for block in blocks]
        else:
            ours = _OUTSIDE_LAYERS[name]
            ours = EMBEDDING if ours == HEAD and model.share_embeddings_and_output_weights else ours
            first = len(parameter) * model.tp_group.rank() if _is_split(parameter) else 0
            found[parameter] = list(_window([(ours, 0, len(stock.get_parameter(ours)))], first, len(parameter)))
    return found


def _in_layer(layer: Any, module: str, kind: str, parameter: nn.Parameter) -> Iterator[Block]:
    config, rank, rows = layer.config, layer.self_attention.tp_group.rank(), len(parameter)
    if module == "self_attention.linear_qkv":  # a group's queries, its key and its value, and then the next group
        sizes = {"q": config.num_attention_heads // config.num_query_groups, "k": 1, "v": 1}
        spans = [
            (f"self_attn.{part}_proj.{kind}", group * heads * config.kv_channels, heads * config.kv_channels)
            for group, (part, heads) in itertools.product(range(config.num_query_groups), sizes.items())
        ]
        yield from _window(spans, rank * rows, rows)
    elif module == "mlp.linear_fc1":  # this rank's part of the gate, and then of the other half
        spans = [(f"mlp.{half}_proj.{kind}", rank * rows // 2, rows // 2) for half in ("gate", "up")]
        yield from _window(spans, 0, rows)
    elif expert := re.fullmatch(r"mlp\.experts\.local_experts\.(\d+)\.linear_fc([12])", module):
        index, rank = layer.mlp.local_expert_indices[int(expert[1])], layer.mlp.experts.tp_group.rank()
        if expert[2] == "2":
            yield Block(slice(None), "mlp.experts.down_proj", (index, slice(None), _part(rank, parameter.shape[1])))
            return
        firsts = (rank * rows // 2, config.moe_ffn_hidden_size + rank * rows // 2)
        for block in _window([("mlp.experts.gate_up_proj", first, rows // 2) for first in firsts], 0, rows):
            yield block._replace(region=(index, *block.region))
    else:
        columns = [_part(rank, parameter.shape[1])] if _is_split(parameter) else []
        yield Block(slice(None), f"{_RENAMED[module]}.{kind}", (slice(None), *columns))


def _window(spans: list[tuple[str, int, int]], first: int, rows: int) -> Iterator[Block]:
    """The blocks of a parameter that holds part of some spans.

    Spans (name, first row, rows) lie end to end, and a parameter holds `rows` of them from `first`.
    """
    at = -first
    for name, offset, size in spans:
        start, stop = max(at, 0), min(at + size, rows)
        if start < stop:
            yield Block(slice(start, stop), name, (slice(offset + start - at, offset + stop - at),))
        at += size


def _part(rank: int, size: int) -> slice:
    return slice(rank * size, (rank + 1) * size)


def _is_split(parameter: nn.Parameter) -> bool:
    return getattr(parameter, "tensor_model_parallel", False)
