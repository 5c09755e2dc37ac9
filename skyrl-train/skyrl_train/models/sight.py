"""Turns tokens with pictures into a call of transformers' own image-text model, which puts the pictures in itself."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForImageTextToText

from skyrl_gym.pictures import PictureToken, model_ids, picture_spans
from skyrl_train.error import ModelError
from skyrl_train.models import calls
from skyrl_train.models.anatomy import text_config, text_parts, trains_tower
from skyrl_train.models.loading import decoder_first, skeleton
from skyrl_train.models.twin import Twins, probing, twins_of
from skyrl_train.models.vision import TYPE_KEYWORDS, Encoding, Vision, owner_of


class Shown(NamedTuple):
    """The rows of one call, of equal length, with whole pictures in them."""

    rows: Sequence[Sequence[int]]
    positions: Tensor | None = None  # [rows, tokens], if no picture of the call moved any; None: the model finds them
    cached: int = 0  # tokens before the rows, in the model's own cache
    ends: Sequence[int] | None = None  # in a row of several sequences: for each token, where those that follow it end


class Sight:
    """Shows pictures to one model. Its own tower encodes them if that is trained, and otherwise the shared one."""

    def __init__(self, vision: Vision | None, model: Any, device: torch.device, dtype: torch.dtype) -> None:
        self._given, self._model, self._device, self._dtype = vision, model, device, dtype

    def shift(self, ids: Sequence[int]) -> int:
        """A later token's position less its depth. In Qwen's models, a picture takes fewer positions than tokens."""
        return sum(self._vision.layout(token).advance - len(token.ids) for _, token in picture_spans(ids))

    @contextlib.contextmanager
    def showing(self, shown: Shown) -> Iterator[tuple[Any, Tensor, dict[str, Any]]]:
        """The model to call, its ids and its keywords."""
        model, spans = self._whole, [[*picture_spans(row)] for row in shown.rows]
        tokens = [token for row in spans for _, token in row]
        encodings = {token: self._encode(token) for token in dict.fromkeys(tokens)}
        keywords: dict[str, Any] = {"mm_encoder_outputs": {"image": _joined([encodings[each] for each in tokens])}}

        ids = torch.tensor([*map(model_ids, shown.rows)])
        types, in_picture = torch.zeros_like(ids), torch.zeros_like(ids, dtype=torch.bool)
        for row, own in enumerate(spans):
            for at, token in own:
                types[row, at : at + len(token.ids)] = self._vision.layout(token).types
                in_picture[row, at : at + len(token.ids)] = True
        types = torch.nn.functional.pad(
            types, (shown.cached, 0)
        )  # a mask that lets a picture see itself whole reads it
        keywords |= {name: types.to(self._device) for name in TYPE_KEYWORDS if name in self._parameters}

        layouts = [*map(self._vision.layout, tokens)]
        if shown.positions is None:
            grids = {name: torch.cat([each.grids[name] for each in layouts]) for name in layouts[0].grids}
            keywords |= {name: grid.to(self._device) for name, grid in grids.items()}
        elif (offsets := layouts[0].offsets) is not None:
            positions = shown.positions.repeat(len(offsets), 1, 1)
            for row, own in enumerate(spans):
                self._move(positions[:, row], own, shown.ends)
            keywords["position_ids"] = positions.to(self._device)

        with contextlib.ExitStack() as during:
            # A reply may hold the placeholder. The model would put a picture there, so only its embedding is told.
            if (typed := (ids == self._vision.config.image_token_id) & ~in_picture).any():
                real, ids = ids.to(self._device), ids.masked_fill(typed, 0)
                hook = lambda module, args: (real,) if args[0].shape == real.shape else args  # noqa: E731
                during.enter_context(model.get_input_embeddings().register_forward_pre_hook(hook))
            if shown.positions is None and (owner := owner_of(model, "rope_deltas")) is not None:
                during.callback(setattr, owner, "rope_deltas", None)  # or it would shift every later call
            model.config._attn_implementation = self._model.config._attn_implementation
            yield model, ids.to(self._device), keywords

    def idle_tower(self) -> Tensor | None:
        """Zero, computed from every weight of a trained tower. FSDP needs the same gradients to exist on all ranks."""
        if not trains_tower(self._model.config) or not torch.is_grad_enabled():
            return None
        text = {weight for part in text_parts(self._model) for weight in part.parameters()}
        own = [each for each in self._model.parameters() if each.requires_grad and each not in text]
        return 0 * torch.stack([each.flatten()[0].float() for each in own]).sum()

    @property
    def _vision(self) -> Vision:
        if self._given is None:
            raise ModelError(f"an episode has a picture, and '{self._model.name_or_path}' takes none")
        return self._given

    @functools.cached_property
    def _whole(self) -> Any:
        """The image-text model. If ours is only its language model, it is one without weights around our modules."""
        whole = self._model
        if text_config(whole.config) is whole.config:
            whole = skeleton(self._vision.config, AutoModelForImageTextToText)
            names = {module: name for name, module in whole.named_modules()}
            ours = (self._model.get_decoder(), self._model.get_output_embeddings())
            for blank, own in zip(text_parts(whole), ours, strict=True):
                whole.set_submodule(names[blank], own)
            decoder_first(whole)
        if "mm_encoder_outputs" not in inspect.signature(whole.forward).parameters:
            raise ModelError(
                f"a '{whole.config.model_type}' model of this transformers cannot be given a picture that is encoded "
                "already; pictures need transformers 5.27, and a model that puts them among its tokens"
            )
        return whole

    @functools.cached_property
    def _parameters(self) -> Mapping[str, Any]:
        return inspect.signature(self._whole.forward).parameters

    def _encode(self, token: PictureToken) -> Encoding:
        if not trains_tower(self._model.config):
            return self._vision.encode_frozen(token, self._device, self._dtype)
        with contextlib.ExitStack() as stock_attention:  # ours is only for the language model
            stock_attention.callback(calls.use_attention, self._model, self._model.config._attn_implementation)
            calls.use_attention(self._model, "sdpa" if self._model._supports_sdpa else "eager")
            return self._vision.encode(self._model, token, self._device)

    def _move(self, positions: Tensor, spans: Sequence[tuple[int, PictureToken]], ends: Sequence[int] | None) -> None:
        """Gives a row's pictures their own positions, and shifts those of the tokens that follow each."""
        for at, token in spans:
            layout, end = self._vision.layout(token), at + len(token.ids)
            assert layout.offsets is not None
            positions[:, at:end] = positions[0, at] + layout.offsets
            positions[:, end : None if ends is None else ends[at]] += layout.advance - len(token.ids)


def pictures_are_causal(config: Any) -> bool:
    """Whether a picture's token sees only those before it, as our attention assumes. In Gemma 3 it sees them all."""
    return _are_causal(twins_of(config))


@functools.cache
def _are_causal(twins: Twins) -> bool:
    @torch.no_grad()
    def differs(twin: Any) -> str | None:
        ids, types = torch.arange(10, 22)[None], torch.tensor([[0, 0, *[1] * 6, 0, 0, 0, 0]])
        told = {name: types for name in TYPE_KEYWORDS if name in inspect.signature(twin.forward).parameters}
        gap = twin(ids, use_cache=False, **told).logits - twin(ids, use_cache=False).logits
        return None if gap.abs().max() <= twin.tolerance else "differs"

    with probing(twins):
        return twins.fault(differs) is None


def _joined(parts: Sequence[Any]) -> Any:
    """Several pictures' encodings as one. A list goes by picture, and a list of lists by layer and then picture."""
    if isinstance(first := parts[0], Mapping):
        return type(first)(**{name: _joined([part[name] for part in parts]) for name in first})
    if isinstance(first, Tensor):
        return torch.cat(list(parts))
    if not first or isinstance(first[0], Tensor):
        return [*itertools.chain(*parts)]
    return [*map(_joined, zip(*parts, strict=True))]
