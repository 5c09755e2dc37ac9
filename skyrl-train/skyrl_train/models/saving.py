"""Writes a model's folder in the likeness of its base's, so that it loads wherever the base does.

The tensors keep their names and layout. The config and the tokenizer are copied, because transformers would write them
anew in a form that its older releases misread.
"""

import itertools
import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from skyrl_train.models.distributed import Ranks
from skyrl_train.models.loading import read_config
from skyrl_train.models.stored_weights import StoredWeights

FILE_BYTES = 2 * 10**9  # one file's tensors are in host memory together
GENERATION = "generation_config.json"
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_TOKENIZER_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")


def export_model(
    folder: Path,
    path: str,
    config: Any,
    weights: Mapping[str, Tensor],
    ranks: Ranks,
    dtype: torch.dtype = torch.float32,
    auto: Any = None,
) -> None:
    """Writes `weights`, and beside them the tensors of the base that they lack, such as a vision tower's.

    `path` and `config` are the base model's. Each read of `weights` may be a collective.
    """
    with ranks.together():
        stored = StoredWeights(path, config, auto)
    ours = stored.as_in_files(weights)
    with ranks.together():
        try:
            if ranks.rank == 0:
                cast = ((key, each.to(dtype) if each.is_floating_point() else each) for key, each in ours)
                _write_files(folder, itertools.chain(cast, stored.others(weights)))
                copy_configs(folder, path, dtype)
        finally:
            for _ in ours:  # a rank that does not write, or no longer can, still takes its part in each read
                pass


def copy_configs(folder: Path, path: str, dtype: torch.dtype) -> None:
    """Copies the configs of the model at `path`, changed only to say that the weights are plain ones in `dtype`."""
    config = json.loads(Path(str(cached_file(path, "config.json"))).read_bytes())
    for part in (config, *(each for each in config.values() if isinstance(each, dict))):
        part.pop("quantization_config", None)
        part |= {key: str(dtype).removeprefix("torch.") for key in ("dtype", "torch_dtype") if key in part}
    _write_json(folder / "config.json", config)
    _copy(folder, path, (GENERATION, *_PROCESSOR_FILES))
    if not (folder / GENERATION).exists():
        GenerationConfig.from_model_config(read_config(path)).to_json_file(folder / GENERATION)


def save_tokenizer(folder: Path, tokenizer: Any, end_ids: Sequence[int] = ()) -> None:
    """Writes the tokenizer with the run's chat template, and has `generate` end a reply where the run did."""
    tokenizer.save_pretrained(folder)
    _copy(folder, tokenizer.name_or_path, (*_TOKENIZER_FILES, *tokenizer.vocab_files_names.values()))
    settings = json.loads((folder / _TOKENIZER_FILES[0]).read_bytes())
    if isinstance(tokenizer.chat_template, str) and "chat_template" in settings:
        _write_json(folder / _TOKENIZER_FILES[0], settings | {"chat_template": tokenizer.chat_template})
    if (folder / GENERATION).exists():
        generation = json.loads((folder / GENERATION).read_bytes())
        known = generation.get("eos_token_id")
        known = [known] if isinstance(known, int) else known or []
        if added := [token for token in end_ids if token not in known]:
            _write_json(folder / GENERATION, generation | {"eos_token_id": known + added})


def _write_files(folder: Path, tensors: Iterator[tuple[str, Tensor]]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    written, total = list[list[str]](), 0
    for part in _by_file(tensors):
        try:
            save_file(part, folder / f"{len(written)}.part", {"format": "pt"})
        except SafetensorError as error:  # its word for a full disk
            raise OSError(str(error)) from error
        written.append(list(part))
        total += sum(tensor.nbytes for tensor in part.values())
        part.clear()
    index: dict[str, str] = {}
    for at, keys in enumerate(written):
        name = SAFE_WEIGHTS_NAME if len(written) == 1 else f"model-{at + 1:05d}-of-{len(written):05d}.safetensors"
        (folder / f"{at}.part").rename(folder / name)
        index |= dict.fromkeys(keys, name)
    if len(written) > 1:
        _write_json(folder / SAFE_WEIGHTS_INDEX_NAME, {"metadata": {"total_size": total}, "weight_map": index})


def _by_file(tensors: Iterator[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    part, size = dict[str, Tensor](), 0
    for key, tensor in tensors:
        if part and size + tensor.nbytes > FILE_BYTES:
            yield part
            part, size = {}, 0
        part[key] = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        size += tensor.nbytes
    yield part


def _copy(folder: Path, path: str, names: Sequence[str]) -> None:
    for name in names:
        if found := cached_file(path, name, _raise_exceptions_for_missing_entries=False):
            shutil.copyfile(found, folder / name)


def _write_json(file: Path, value: Any) -> None:
    file.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
