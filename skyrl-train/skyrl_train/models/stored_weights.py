"""A model's weights as its files have them, read one at a time.

Files often name, split or join weights otherwise than transformers' modules do. Its own rules translate, either way.
"""

import copy
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from safetensors import safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from skyrl_train.error import ModelError, first_line
from skyrl_train.models.loading import skeleton


@dataclass
class _Group:
    """Some of the files' tensors, which together make one weight or a few."""

    names: list[str]  # of the weights
    converter: Any  # None: it is one tensor, as it is
    keys: dict[str, str] = field(default_factory=dict)  # of the tensors, with the converter's pattern for each


class StoredWeights:
    """Reads single weights from a model's safetensors files, in a folder or under a name on the hub."""

    def __init__(self, path: str, config: Any, auto: Any = None) -> None:
        self._path, self._model = path, skeleton(config, auto)
        self._files = {key: file for file in weight_files(path) for key in self._keys_in(file)}
        weights = self._model.state_dict(keep_vars=True)
        self.shapes = {name: weight.shape for name, weight in weights.items()}
        self._groups = self._grouped(weights)
        self._group_of = {name: group for group in self._groups for name in group.names}
        stored = {id(weights[name]): name for name in self._group_of}
        self._stored_as = {name: name if name in self._group_of else stored.get(id(weights[name])) for name in weights}

    def read(self, name: str, shape: Sequence[int], experts: slice = slice(None)) -> Tensor:
        """Reads one weight by its name in transformers, in the stored type.

        It is mapped from the file, so taking a slice reads only that slice. Experts are copied together instead, so
        say which are wanted.
        """
        if (stored := self._stored_as.get(name)) is None:  # a tied weight may be there under its other name
            raise ModelError(f"'{self._path}' lacks some of its weights, such as {name}")
        group, opened = self._group_of[stored], dict[str, Any]()
        if group.converter is None:
            return self._checked(name, self._read(next(iter(group.keys)), opened), shape)[experts]
        converter, by_pattern = copy.deepcopy(group.converter), defaultdict(list)
        for key, pattern in group.keys.items():
            by_pattern[pattern].append(key)
        stacks = isinstance(converter.operations[0], MergeModulelist) and len(group.names) == 1
        for pattern, keys in by_pattern.items():
            if stacks and len(keys) != shape[0]:
                wanted = (re.sub(r"(?<=experts\.)\d+", str(at), keys[0]) for at in range(shape[0]))
                missing = next((key for key in wanted if key not in keys), name)
                raise ModelError(f"'{self._path}' lacks some of its weights, such as {missing}")
            for key in keys[experts] if stacks else keys:
                converter.add_tensor(group.names[0], key, pattern, self._read(key, opened))
        weight = converter.convert(group.names[0], model=self._model, config=self._model.config)[stored]
        weight = weight[0] if isinstance(weight, list) else weight
        if stacks:
            return self._checked(name, weight, (len(range(shape[0])[experts]), *shape[1:]))
        return self._checked(name, weight, shape)[experts]

    def as_in_files(self, weights: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Names and lays out `weights` as the files do theirs. Every rank reads them in the same order."""
        for group in self._groups:
            if group.names[0] not in weights:
                continue
            if group.converter is None:
                yield next(iter(group.keys)), weights[group.names[0]]
                continue
            parts = revert_weight_conversion(self._model, {name: weights[name].detach() for name in group.names})
            if parts.keys() == group.keys.keys():
                yield from parts.items()
            else:  # they differ by a prefix
                yield from zip(group.keys, map(parts.__getitem__, sorted(parts, key=dot_natural_key)), strict=True)

    def others(self, weights: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """The files' tensors that `weights` has nothing for, such as a vision tower's, without bitsandbytes' scales."""
        taken = {key for group in self._groups if group.names[0] in weights for key in group.keys}
        for key in self._files:
            scales = key.partition(".weight.")[0] + ".weight" in taken or key.endswith((".SCB", ".weight_format"))
            if key not in taken and not scales:
                yield key, self._read(key, {})

    def _grouped(self, weights: dict[str, Tensor]) -> list[_Group]:
        rules = get_model_conversion_mapping(self._model)
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        groups: dict[str, _Group] = {}
        for key in sorted(self._files, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, self._model.base_model_prefix, weights)
            if name not in weights and key in weights:
                name, pattern = key, None
            if name in weights:
                converter = None if pattern is None else by_pattern[pattern]
                targets = converter.target_patterns if converter else [name]
                names = [name.replace(targets[0], target) for target in targets]
                groups.setdefault(name, _Group(names, converter)).keys[key] = pattern or key
        self._model._weight_conversions = [rule for rule in rules if rule.was_used()]  # as `from_pretrained` notes them
        return list(groups.values())

    def _keys_in(self, file: str) -> list[str]:
        try:
            return safe_open(file, "pt").offset_keys()
        except Exception as error:
            raise ModelError(f"cannot load the weights of '{self._path}': {first_line(error)}") from error

    def _read(self, key: str, opened: dict[str, Any]) -> Tensor:
        if (file := self._files[key]) not in opened:
            opened[file] = safe_open(file, "pt")
        return opened[file].get_tensor(key)

    def _checked(self, name: str, weight: Tensor, shape: Sequence[int]) -> Tensor:
        if weight.shape != tuple(shape):
            found = tuple(weight.shape)
            raise ModelError(f"'{self._path}' has {name} as {found}, and its config makes it {tuple(shape)}")
        return weight


def weight_files(path: str) -> list[str]:
    try:
        if single := cached_file(path, SAFE_WEIGHTS_NAME, _raise_exceptions_for_missing_entries=False):
            return [single]
        if not (index := cached_file(path, SAFE_WEIGHTS_INDEX_NAME, _raise_exceptions_for_missing_entries=False)):
            raise OSError(f"it has no {SAFE_WEIGHTS_NAME}")
        with open(index, encoding="utf-8") as file:
            return [str(cached_file(path, name)) for name in sorted(set(json.load(file)["weight_map"].values()))]
    except Exception as error:
        raise ModelError(f"cannot load the weights of '{path}': {first_line(error)}") from error
