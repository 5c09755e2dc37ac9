"""Copies a checkpoint's weights into the fused decoder's norms, and its joined and packed projections."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from skyrl_train.kernels.layer import Projection
from skyrl_train.models.kept_products import KeptProducts
from skyrl_train.models.matmul import PackedLinear
from skyrl_train.weight_sync.layout import as_stored

type Copies = list[Callable[[], list[tuple[str, Tensor]]]]  # each gives some weights, by their names in a checkpoint


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), self.weight.shape, self.weight, self.eps)


@dataclass(frozen=True)
class Linear:
    """Some of the model's linear layers as one, which hands their products to `kept`."""

    packed: PackedLinear
    widths: dict[str, int]  # by the layers' names
    kept: KeptProducts | None

    def __call__(self, x: Tensor) -> Tensor:
        y = self.packed(x)
        if self.kept is not None:
            for name, part in zip(self.widths, y.split([*self.widths.values()], 1), strict=True):
                self.kept.keep(name, part)
        return y

    def for_kernels(self) -> Projection:
        places = {} if self.kept is None else self.kept.products
        kept = [places[name] for name in self.widths] if places.keys() >= self.widths.keys() else []
        return Projection(self.packed.weight, None if self.packed.bias is None else self.packed.bias.float(), kept)


class Weights:
    """Builds the decoder's layers from the weights under one prefix.

    What it hands out are copies, which `copies` reads back for a check.
    """

    def __init__(
        self, weights: Mapping[str, Tensor], prefix: str, like: Tensor, copies: Copies, kept: KeptProducts | None = None
    ) -> None:
        self._weights, self._prefix, self.like, self._copies, self.kept = weights, prefix, like, copies, kept

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._weights

    def table(self, name: str) -> Tensor:
        return self._copy(f"{name}.weight", self.like.dtype)

    def norm(self, name: str, eps: float) -> Norm:
        return Norm(self._copy(f"{name}.weight", torch.float32), eps)

    def linear(self, *names: str) -> Linear:
        """The named layers as one, their outputs side by side."""
        biases = [self._read(f"{name}.bias") for name in names if f"{name}.bias" in self]
        matrices = {name: self._read(f"{name}.weight") for name in names}
        widths = {self._prefix + name: len(matrix) for name, matrix in matrices.items()}
        return Linear(self._pack(matrices, biases), widths, self.kept)

    def experts(self, name: str) -> Iterator[tuple[PackedLinear, PackedLinear]]:
        """For each expert: its gate and up projections as one layer, and its down projection."""
        both = zip(self._read(f"{name}.gate_up_proj"), self._read(f"{name}.down_proj"), strict=True)
        for index, (gate_up, down) in enumerate(both):
            gate, up = gate_up.chunk(2)
            first = self._pack({f"{name}.{index}.gate_proj": gate, f"{name}.{index}.up_proj": up})
            yield first, self._pack({f"{name}.{index}.down_proj": down})

    def stack(self, name: str) -> Tensor:
        """All the experts' matrices of one kind."""
        copy = self._read(name).clone(memory_format=torch.contiguous_format)
        name = self._prefix + name
        self._copies.append(lambda: list(as_stored(name, copy)))
        return copy

    def shape(self, name: str) -> torch.Size:
        return self._weights[self._prefix + name].shape

    def _read(self, name: str) -> Tensor:
        return self._weights[self._prefix + name].detach().to(self.like)

    def _copy(self, name: str, dtype: torch.dtype) -> Tensor:
        copy = self._weights[name := self._prefix + name].detach().to(self.like.device, dtype, copy=True)
        self._copies.append(lambda: [(name, copy)])
        return copy

    def _pack(self, matrices: Mapping[str, Tensor], biases: Sequence[Tensor] = ()) -> PackedLinear:
        parts, rows = [*matrices.values()], {self._prefix + name: len(matrix) for name, matrix in matrices.items()}
        layer = PackedLinear(torch.cat(parts) if len(parts) > 1 else parts[0], torch.cat([*biases]) if biases else None)
        self._copies.append(
            lambda: [
                (f"{name}.{kind}", part)
                for kind, joined in layer.unpacked().items()
                for name, part in zip(rows, joined.split([*rows.values()]), strict=True)
            ]
        )
        return layer
