"""Keeps the outputs of the sampler's linear layers, so that a learner in the same process need not multiply again.

The learner's forward pass still runs, and only its products are looked up. It trusts none of them: it checks each
token's against its own input and weight by Freivalds' method (1977), and computes any that is missing or differs. So
its logprobs are its own, and their gap from the sampler's still shows a fault in the sampler.
"""

import contextlib
import functools
import itertools
import mmap
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int64
from torch import Tensor

from skyrl_train.models.anatomy import blocks
from skyrl_train.models.matmul import FastLinear, linear
from skyrl_train.packing import Tree

TOLERANCE = 2e-5  # of a product's length. Rounding makes two honest ones differ by about 1e-6.
NO_PREFIX = 0  # the key of what comes before a sequence's first token


def keys_after(prefix: int, ids: Sequence[int]) -> list[int]:
    """A hash for each token, of it and all before it. A collision costs only time, since the check finds it."""
    return [*itertools.accumulate(map(int, ids), lambda before, token: hash((before, token)), initial=prefix)][1:]


def linear_layers(model: Any, kind: type = FastLinear) -> dict[str, Any]:
    """The layers whose products can be kept, by their names."""
    inner = {each for block in blocks(model).values() for each in block.modules() if type(each) is kind}
    return {name: each for name, each in model.named_modules() if each in inner}


def bytes_per_token(model: Any, kind: type = FastLinear) -> int:
    return 4 * sum(layer.out_features for layer in linear_layers(model, kind).values())


class KeptProducts:
    """Holds a row of every layer's products for each token, first come, first served, in at most `size` bytes."""

    def __init__(self, model: Any, size: float) -> None:
        self._layers = linear_layers(model)
        self._capacity = int(size // bytes_per_token(model)) if self._layers else 0
        self._rows: dict[int, int] = {}  # by the token's key
        self._step = range(0)  # the rows of the sampler's step, which may not all have fitted
        self.reused = self.computed = 0  # rows of products, in the learner

    @functools.cached_property
    def products(self) -> dict[str, Float[Tensor, "capacity width"]]:
        """Columns of one table. It has a mapping of its own, in which only rows that were ever written take memory."""
        if not self._capacity:
            return {}
        widths = [layer.out_features for layer in self._layers.values()]
        memory = mmap.mmap(-1, 4 * self._capacity * sum(widths), flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):  # only Linux has these
            memory.madvise(mmap.MADV_DONTFORK)  # or all of it would count against a child process
            memory.madvise(mmap.MADV_HUGEPAGE)  # small pages take seconds to fault in
        with torch.inference_mode(False):
            table = torch.frombuffer(memory, dtype=torch.float32).view(self._capacity, -1)
            return dict(zip(self._layers, table.split(widths, 1), strict=True))

    def clear(self) -> None:
        self._rows.clear()
        self._step = range(0)

    def begin_step(self, keys: Sequence[int]) -> None:
        """Makes room for the tokens that the sampler is about to run."""
        self._step = range(self._step.stop, self._step.stop + len(keys))
        self._rows.update(zip(keys, self.rows_of_last(len(keys)), strict=False))

    def rows_of_last(self, tokens: int) -> range:
        """The rows for the step's last so many tokens, as far as they fit. A last layer skips the prompts."""
        return (
            range(self._step.stop - tokens, min(self._step.stop, self._capacity))
            if tokens <= len(self._step)
            else range(0)
        )

    def keep(self, name: str, product: Float[Tensor, "tokens width"]) -> None:
        if name in self.products and (rows := self.rows_of_last(len(product))):
            self.products[name][rows.start : rows.stop] = product[: len(rows)]

    def keep_from(self, model: Any) -> None:
        """Makes the sampler's copy of the model hand in its products from now on."""

        def multiply(name: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            self.keep(name, (product := linear(x, weight, bias)).flatten(0, -2))
            return product

        for name, layer in linear_layers(model).items():
            layer.multiply = functools.partial(multiply, name)

    @contextlib.contextmanager
    def serving(self, tree: Tree) -> Iterator[None]:
        """Within it, the learner's layers take the products that were kept for the tree's nodes."""
        rows = torch.tensor([self._rows.get(key, -1) for key in _keys_of(tree)])
        served = self._layers if rows.max() >= 0 else {}
        for name, layer in served.items():
            layer.multiply = functools.partial(self._look_up, self.products[name], rows)
        try:
            yield
        finally:
            for layer in served.values():
                del layer.multiply

    def _look_up(
        self, kept: Tensor, rows: Int64[Tensor, " nodes"], x: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        if len(inputs := x.flatten(0, -2)) != len(rows):  # such as an expert's, of only some tokens
            return linear(x, weight, bias)
        product = kept.new_empty(*x.shape[:-1], len(weight))
        found = torch.index_select(kept, 0, rows.clamp(min=0), out=product.detach().view(len(rows), -1))
        wanted = ((rows < 0) | ~_agrees(found, inputs, weight, bias)).nonzero()[:, 0]
        if len(wanted):
            found.index_copy_(0, wanted, linear(inputs.index_select(0, wanted), weight, bias))
        self.reused += len(rows) - len(wanted)
        self.computed += len(wanted)
        return product


def _agrees(product: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Whether each row is `x @ weight.T + bias`, seen along two random directions. That costs one pass over each.

    A row that is wrong by a share `e` of its length passes with a chance of about (TOLERANCE / e)² / 2.
    """
    directions = _directions(len(weight))
    expected = F.linear(x, directions @ weight, None if bias is None else directions @ bias)
    gaps = torch.linalg.vector_norm(F.linear(product, directions) - expected, dim=1)
    return gaps < TOLERANCE * torch.linalg.vector_norm(product, dim=1)


@functools.cache
def _directions(width: int) -> Tensor:
    return torch.randn(2, width, generator=torch.Generator().manual_seed(0))


def _keys_of(tree: Tree) -> list[int]:
    keys, above = list[int](), [(len(tree), NO_PREFIX)]  # each ancestor run's end, and its last key
    for run in tree.runs:
        while above[-1][0] <= run.start:
            above.pop()
        keys += keys_after(above[-1][1], tree.ids[run.start : run.stop].tolist())
        above.append((run.end, keys[-1]))
    return keys
