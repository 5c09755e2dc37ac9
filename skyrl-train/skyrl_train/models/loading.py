"""Loads any of transformers' causal language models, or builds one without weights."""

import copy
import functools
import importlib.util
import logging
import sys
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    BitsAndBytesConfig,
    PreTrainedConfig,
)

from skyrl_train.error import ConfigError, ModelError, first_line
from skyrl_train.models.anatomy import modules_for_text, text_parts, trains_tower, with_trained_tower
from skyrl_train.models.matmul import FastLinear

# A config.json can name kernels on the hub under these keys, and transformers would fetch and run them.
_OWN_KERNELS = ("_attn_implementation", "_experts_implementation")


def read_config(path: str, tower: bool = False) -> PreTrainedConfig:
    """With `tower`, the config of a model whose vision tower is trained."""
    config = AutoConfig.from_pretrained(path, trust_remote_code=False)
    for name in _OWN_KERNELS:
        setattr(config, name, None)
    return with_trained_tower(config) if tower else config


def auto_classes(config: Any) -> list[Any]:
    """The kinds of language model that transformers can make of a config. The first is the one that we train."""
    kinds = (
        (AutoModelForCausalLM, MODEL_FOR_CAUSAL_LM_MAPPING),
        (AutoModelForImageTextToText, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING),
    )
    found = [auto for auto, mapping in kinds if type(config) in mapping]
    return found[-1:] if hasattr(config, "trains_tower") else found


def quantization_of(config: Any) -> str | None:
    """The method by which a model's stored weights are quantized."""
    stored = getattr(config, "quantization_config", None)
    return (
        (stored if isinstance(stored, dict) else vars(stored)).get("quant_method", "bitsandbytes") if stored else None
    )


def skeleton(config: Any, auto: Any = None) -> Any:
    """The stock model's layers and shapes, with no weights behind them."""
    return _from_config(config, torch.device("meta"), auto)


def load_policy(
    path: str,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
    quantization: str | None = None,
    *,
    tower: bool = False,
) -> Any:
    """Loads a model whose matrices are in `dtype`. Its vectors and its residual stream are float32 all the same.

    With `quantization`, which can be `nf4`, its linear layers are quantized as they load. With `tower`, its vision
    tower is trained too.
    """
    options: dict[str, Any] = {}
    if quantization:
        require_bitsandbytes()
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type=quantization, bnb_4bit_compute_dtype=dtype
        )
    model = load_stock(path, dtype, device=device, tower=tower, **options)
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):  # or it repacks its weight in place, for inference alone
            module.support_avx512bf16_for_cpu = False
            module.compute_dtype = dtype
    for parameter in model.parameters():
        if parameter.dim() < 2 and parameter.is_floating_point() and parameter.dtype != torch.float32:
            torch.utils.swap_tensors(parameter, nn.Parameter(parameter.detach().float()))
    model = _as_policy(model)
    return model if getattr(model, "is_quantized", False) else model.to(device)


def load_stock(
    path: str, dtype: Any, auto: Any = None, *, device: torch.device | None = None, tower: bool = False, **options: Any
) -> Any:
    """Loads a model as transformers does, into host memory. Only one that is quantized goes straight to `device`."""
    try:
        config = read_config(path, tower)
        if quantized := "quantization_config" in options or quantization_of(config):
            import_bitsandbytes()
        model, report = (auto or auto_classes(config)[0]).from_pretrained(
            path,
            config=config,
            dtype=dtype,
            device_map={"": device or "cpu"} if quantized else None,
            attn_implementation="eager",
            use_safetensors=True,
            trust_remote_code=False,
            use_kernels=False,  # or on a GPU transformers would run layers that it fetches from the hub
            output_loading_info=True,
            **options,
        )
    except Exception as error:
        raise ModelError(f"cannot load the weights of '{path}': {first_line(error)}") from error
    if missing := sorted(report["missing_keys"]):  # transformers would fill them at random
        raise ModelError(f"'{path}' lacks {len(missing)} of its weights, such as {missing[0]}")
    return model


def build_policy(config: Any, device: torch.device) -> Any:
    """Builds the same model as `load_policy`, but with random weights, or none on the meta device."""
    return _as_policy(_from_config(config, device))


def make_tables(model: Any, device: torch.device) -> None:
    """Works out the buffers that no file holds, such as a rotation's frequencies, for a model on the meta device."""
    for module in modules_for_text(model).values():
        for name in module._non_persistent_buffers_set:
            if (table := module._buffers.get(name)) is not None:
                module._buffers[name] = torch.zeros_like(table, device="cpu")
    with torch.random.fork_rng(devices=[]):
        model.initialize_weights()  # as `from_pretrained` does for them
    for module in model.modules():
        for name, table in module._buffers.items():
            if table is not None and not table.is_meta:
                module._buffers[name] = table.to(device)


def decoder_first(model: Any) -> Any:
    """transformers takes a model's device and type from its first weight, which may be that of a tower left blank."""
    parts = text_parts(model)
    for parent in list(model.modules()) if parts[0] is not model else ():
        if parts[0] is not parent and parts[0] in parent.modules():
            parent._modules = dict(sorted(parent._modules.items(), key=lambda pair: not _holds(pair[1], parts[0])))
    return model


def _holds(module: nn.Module | None, part: nn.Module) -> bool:
    return module is not None and part in module.modules()


def require_bitsandbytes() -> None:
    if not import_bitsandbytes():
        raise ConfigError("a quantized model needs bitsandbytes; install skyrl-train's extra 'quantization'")


@functools.cache
def import_bitsandbytes() -> bool:
    """Imports bitsandbytes if it is installed. Call this before peft or transformers can.

    Its import would fetch a kernel from the hub through the `kernels` package, so that is hidden meanwhile.
    """
    if importlib.util.find_spec("bitsandbytes") is None:
        return False
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # or it asks for that package
    modules: dict[str, Any] = sys.modules
    kernels, modules["kernels"] = modules.get("kernels"), None
    try:
        importlib.import_module("bitsandbytes")
    finally:
        modules.update(kernels=kernels) if kernels else modules.pop("kernels")
    return True


def _from_config(config: Any, device: torch.device, auto: Any = None) -> Any:
    with device:
        made = (auto or auto_classes(config)[0]).from_config(
            copy.deepcopy(config), dtype=torch.float32, attn_implementation="eager", trust_remote_code=False
        )
    for module in made.modules() if device.type == "meta" else ():
        for name, weight in module._parameters.items():
            if weight is not None and not weight.is_meta:  # some ways to draw one pass over the default device
                module._parameters[name] = nn.Parameter(weight.to(device), weight.requires_grad)
    return decoder_first(made).eval()  # dropout must stay off: the learner computes what the sampler did


def _as_policy(model: Any) -> Any:
    trained = {parameter for part in text_parts(model) for parameter in part.parameters()}
    for name, parameter in model.named_parameters():
        parameter.requires_grad &= parameter in trained or trains_tower(model.config) and "audio" not in name
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = FastLinear
    model.get_input_embeddings().register_forward_hook(_in_float32)
    return decoder_first(model)


def _in_float32(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return output.float()
