"""Finding a model, refusing one that we cannot compute exactly, and loading it."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig, PreTrainedConfig

from skyrl_train.error import ModelError
from skyrl_train.models.layers import GatedMlp, RmsNorm
from skyrl_train.models.matmul import FastLinear
from skyrl_train.models.tree_attention import TREE_ATTENTION

ARCHITECTURES = ("llama", "qwen2", "qwen3", "qwen3_moe")
# The others rotate by the length of the whole batch, so a token's value would depend on what it is packed with.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
# A config.json can name kernels on the hub under these keys, and transformers would fetch and run them.
_OWN_KERNELS = ("_attn_implementation", "_experts_implementation")


@dataclass(frozen=True, eq=False)
class ModelSource:
    """A model's config, tokenizer and end ids: all but its weights, so it is cheap to get."""

    path: str
    config: Any
    tokenizer: Any
    end_ids: tuple[int, ...]


def open_model(path: str, key: str = "trainer.policy.model.path") -> ModelSource:
    """Reads a model's config and tokenizer, and refuses an unsupported model.

    `key` is the setting that gave the path.
    """
    path = str(Path(path).expanduser()) if path.startswith("~") else path
    config = _read_config(path, key)
    check_supported(config, path)
    try:
        tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=False)
    except Exception as error:
        raise ModelError(f"cannot load the tokenizer of '{path}': {_first_line(error)}") from error
    try:
        ends = GenerationConfig.from_pretrained(path).eos_token_id
    except OSError:  # the file is optional
        ends = config.eos_token_id
    return ModelSource(path, config, tokenizer, (ends,) if isinstance(ends, int) else tuple(ends or ()))


def check_supported(config: Any, path: str) -> None:
    if config.model_type not in ARCHITECTURES:
        reason = f"its architecture is '{config.model_type}', and the supported ones are {', '.join(ARCHITECTURES)}"
    elif _slides(config):
        reason = "it uses sliding-window attention"
    elif (rope := config.rope_parameters["rope_type"]) not in ROPE_TYPES:
        reason = f"its RoPE type is '{rope}', and the supported ones are {', '.join(ROPE_TYPES)}"
    elif getattr(config, "quantization_config", None):
        reason = "its weights are quantized"
    else:
        return
    raise ModelError(f"cannot train '{path}': {reason}")


def skeleton(config: Any) -> Any:
    """The model's layers and shapes, with no weights behind them."""
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(copy.deepcopy(config))


def load_policy(path: str, device: torch.device) -> Any:
    """The model in float32, with tree attention. Its forward needs `tree=` and `position_ids=`."""
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            path,
            config=_stored_config(path),
            dtype=torch.float32,
            attn_implementation=TREE_ATTENTION,
            use_safetensors=True,
            trust_remote_code=False,
            use_kernels=False,  # or on a GPU transformers would run layers that it fetches from the hub
            output_loading_info=True,
        )
    except Exception as error:
        raise ModelError(f"cannot load the weights of '{path}': {_first_line(error)}") from error
    model, report = loaded
    if missing := sorted(report["missing_keys"]):  # transformers would fill them at random
        raise ModelError(f"'{path}' lacks {len(missing)} of its weights, such as {missing[0]}")
    return _with_our_layers(model).to(device)


def build_policy(config: Any, device: torch.device) -> Any:
    """Builds the same model as `load_policy`, but with random weights, or none on the meta device."""
    with device:
        model = AutoModelForCausalLM.from_config(
            copy.deepcopy(config), dtype=torch.float32, attn_implementation=TREE_ATTENTION
        )
    return _with_our_layers(model)


def _with_our_layers(model: Any) -> Any:
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = FastLinear
    for layer in model.model.layers:
        layer.input_layernorm = RmsNorm(layer.input_layernorm)
        layer.post_attention_layernorm = RmsNorm(layer.post_attention_layernorm)
        if model.config.hidden_act == "silu" and hasattr(layer.mlp, "down_proj"):
            layer.mlp = GatedMlp(layer.mlp)
    return model


def _stored_config(path: str) -> PreTrainedConfig:
    config = AutoConfig.from_pretrained(path, trust_remote_code=False)
    for name in _OWN_KERNELS:
        setattr(config, name, None)
    return config


def _read_config(path: str, key: str) -> PreTrainedConfig:
    if Path(path).is_dir() and not Path(path, "config.json").is_file():
        raise ModelError(f"{key}: the folder '{path}' has no config.json")
    try:
        return _stored_config(path)
    except (OSError, HFValidationError, HfHubHTTPError) as error:
        if not Path(path).is_dir():
            raise ModelError(
                f"{key}: '{path}' is not a folder, nor a model that the Hugging Face hub gives us. "
                "Check the spelling and the connection; a private or gated model needs HF_TOKEN"
            ) from error
        raise ModelError(f"cannot read the config of '{path}': {_first_line(error)}") from error
    except Exception as error:
        raise ModelError(f"cannot read the config of '{path}': {_first_line(error)}") from error


def _slides(config: Any) -> bool:
    if layer_types := getattr(config, "layer_types", None):
        return set(layer_types) != {"full_attention"}
    return config.model_type != "llama" and config.sliding_window is not None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
