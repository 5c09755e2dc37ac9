"""Reads a model's architecture from its Hugging Face config, without loading its weights."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict

from tx.error import TxError

FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe")


class Architecture(BaseModel):
    model_config = ConfigDict(frozen=True)

    folder: Path
    family: str
    vocabulary: int
    context: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    frequencies: tuple[float, ...]  # rotary: each turns two of a head's features
    qk_norms: bool
    gated_attention: bool
    centered_norms: bool  # they multiply by 1 + weight
    epsilon: float
    tied: bool
    end_ids: tuple[int, ...]
    sparse: tuple[bool, ...]  # for each layer, whether its MLP is a mixture
    recurrent: tuple[bool, ...]  # for each layer, whether it has the gated delta rule in place of attention
    delta_key_heads: int = 0
    delta_key_size: int = 0
    delta_values: int = 0  # features, over all heads
    experts: int = 0
    chosen_experts: int = 0
    expert_intermediate: int = 0
    shared_intermediate: int = 0
    normalize_shares: bool = False

    @property
    def delta_keys(self) -> int:
        return self.delta_key_heads * self.delta_key_size


def open_model(name: str) -> Architecture:
    """Returns a model's architecture, downloading the model if need be.

    Refuses one that tx would not compute exactly.
    """
    from huggingface_hub import snapshot_download
    from transformers import AutoConfig, GenerationConfig

    try:
        folder = Path(name).expanduser()
        if not folder.is_dir():
            folder = Path(snapshot_download(name, allow_patterns=["config.json"]))
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        _check(name, config)
        if not Path(name).expanduser().is_dir():
            patterns = ["*.safetensors", "*.json", "*.jinja"]
            folder = Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
        has_generation = (folder / "generation_config.json").exists()
        ends = GenerationConfig.from_pretrained(folder).eos_token_id if has_generation else None
    except TxError:
        raise
    except Exception as error:  # the hub's client and transformers raise many kinds
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise TxError(f"cannot open the model '{name}', as a folder or on the hub: {reason}") from error
    for pattern in ("*.safetensors", "tokenizer.json"):
        if not any(folder.glob(pattern)):
            raise TxError(f"the model '{name}' has no {pattern}")
    return _describe(folder.resolve(), config, config.get_text_config().eos_token_id if ends is None else ends)


def _family(config: Any) -> str:
    return config.model_type.removesuffix("_text")  # a multimodal family's text model may be saved alone


def _check(name: str, whole: Any) -> None:
    if _family(whole) not in FAMILIES:
        raise TxError(f"'{name}' is a {whole.model_type} model; tx runs {', '.join(FAMILIES)}")
    config = whole.get_text_config()
    rope, hybrid = config.rope_parameters, _family(whole).startswith("qwen3_5")
    unknown = set(config.layer_types if hybrid else ()) - {"full_attention", "linear_attention"}
    refused = {
        "quantized weights": any(getattr(each, "quantization_config", None) for each in (whole, config)),
        "a sliding window": getattr(config, "use_sliding_window", False),
        f"layers of {', '.join(sorted(unknown))}": unknown,
        f"the activation {config.hidden_act}": config.hidden_act != "silu",
        f"{rope['rope_type']} RoPE": rope["rope_type"] not in ("default", "llama3"),
        "partial RoPE": rope.get("partial_rotary_factor", 1) != 1 and not hybrid,
    }
    for feature, present in refused.items():
        if present:
            raise TxError(f"'{name}' has {feature}, which tx does not offer")


def _describe(folder: Path, whole: Any, ends: int | list[int] | None) -> Architecture:
    config, family = whole.get_text_config(), _family(whole)
    layers, hybrid = range(config.num_hidden_layers), family.startswith("qwen3_5")
    more: dict[str, Any] = {"sparse": [False] * len(layers), "recurrent": [False] * len(layers)}
    if hybrid:
        more |= {
            "recurrent": [kind == "linear_attention" for kind in config.layer_types],
            "delta_key_heads": config.linear_num_key_heads,
            "delta_key_size": config.linear_key_head_dim,
            "delta_values": config.linear_num_value_heads * config.linear_value_head_dim,
        }
    if family.endswith("_moe"):
        more |= {
            "sparse": [
                hybrid or at not in config.mlp_only_layers and (at + 1) % config.decoder_sparse_step == 0
                for at in layers
            ],
            "experts": config.num_experts,
            "chosen_experts": config.num_experts_per_tok,
            "expert_intermediate": config.moe_intermediate_size,
            "shared_intermediate": config.shared_expert_intermediate_size if hybrid else 0,
            "normalize_shares": hybrid or config.norm_topk_prob,
        }
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return Architecture(
        folder=folder,
        family=family,
        vocabulary=config.vocab_size,
        context=config.max_position_embeddings,
        hidden=config.hidden_size,
        intermediate=0 if all(more["sparse"]) else config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=head_size,
        frequencies=_frequencies(config.rope_parameters, head_size),
        qk_norms=family.startswith("qwen3"),
        gated_attention=hybrid,
        centered_norms=hybrid,
        epsilon=config.rms_norm_eps,
        tied=whole.tie_word_embeddings,
        end_ids=(ends,) if isinstance(ends, int) else tuple(ends or ()),
        **more,
    )


def _frequencies(rope: dict[str, Any], head_size: int) -> tuple[float, ...]:
    """Qwen3.5's positions have three parts, which for text are equal, so it needs nothing more."""
    size = int(head_size * rope.get("partial_rotary_factor", 1))
    frequencies = rope["rope_theta"] ** (-np.arange(0, size, 2) / size)
    if rope["rope_type"] == "llama3":  # slow waves are stretched, fast ones kept, and those between blended
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        kept = np.clip((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1)
        frequencies *= kept + (1 - kept) / rope["factor"]
    return tuple(frequencies.tolist())
