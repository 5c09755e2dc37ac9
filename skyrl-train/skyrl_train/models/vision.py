"""A model's processor and its frozen vision tower, which a process's sampler, learner and reference share."""

import functools
import inspect
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers import AutoModelForImageTextToText
from transformers.utils import is_torchvision_available, is_vision_available

from skyrl_gym.pictures import PictureFormat, PictureToken
from skyrl_train.error import ConfigError, ModelError, first_line
from skyrl_train.models import calls
from skyrl_train.models.anatomy import text_parts, with_trained_tower
from skyrl_train.models.loading import build_policy, make_tables, skeleton
from skyrl_train.models.stored_weights import StoredWeights

TYPE_KEYWORDS = ("mm_token_type_ids", "token_type_ids")  # under which a model is told which tokens are a picture's
_UNUSED = ("last_hidden_state", "hidden_states", "attentions")  # of a tower's output: the language model reads none

type Encoding = Any  # what `get_image_features` gives for one picture


class PictureLayout(NamedTuple):
    """What a model must be told of a picture's tokens. It depends only on the picture's size."""

    types: Tensor
    grids: dict[str, Tensor]  # from which the model would work out the positions itself
    offsets: Tensor | None  # [parts, tokens]: the positions from the picture's start, if a position has several parts
    advance: int  # of the position, from the picture's start to the token after it


class Vision:
    """Encodes pictures with the tower in a model's files, each only once. Nothing is loaded until the first picture."""

    def __init__(
        self,
        path: str,
        config: Any,
        weights_path: Callable[[], str],
        options: Mapping[str, Any],
        cache_bytes: float,
        fetch_urls: bool,
    ) -> None:
        load = functools.partial(_read_processor, path)
        self.config, self.format = config, PictureFormat(
            load, config.image_token_id, {**options}, fetch_urls=fetch_urls
        )
        self._weights_path, self._room = weights_path, cache_bytes
        self._layouts: dict[tuple[int, int], PictureLayout] = {}
        self._tower: Any = None
        self._held: Mapping[str, Tensor] = {}  # a learner's frozen weights, for the tower to share
        self._encodings: OrderedDict[int, Encoding] = OrderedDict()  # in host memory, the least recently used first

    def share_weights_of(self, model: Any) -> None:
        """Lets the tower use those frozen weights of a whole model that are in the type and the place that it needs."""
        frozen = {name: each for name, each in model.named_parameters() if not each.requires_grad}
        self._held = weakref.WeakValueDictionary(frozen)

    def layout(self, token: PictureToken) -> PictureLayout:
        if token.picture.size not in self._layouts:
            self._layouts[token.picture.size] = self._layout(self.format.process(token.picture.blank()))
        return self._layouts[token.picture.size]

    def encode_frozen(self, token: PictureToken, device: torch.device, dtype: torch.dtype) -> Encoding:
        if (key := int(token)) not in self._encodings:
            if self._tower is None:
                self._tower = _load_tower(self._weights_path(), self.config, device, dtype, self._held)
            with torch.no_grad(), calls.autocast(self._tower.device, self._tower.dtype):
                self._encodings[key] = _each(Tensor.cpu, self.encode(self._tower, token, self._tower.device))
            self._room -= _bytes_of(self._encodings[key])
            while self._room < 0 and len(self._encodings) > 1:
                self._room += _bytes_of(self._encodings.popitem(last=False)[1])
        self._encodings.move_to_end(key)
        return _each(lambda tensor: tensor.to(device), self._encodings[key])

    def encode(self, model: Any, token: PictureToken, device: torch.device) -> Encoding:
        """Runs a picture through the tower of `model`."""
        inputs = self.format.process(token.picture.pixels())
        if tuple((ids := inputs["input_ids"][0].tolist())[self.format.span_in(ids)]) != token.ids:
            raise ModelError(f"'{self.config.name_or_path}' writes a picture in other tokens than it was sampled with")
        features = owner_of(model, "get_image_features").get_image_features
        given = {name: inputs[name].to(device) for name in inspect.signature(features).parameters if name in inputs}
        output = features(**given, return_dict=True)
        return type(output)(**{name: value for name, value in output.items() if name not in _UNUSED})

    @functools.cached_property
    def _skeleton(self) -> Any:
        return skeleton(self.config, AutoModelForImageTextToText)

    def _layout(self, inputs: Any) -> PictureLayout:
        span = self.format.span_in(inputs["input_ids"][0].tolist())
        types = next((inputs[name] for name in TYPE_KEYWORDS if name in inputs), None)
        types = (inputs["input_ids"] == self.config.image_token_id).long() if types is None else types
        if (owner := owner_of(self._skeleton, "get_rope_index")) is None:
            return PictureLayout(types[0, span], {}, None, span.stop - span.start)
        wanted = inspect.signature(owner.get_rope_index).parameters
        grids = {name: inputs[name] for name in wanted if name in inputs and "grid" in name}
        between_text = {"input_ids": inputs["input_ids"], **{name: types for name in TYPE_KEYWORDS if name in wanted}}
        padded = {name: nn.functional.pad(each, (1, 1)) for name, each in between_text.items()}
        positions = owner.get_rope_index(**padded, **grids)[0][:, 0]
        positions = positions[:, span.start + 1 : span.stop + 2] - positions[:, span.start, None] - 1
        return PictureLayout(types[0, span], grids, positions[:, :-1], int(positions[0, -1]))


def owner_of(model: Any, method: str) -> Any:
    """The innermost of a model and its base model that has a method, or None."""
    return next((each for each in (model.base_model, model) if hasattr(each, method)), None)


def _read_processor(path: str) -> Any:
    if not is_vision_available() or not is_torchvision_available():
        raise ConfigError("pictures need Pillow and torchvision; install skyrl-train's extra 'vision'")
    try:
        return transformers.AutoProcessor.from_pretrained(path, trust_remote_code=False)
    except Exception as error:
        raise ModelError(f"cannot load the processor of '{path}': {first_line(error)}") from error


def _load_tower(path: str, config: Any, device: torch.device, dtype: torch.dtype, held: Mapping[str, Tensor]) -> Any:
    """The model without its language model and head, which are never read."""
    model = build_policy(config := with_trained_tower(config), torch.device("meta")).requires_grad_(False)
    make_tables(model, device)
    stored, text = StoredWeights(path, config), text_parts(model)
    for name in [name for name, module in model.named_modules() if module in text]:
        model.set_submodule(name, nn.Module())
    blanks = model.state_dict()
    shared = {name: each.detach() for name, each in held.items() if each.dtype == dtype}
    weights = {name: shared[name] if name in shared else stored.read(name, each.shape) for name, each in blanks.items()}
    moved = {name: each.to(device, dtype if each.is_floating_point() else None) for name, each in weights.items()}
    model.load_state_dict(moved, assign=True)
    calls.use_attention(model, "sdpa" if model._supports_sdpa else "eager")
    return model


def _each(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Mapping):
        return type(value)(**{name: _each(function, inner) for name, inner in value.items()})
    return function(value) if isinstance(value, Tensor) else [_each(function, inner) for inner in value]


def _bytes_of(value: Any) -> int:
    if isinstance(value, Tensor):
        return value.nbytes
    return sum(map(_bytes_of, value.values() if isinstance(value, Mapping) else value))
