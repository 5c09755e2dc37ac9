"""Holds transformers' model for the sampler: with weights of its own, or with a learner's frozen ones."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from skyrl_train.models import calls
from skyrl_train.models.anatomy import text_weights
from skyrl_train.models.loading import build_policy, make_tables
from skyrl_train.models.routes import no_routes, recording
from skyrl_train.models.sight import Shown, Sight
from skyrl_train.models.vision import Vision
from skyrl_train.weight_sync.layout import as_stored


class SamplerModel:
    """A model that takes new weights, and gives logits.

    With `base`, a learner's model under LoRA, it shares that model's frozen weights and copies only the adapter. It
    does not merge the two: a small adapter would round away in bfloat16.
    """

    def __init__(
        self,
        config: Any,
        attention: str,
        device: torch.device,
        dtype: torch.dtype,
        base: Any = None,
        routes: bool = False,
        vision: Vision | None = None,
    ) -> None:
        self.device, self._dtype = device, dtype
        self.records_routes = routes
        self.routes: Any = None  # if so, those of the last call, as an array of [rows, tokens, layers, top-k]
        if base is None:
            self.model = build_policy(config, torch.device("meta"))
            make_tables(self.model, device)
        else:
            self.model = _sharing(base)
        calls.use_attention(self.model, attention)
        self.sight = Sight(vision, self.model, device, dtype)
        self._own = {name: blank for name, blank in text_weights(self.model).items() if blank.is_meta}

    @torch.no_grad()
    def load(self, weights: Mapping[str, Tensor]) -> None:
        """Matrices take the compute type, and vectors stay float32, as they do in the learner."""
        self.unload()  # before the new ones are made, so that there are never two copies
        copies: dict[int, Tensor] = {}  # a tied weight is copied once
        for name, blank in self._own.items():
            if id(blank) not in copies:
                narrows = blank.is_floating_point() and blank.dim() > 1
                made = weights[name].detach().to(self.device, self._dtype if narrows else blank.dtype, copy=True)
                copies[id(blank)] = nn.Parameter(made, False) if isinstance(blank, nn.Parameter) else made
            self._set(name, copies[id(blank)])

    def unload(self) -> None:
        for name, blank in self._own.items():
            self._set(name, blank)

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """The weights that it was given, read back from the very tensors that it computes with."""
        held = text_weights(self.model)
        return (named for name in self._own if not held[name].is_meta for named in as_stored(name, held[name]))

    def logits(self, ids: Tensor, last: int, shown: Shown | None = None, **keywords: Any) -> tuple[Tensor, Any]:
        """The logits of the `last` columns, and the model's cache if it returns one. Ids with pictures are `shown`."""
        with contextlib.ExitStack() as during, torch.no_grad(), calls.autocast(self.device, self._dtype):
            model = self.model
            if shown is not None:
                model, ids, of_pictures = during.enter_context(self.sight.showing(shown))
                keywords |= of_pictures
            if self.records_routes:
                during.enter_context(recording(self.model, routes := no_routes(self.model.config, ids)))
            logits, cache = calls.logits_at(model, ids, slice(-last, None), **keywords)
        self.routes = routes.unflatten(0, ids.shape).cpu().numpy() if self.records_routes else None
        return logits.float(), cache

    def _set(self, name: str, tensor: Tensor) -> None:
        owner, _, attribute = name.rpartition(".")
        setattr(self.model.get_submodule(owner), attribute, tensor)


def _sharing(model: Any) -> Any:
    """A copy of the model's modules over the same tensors, but for the trained ones, which it leaves blank."""
    known: dict[int, Any] = {}
    for tensor in (*model.parameters(), *model.buffers()):
        known[id(tensor)] = nn.Parameter(torch.empty(tensor.shape, device="meta")) if tensor.requires_grad else tensor
        if (scales := getattr(tensor, "quant_state", None)) is not None:
            known[id(scales)] = scales
    return copy.deepcopy(model, known)
