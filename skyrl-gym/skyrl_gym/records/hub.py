"""Reads data sets from the Hugging Face hub, through the hub's own client."""

import re
from pathlib import Path
from typing import Any

from skyrl_gym.error import DataError
from skyrl_gym.records.names import Records

HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:(?::([\w.-]+))?:([\w.+%\[\]:-]+))?")
HUB_FILE = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)/(.+)")


def hub_records(source: str) -> Records:
    name, config, split = HUB_NAME.fullmatch(source).groups()  # type: ignore[union-attr]
    datasets = _client(source)
    try:
        rows = datasets.load_dataset(name, config, split=split or "train")
    except Exception as error:  # its errors have no common base
        raise DataError(f"there is no file {source}, and the hub did not give such a data set: {error}") from None
    for number, record in enumerate(rows, 1):
        yield f"{source}, row {number}", record


def hub_file(source: str) -> Path:
    name, file = HUB_FILE.fullmatch(source).groups()  # type: ignore[union-attr]
    _client(source)
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, file, repo_type="dataset"))
    except Exception as error:
        raise DataError(f"the hub did not give {source}: {error}") from None


def _client(source: str) -> Any:
    try:
        import datasets
    except ImportError:
        raise DataError(
            f"there is no file {source}. If it is a data set on the Hugging Face hub, install the package "
            "'datasets' (skyrl-gym's extra 'hub')"
        ) from None
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or it reports each load to a host other than the hub
    return datasets
