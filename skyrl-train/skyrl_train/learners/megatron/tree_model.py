"""What the policy's learner and the critic share: a Megatron-Core model run over prefix trees, and its optimizer."""

import abc
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from skyrl_train.checkpoints.tensors import load_training_state, save_training_state
from skyrl_train.config.megatron import MegatronConfig
from skyrl_train.config.trainer import OptimizerConfig
from skyrl_train.learners.base import Example, Pass
from skyrl_train.learners.megatron.adapters import add_adapters
from skyrl_train.learners.megatron.conversion import Region, find_blocks
from skyrl_train.learners.megatron.groups import open_groups
from skyrl_train.learners.megatron.micro_batch import MicroBatch
from skyrl_train.learners.megatron.model import build_model
from skyrl_train.learners.megatron.optimizer import ShardedAdamW
from skyrl_train.learners.megatron.state import MegatronState
from skyrl_train.learners.passes import Found, Passes, Replicas
from skyrl_train.learners.tree_model import Execution
from skyrl_train.learners.tree_piece import Piece
from skyrl_train.models.cost import Cost
from skyrl_train.models.lora import base_name
from skyrl_train.models.ranks import Ranks
from skyrl_train.models.router_loss import RouterLoss
from skyrl_train.models.stored_weights import StoredWeights
from skyrl_train.models.tree_attention import TreeLayout, choose_kernel
from skyrl_train.models.ulysses import UlyssesLayout
from skyrl_train.packing.tree import Tree

type Finish = Callable[[Piece, Tensor], Tensor | None]
"""On the last stage: from the hidden states of a piece's predictors to its loss, if the pass has one."""


@dataclass(frozen=True)
class Setup:
    """Where and how a model runs."""

    sizes: MegatronConfig
    execution: Execution
    device: torch.device
    timeout: float = 3600.0  # seconds, for each collective


class MegatronTreeModel(abc.ABC):
    """Every rank of the default group makes one, and makes the same calls on it."""

    def __init__(self, path: str, stock: Any, optimizer: OptimizerConfig | None, setup: Setup) -> None:
        """`stock` is the skeleton of the model at `path`. Those of its parameters that have values are not read."""
        self._path, self.model, self._device, self._ranks = path, stock, setup.device, Ranks.world()
        self._groups = groups = open_groups(setup.sizes, setup.device, setup.timeout)
        self._gpt = build_model(stock, setup.sizes, groups, setup.execution, setup.device)
        self.cost, self.updates = Cost.of(stock), 0
        blocks, adapted = find_blocks(self._gpt, stock), not stock.model.embed_tokens.weight.requires_grad
        if adapted:
            add_adapters(self._gpt, stock, blocks)
        self._optimizer = ShardedAdamW(self._gpt, optimizer, groups) if optimizer else None
        self._state = MegatronState(stock, blocks, self._optimizer, groups)
        self._read_weights()
        self._rotary = type(stock.model.rotary_emb)(stock.config).to(setup.device)
        head_size, execution = self._gpt.config.kv_channels, setup.execution
        self.kernel = execution.attention or choose_kernel(setup.device, execution.dtype, head_size)
        replicas = Replicas(self._ranks, groups.dp.rank(), groups.dp.size(), whole_trees=groups.tp_cp.size() == 1)
        budget = functools.partial(execution.budget, setup.device)
        self._passes = Passes(self._score, self.cost, budget, replicas, backward_passes=1 if adapted else 2)

    def forward(self, examples: Sequence[Example], temperature: float = 1.0) -> Pass:
        result = self._passes.forward(examples, temperature)
        torch.cuda.empty_cache()  # an engine on the same GPU may be about to wake
        return result

    def optim_step(self, lr: float) -> float:
        assert self._optimizer is not None
        norm = self._optimizer.step(lr)
        self.updates += math.isfinite(norm)
        torch.cuda.empty_cache()
        return norm

    def save(self, folder: Path) -> None:
        save_training_state(folder, self._state, self._ranks)

    def load(self, folder: Path) -> None:
        load_training_state(folder, self._state, self._path, self._ranks, optimizer=self._optimizer is not None)
        self._state.spread()

    @abc.abstractmethod
    def _score(self, trees: Sequence[Tree], temperature: float, found: Found) -> None: ...

    def _read_weights(self) -> None:
        def read(name: str, shape: torch.Size, region: Region) -> Tensor:
            if isinstance(expert := region[0], int):
                return stored.read(name, shape, slice(expert, expert + 1))[0][region[1:]]
            return stored.read(name, shape)[region]

        with self._ranks.together():
            stored = StoredWeights(self._path, self.model.config)
            for name, weight in self.model.named_parameters():
                if weight.is_meta:
                    self._state.fill(base_name(name), "weight", functools.partial(read, base_name(name), weight.shape))
                else:
                    self._state.write(name, "weight", weight.detach())
        self._state.spread()

    def _run(self, trees: Sequence[Tree], found: Found, finish: Finish, router: RouterLoss | None = None) -> None:
        """Through Megatron-Core's schedule, with the backward passes unless gradients are off."""

        def step(batches: Iterator[MicroBatch], model: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
            batch = next(batches)
            hidden = model(batch.ids[None], None, None, packed_seq_params=batch, output_processor=_hidden_states)
            return hidden, functools.partial(loss, batch.piece)

        def loss(piece: Piece, hidden: Tensor) -> tuple[Tensor, int, None]:
            part = finish(piece, hidden[:, 0].index_select(0, piece.predictors))
            return hidden.new_zeros(()) if part is None else part, 0, None

        if trees:
            get_forward_backward_func()(
                forward_step_func=step,
                data_iterator=(self._micro_batch(tree, found, router) for tree in trees),
                model=self._gpt,
                num_microbatches=len(trees),
                seq_length=0,  # the stages tell each other every tree's length
                micro_batch_size=1,
                forward_only=not torch.is_grad_enabled(),
            )

    def _micro_batch(self, tree: Tree, found: Found, router: RouterLoss | None) -> MicroBatch:
        """Context parallelism cuts a tree into consecutive parts, and tensor parallelism cuts each again."""
        context, tensor = self._groups.cp, self._groups.tp
        tree = tree.padded(context.size() * tensor.size())
        seen = _part(slice(0, len(tree)), context)
        own = _part(seen, tensor)
        ids, positions = (torch.from_numpy(array[seen]).to(self._device) for array in (tree.ids, tree.positions))
        if context.size() == 1:
            layout = TreeLayout(tree.runs, self._device, self.kernel)
        else:
            layout = UlyssesLayout(tree.runs, self._device, self.kernel, context)
        rotation = self._rotary(self._rotary.inv_freq, positions[None])  # the first gives the type and the device
        return MicroBatch(
            piece=Piece.of(tree, layout, own, own), ids=ids, rotation=rotation, found=found, router=router
        )


def _hidden_states(hidden_states: Tensor, **unused: Any) -> Tensor:
    """In the place of the model's head, which would keep the logits of every node."""
    return hidden_states


def _part(nodes: slice, group: Any) -> slice:
    size = (nodes.stop - nodes.start) // group.size()
    return slice(nodes.start + group.rank() * size, nodes.start + (group.rank() + 1) * size)
