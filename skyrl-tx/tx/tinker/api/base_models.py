"""The base models that the server offers, and the names that clients may call them by."""

import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tx.error import TxError
from tx.models.architecture import Architecture, open_model
from tx.settings import Settings


@dataclass(frozen=True)
class ServedModel:
    name: str  # as `--base-model` gave it
    architecture: Architecture
    max_length: int
    max_sample_length: int
    is_folder: bool

    @property
    def names(self) -> list[str]:
        """The names that it is listed by. A folder has its absolute paths too, which hold from any working folder."""
        paths = [os.path.abspath(os.path.expanduser(self.name)), str(self.architecture.folder)]
        return list(dict.fromkeys([self.name, *paths] if self.is_folder else [self.name]))

    @property
    def tokenizer_id(self) -> str:
        return str(self.architecture.folder) if self.is_folder else self.name

    @functools.cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self.architecture.folder, trust_remote_code=False)

    def answers_to(self, name: str) -> bool:
        if name == self.name or not self.is_folder or not name.isprintable():
            return name == self.name
        return os.path.realpath(os.path.expanduser(name)) == str(self.architecture.folder)


class BaseModels:
    def __init__(self, settings: Settings) -> None:
        self._models: list[ServedModel] = []
        for name in settings.base_model:
            if (same := self.find(name)) is not None:
                raise TxError(f"--base-model names one model twice, as '{same.name}' and '{name}'")
            architecture = open_model(name)
            length = min(settings.max_sequence_length or architecture.context, architecture.context)
            limits = (length, min(length, settings.sample_cache_tokens))
            self._models.append(ServedModel(name, architecture, *limits, os.path.isdir(os.path.expanduser(name))))
        if settings.max_sequence_length > (context := max(model.architecture.context for model in self)):
            raise TxError(f"--max-sequence-length is over the model's context of {context} tokens")

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._models)

    def find(self, name: str) -> ServedModel | None:
        return next((model for model in self if model.answers_to(name)), None)

    def get(self, name: str | None) -> ServedModel:
        """Returns the model of that name. The name may be left out where there is only one."""
        found = self._models[0] if name is None and len(self._models) == 1 else self.find(name) if name else None
        if found is None:
            offered = " and ".join(f"'{model.name}'" for model in self)
            raise TxError(
                f"this server runs {offered}" + (", so give base_model" if name is None else f", not {name!r}")
            )
        return found

    def behind(self, stored: str, asked: str | None, what: str) -> ServedModel:
        """Returns the model that `what` was made on, and refuses a request that names another."""
        model = self.get(stored)
        if asked is not None and self.get(asked) is not model:
            raise TxError(f"{what} belongs to the base model '{model.name}', not {asked!r}")
        return model
