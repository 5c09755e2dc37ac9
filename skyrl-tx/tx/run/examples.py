"""Reads `--dataset` with `--loader`, and checks the training examples that result."""

import glob
import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tx.error import TxError
from tx.models.architecture import Architecture
from tx.settings import TrainSettings

_FORMATS = {".jsonl": "json", ".json": "json", ".parquet": "parquet", ".txt": "text"}

type Arrays = tuple[np.ndarray, np.ndarray]  # tokens and weights


def read_examples(settings: TrainSettings, architecture: Architecture) -> list[Arrays]:
    from transformers import AutoTokenizer

    loader, tokenizer = _find_loader(settings.loader), AutoTokenizer.from_pretrained(
        architecture.folder, trust_remote_code=False
    )
    examples = []
    for number, row in enumerate(_rows(settings.dataset, settings.split), 1):
        try:
            tokens, weights = loader(tokenizer, row)
            example = np.array(tokens, np.int32), np.array(weights, np.float32)
            _check(example, architecture)
        except Exception as error:  # a loader may be the user's
            raise TxError(f"{settings.dataset}, row {number}: {error}") from error
        if example[1][1:].any():
            examples.append(example)
    if not examples:
        raise TxError(f"{settings.loader} finds nothing to train on in {settings.dataset}")
    return examples


def _check(example: Arrays, architecture: Architecture) -> None:
    tokens, weights = example
    if tokens.ndim != 1 or tokens.shape != weights.shape or not np.isfinite(weights).all():
        raise TxError("the loader must give a finite weight for each token")
    if len(tokens) > architecture.context:
        raise TxError(f"it has {len(tokens)} tokens, and the model's context is {architecture.context}")
    if ((tokens < 0) | (tokens >= architecture.vocabulary)).any():
        raise TxError("it has a token id that the model does not")


def _find_loader(name: str) -> Callable[..., Any]:
    module, _, function = name.replace(":", ".").rpartition(".")
    sys.path.append(os.getcwd())
    try:
        return getattr(importlib.import_module(module), function)
    except (ImportError, AttributeError, ValueError) as error:
        raise TxError(
            f"cannot find the loader '{name}': {error}; tx has tx.loaders.text and tx.loaders.chat"
        ) from error


def _rows(dataset: str, split: str) -> Any:
    try:
        import datasets
    except ImportError as error:
        raise TxError("`tx train` needs skyrl-tx's `train` extra") from error
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or it reports each load to the hub, even of a local file
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    path = Path(dataset).expanduser()
    kind = _FORMATS.get(path.suffix.lower())
    if kind is None and path.is_file():
        raise TxError(f"{dataset} must end in one of {', '.join(_FORMATS)}")
    if kind is not None and not path.is_file():
        raise TxError(f"there is no file {dataset}")
    if kind is not None and not path.stat().st_size:
        raise TxError(f"{dataset} is empty")
    try:
        if kind is None:
            return datasets.load_dataset(dataset, split=split)
        options: dict[str, Any] = {"encoding": "utf-8-sig"} if kind == "text" else {}
        return datasets.load_dataset(kind, data_files=glob.escape(str(path.resolve())), split=split, **options)
    except Exception as error:  # datasets raises many kinds
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise TxError(f"cannot read the split '{split}' of {dataset}: {reason}") from error
