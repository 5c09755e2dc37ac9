"""Reads a model's architecture from its Hugging Face config, without loading its weights."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict

from tx.error import TxError

FAMILIES = ("llama", "qwen3", "qwen3_moe")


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
    frequencies: tuple[float, ...]  # rotary: half a head's size of them
    epsilon: float
    tied: bool
    end_ids: tuple[int, ...]
    sparse: tuple[bool, ...]  # for each layer, whether its MLP is a mixture
    experts: int = 0
    chosen_experts: int = 0
    expert_intermediate: int = 0
    normalize_shares: bool = False

    @property
    def head_size(self) -> int:
        return 2 * len(self.frequencies)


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
    return _describe(folder.resolve(), config, config.eos_token_id if ends is None else ends)


def _check(name: str, config: Any) -> None:
    if config.model_type not in FAMILIES:
        raise TxError(f"'{name}' is a {config.model_type} model; tx runs {', '.join(FAMILIES)}")
    rope = config.rope_parameters
    refused = {
        "quantized weights": getattr(config, "quantization_config", None),
        "a sliding window": getattr(config, "use_sliding_window", False),
        f"the activation {config.hidden_act}": config.hidden_act != "silu",
        f"{rope['rope_type']} RoPE": rope["rope_type"] not in ("default", "llama3"),
        "partial RoPE": rope.get("partial_rotary_factor", 1) != 1,
    }
    for feature, present in refused.items():
        if present:
            raise TxError(f"'{name}' has {feature}, which tx does not offer")


def _describe(folder: Path, config: Any, ends: int | list[int] | None) -> Architecture:
    layers, mixture = range(config.num_hidden_layers), config.model_type == "qwen3_moe"
    experts: dict[str, Any] = {}
    if mixture:
        experts = {
            "experts": config.num_experts,
            "chosen_experts": config.num_experts_per_tok,
            "expert_intermediate": config.moe_intermediate_size,
            "normalize_shares": config.norm_topk_prob,
        }
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return Architecture(
        folder=folder,
        family=config.model_type,
        vocabulary=config.vocab_size,
        context=config.max_position_embeddings,
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        frequencies=_frequencies(config.rope_parameters, head_size),
        epsilon=config.rms_norm_eps,
        tied=config.tie_word_embeddings,
        end_ids=(ends,) if isinstance(ends, int) else tuple(ends or ()),
        sparse=tuple(
            mixture and at not in config.mlp_only_layers and (at + 1) % config.decoder_sparse_step == 0 for at in layers
        ),
        **experts,
    )


def _frequencies(rope: dict[str, Any], head_size: int) -> tuple[float, ...]:
    frequencies = rope["rope_theta"] ** (-np.arange(0, head_size, 2) / head_size)
    if rope["rope_type"] == "llama3":  # slow waves are stretched, fast ones kept, and those between blended
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        kept = np.clip((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1)
        frequencies *= kept + (1 - kept) / rope["factor"]
    return tuple(frequencies.tolist())
