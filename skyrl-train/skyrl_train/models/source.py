"""Finds a model and its tokenizer, refuses one that cannot be trained, and turns odd kinds into plain folders."""

import functools
import hashlib
import json
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import filelock
import torch
from huggingface_hub import cached_assets_path
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from transformers import AutoModelForImageTextToText, AutoTokenizer, GenerationConfig, PreTrainedConfig
from transformers.quantizers import AutoQuantizationConfig
from transformers.utils import IMAGE_PROCESSOR_NAME, PROCESSOR_NAME, cached_file

from skyrl_train import storage
from skyrl_train.config.trainer import VisionConfig
from skyrl_train.error import ModelError, first_line
from skyrl_train.models.anatomy import context_length, text_config, text_weights
from skyrl_train.models.distributed import ALONE
from skyrl_train.models.loading import auto_classes, load_stock, quantization_of, read_config, skeleton
from skyrl_train.models.lora import import_peft
from skyrl_train.models.saving import copy_configs, export_model, save_tokenizer
from skyrl_train.models.stored_weights import weight_files
from skyrl_train.models.vision import Vision

logger = logging.getLogger(__name__)

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
DEQUANTIZED = ("fp8", "mxfp4")  # transformers has no backward pass through these, and can turn them into bfloat16


@dataclass(frozen=True, eq=False)
class ModelSource:
    """A model's config, tokenizer and end ids: all but its weights, so it is cheap to get."""

    path: str
    config: Any
    tokenizer: Any
    end_ids: tuple[int, ...]
    base: "ModelSource | None" = None  # if `path` is a peft adapter
    vision: Vision | None = None  # if it takes pictures

    @property
    def context(self) -> int:
        return context_length(self.config)

    @property
    def vocabulary(self) -> int:
        return text_config(self.config).vocab_size

    @property
    def quantized(self) -> bool:
        """Whether its weights are still quantized once they are loaded."""
        return self.base is None and quantization_of(self.config) == "bitsandbytes"

    @functools.cached_property
    def weights_path(self) -> str:
        """Where transformers, SGLang and vLLM can load its weights from.

        An adapter is first merged into its base, and FP8 or MXFP4 dequantized, once, in the Hugging Face cache.
        """
        if self.base is not None:
            files = [str(cached_file(self.path, name)) for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)]
            return _prepared(self, [*files, *weight_files(self.base.weights_path)], _merge_adapter)
        if quantization_of(self.config) in DEQUANTIZED:
            return _prepared(self, weight_files(self.path), _dequantize)
        return self.path


def open_model(path: str, key: str = "trainer.policy.model.path", *, computed_here: bool = True) -> ModelSource:
    """Reads a model's config and tokenizer. `key` is the setting that gave the path.

    A model that is not `computed_here`, but on a Tinker server, needs only a tokenizer.
    """
    path = str(Path(path).expanduser()) if path.startswith("~") else path
    if (base_path := _base_of(path)) is not None:
        base = open_model(base_path, f"the base of the adapter '{path}'", computed_here=computed_here)
        tokenizer = _read_tokenizer(path) if _find(path, "tokenizer_config.json") else base.tokenizer
        return ModelSource(path, base.config, tokenizer, base.end_ids, base)
    try:
        config = _read_config(path, key)
        _check_kind(config, path)
        tokenizer = _read_tokenizer(path)
    except ModelError:
        if computed_here or not _find(path, "tokenizer_config.json"):
            raise
        tokenizer = _read_tokenizer(path, config=PreTrainedConfig())
        config = PreTrainedConfig.from_dict({"vocab_size": len(tokenizer)})
    try:
        ends = GenerationConfig.from_pretrained(path).eos_token_id
    except OSError:  # the file is optional
        ends = getattr(config, "eos_token_id", None) or getattr(text_config(config), "eos_token_id", None)
    return ModelSource(path, config, tokenizer, (ends,) if isinstance(ends, int) else tuple(ends or ()))


def with_vision(source: ModelSource, keys: VisionConfig) -> ModelSource:
    """The model with its `vision`, and its tokenizer with a `picture_format`, if it has a tower and a processor."""
    path, config = (source.base or source).path, source.config
    settings = keys.processor_kwargs, keys.cache_gb * 1e9, keys.fetch_urls
    if AutoModelForImageTextToText not in auto_classes(config) or getattr(config, "image_token_id", None) is None:
        return source
    if not _find(path, IMAGE_PROCESSOR_NAME) and not _find(path, PROCESSOR_NAME):
        return source
    vision = Vision(path, config, lambda: source.weights_path, *settings)
    source.tokenizer.picture_format = vision.format
    if file := _find(source.path, "chat_template.json"):  # where older models keep the template that shows pictures
        source.tokenizer.chat_template = json.loads(Path(file).read_bytes())["chat_template"]
    return replace(source, vision=vision)


def _check_kind(config: Any, path: str) -> None:
    if not auto_classes(config) or config.is_encoder_decoder:
        reason = f"a '{config.model_type}' model is no causal language model"
    elif (method := quantization_of(config)) not in (None, "bitsandbytes", *DEQUANTIZED):
        reason = (
            f"its weights are quantized by {method}, and we take only bitsandbytes, FP8 and MXFP4. Start from the "
            "model that it was made of; trainer.policy.model.quantization=nf4 makes that as small"
        )
    else:
        return
    raise ModelError(f"cannot train '{path}': {reason}")


def _read_config(path: str, key: str) -> PreTrainedConfig:
    if Path(path).is_dir() and not Path(path, "config.json").is_file():
        raise ModelError(f"{key}: the folder '{path}' has no config.json")
    try:
        return read_config(path)
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise ModelError(
                f"cannot train '{path}': it needs code of its own, and we run only the models that transformers has"
            ) from error
        if isinstance(error, OSError | HFValidationError | HfHubHTTPError) and not Path(path).is_dir():
            raise ModelError(
                f"{key}: '{path}' is not a folder, nor a model that the Hugging Face hub gives us. "
                "Check the spelling and the connection; a private or gated model needs HF_TOKEN"
            ) from error
        raise ModelError(f"cannot read the config of '{path}': {first_line(error)}") from error


def _read_tokenizer(path: str, **options: Any) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=False, **options)
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # which transformers makes up when it finds no files
            raise ValueError("it has no vocabulary; the model needs its tokenizer.json and tokenizer_config.json")
        return tokenizer
    except Exception as error:
        raise ModelError(f"cannot load the tokenizer of '{path}': {first_line(error)}") from error


def _find(path: str, name: str) -> str | None:
    try:
        return cached_file(path, name)
    except (OSError, HFValidationError, HfHubHTTPError):
        return None


def _base_of(path: str) -> str | None:
    """The base model of a peft adapter, or None if `path` is no adapter."""
    if _find(path, "config.json") or (file := _find(path, ADAPTER_CONFIG)) is None:
        return None
    try:
        base = json.loads(Path(file).read_bytes())["base_model_name_or_path"]
    except (ValueError, LookupError, TypeError):
        base = None
    if not base or not isinstance(base, str) or not _find(base, "config.json") and _find(base, ADAPTER_CONFIG):
        raise ModelError(f"{file} must name a whole model as its base_model_name_or_path")
    if not _find(path, ADAPTER_WEIGHTS):
        raise ModelError(f"the adapter '{path}' has no {ADAPTER_WEIGHTS}")
    return base


def _prepared(source: ModelSource, made_of: list[str], write: Callable[[ModelSource, Path], None]) -> str:
    stamps = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in map(Path, made_of)]
    parent = cached_assets_path("skyrl-train", "models", hashlib.sha256(json.dumps(stamps).encode()).hexdigest()[:16])
    folder = parent / (Path(source.path).name or "model")  # an engine is known by its model's name
    with filelock.FileLock(parent / ".lock"):  # a machine's ranks all ask at once
        if not folder.exists():
            logger.info("writing '%s' as a plain model to %s", source.path, folder)
            with storage.write_folder(folder) as partial:
                write(source, partial)
                save_tokenizer(partial, source.tokenizer)
    return str(folder)


def _merge_adapter(source: ModelSource, folder: Path) -> None:
    peft = import_peft()
    assert source.base is not None
    base, factors = source.base.weights_path, peft.load_peft_weights(source.path, device="cpu")
    layers = {name.removeprefix("base_model.model.").partition(".lora_")[0] for name in factors}
    # A multimodal model's layers have other names with its towers than without.
    auto = max(auto_classes(source.config), key=lambda auto: len(layers & _layer_names(source.config, auto)))
    try:
        model = load_stock(base, torch.float32, auto)
        model = model.dequantize() if source.base.quantized else model
        settings = peft.PeftConfig.from_pretrained(source.path)
        adapted = peft.get_peft_model(model, settings)
        report: Any = peft.set_peft_model_state_dict(adapted, factors)
        if unused := report.unexpected_keys:
            raise ValueError(f"its base has no place for {unused[0]}")
        merged = adapted.merge_and_unload()
    except (ValueError, RuntimeError, AttributeError) as error:
        raise ModelError(f"cannot merge the adapter '{source.path}' into its base: {first_line(error)}") from error
    export_model(folder, base, source.config, text_weights(merged), ALONE, auto=auto)


def _layer_names(config: Any, auto: Any) -> set[str]:
    return {name for name, _ in skeleton(config, auto).named_modules()}


def _dequantize(source: ModelSource, folder: Path) -> None:
    settings = AutoQuantizationConfig.from_dict({**source.config.quantization_config, "dequantize": True})
    model = load_stock(source.path, torch.bfloat16, auto_classes(source.config)[-1], quantization_config=settings)
    model._weight_conversions = None  # or saving would undo the dequantizing too
    model.save_pretrained(folder)
    copy_configs(folder, source.path, torch.bfloat16)
