"""Trains a model on Megatron-Core over prefix trees, as the policy, the reference or the critic."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor

from skyrl_train.checkpoints.tensors import export_adapter, load_training_state, save_training_state
from skyrl_train.config.placement import MegatronConfig
from skyrl_train.config.trainer import OptimizerConfig
from skyrl_train.learners.base import Example, Execution, ForwardOutput, Objective
from skyrl_train.learners.losses import PolicyLosses, ValueLoss
from skyrl_train.learners.megatron.adapters import add_adapters
from skyrl_train.learners.megatron.conversion import Region, find_blocks
from skyrl_train.learners.megatron.layers import MegatronBatch
from skyrl_train.learners.megatron.model import build_model, open_groups
from skyrl_train.learners.megatron.state import MegatronState, ShardedAdamW
from skyrl_train.learners.passes import Passes, RankOutputs, Replicas
from skyrl_train.learners.sharding import MicroBatch
from skyrl_train.learners.torch_learner import add_value_head
from skyrl_train.models import head
from skyrl_train.models.cost import Cost
from skyrl_train.models.distributed import Ranks, UlyssesLayout
from skyrl_train.models.lora import MergedWeights, base_name
from skyrl_train.models.router_loss import RouterLoss, routers_of
from skyrl_train.models.saving import export_model
from skyrl_train.models.stored_weights import StoredWeights
from skyrl_train.models.tree_attention import TreeLayout, choose_kernel
from skyrl_train.packing import Tree

type Finish = Callable[[MicroBatch, Tensor], Tensor | None]
"""On the last stage: from the hidden states of a micro-batch's predictors to its loss, if the pass has one."""


@dataclass(frozen=True)
class Setup:
    """Where and how a model runs."""

    sizes: MegatronConfig
    execution: Execution
    device: torch.device
    timeout: float = 3600.0  # seconds, for each collective


class MegatronLearner:
    """Trains a model on Megatron-Core. Every rank of the default group makes one, and makes the same calls on it.

    Without an optimizer it only scores, and keeps its weights in the compute type.
    """

    def __init__(
        self,
        path: str,
        stock: Any,
        optimizer: OptimizerConfig | None,
        setup: Setup,
        adapter: Any = None,
        *,
        moe_aux_loss_coef: float = 0.0,
    ) -> None:
        """`stock` is the skeleton of the model at `path`. Those of its parameters that have values are not read."""
        self._path, self.model, self._device, self._ranks = path, stock, setup.device, Ranks.world()
        self._groups = groups = open_groups(setup.sizes, setup.device, setup.timeout)
        self._gpt = build_model(stock, setup.sizes, groups, setup.execution, setup.device)
        self.cost, self.adapter, self.updates = Cost.of(stock), adapter, 0
        blocks, adapted = find_blocks(self._gpt, stock), not stock.model.embed_tokens.weight.requires_grad
        if adapted:
            add_adapters(self._gpt, stock, blocks)
        self._optimizer = ShardedAdamW(self._gpt, optimizer, groups) if optimizer else None
        self._state = MegatronState(stock, blocks, self._optimizer, groups)
        self._read_weights()
        self._rotary = type(stock.model.rotary_emb)(stock.config).to(setup.device)
        head_size, execution = self._gpt.config.kv_channels, setup.execution
        self.kernel = execution.attention or choose_kernel(setup.device, execution.dtype, head_size)
        self.replicas = replicas = Replicas.of(groups.dp.rank(), groups.dp.size(), whole_trees=groups.tp_cp.size() == 1)
        budget = functools.partial(execution.budget, setup.device)
        routers = routers_of(stock.config, moe_aux_loss_coef)
        self._passes = Passes(self._score, self.cost, budget, replicas, 1 if adapted else 2, moe_aux_loss_coef, routers)

    def forward_backward(self, examples: Sequence[Example], objective: Objective) -> ForwardOutput:
        return self._passes.train_policy(examples, objective, self._train)

    def forward(self, examples: Sequence[Example], temperature: float = 1.0) -> ForwardOutput:
        result = self._passes.forward(examples, temperature)
        torch.cuda.empty_cache()  # an engine on the same GPU may be about to wake
        return result

    def optim_step(self, lr: float) -> float:
        assert self._optimizer is not None
        norm = self._optimizer.step(lr)
        self.updates += math.isfinite(norm)
        torch.cuda.empty_cache()
        return norm

    def save(self, folder: Path, *, background: bool = False) -> Future[None]:
        return save_training_state(folder, self._state, self._ranks, background=background)

    def load(self, folder: Path) -> None:
        load_training_state(folder, self._state, self._path, self._ranks, optimizer=self._optimizer is not None)
        self._state.spread()

    def weights(self) -> Mapping[str, Tensor]:
        """The whole weights, with any adapter merged. Each read is a collective."""
        return MergedWeights(self.model, self._state.read)

    def export(self, folder: Path) -> None:
        export_model(folder, self._path, self.model.config, self.weights(), self._ranks)

    def export_adapter(self, folder: Path) -> None:
        export_adapter(folder, self.adapter, self._state, self._ranks)

    def _score(self, trees: Sequence[Tree], temperature: float, outputs: RankOutputs) -> None:
        def finish(micro_batch: MicroBatch, hidden: Tensor) -> None:
            outputs.add(
                micro_batch.targets,
                *head.score(hidden, self._head(), _edges(micro_batch, temperature)),
            )

        self._run(trees, outputs, finish)

    def _train(self, trees: Sequence[Tree], losses: PolicyLosses, outputs: RankOutputs) -> None:
        def finish(micro_batch: MicroBatch, hidden: Tensor) -> Tensor:
            inputs = hidden, self._head(), _edges(micro_batch, losses.temperature)
            chunk_loss = losses.over(micro_batch.targets, lambda: head.score(*inputs)[0])
            loss, scores, entropies = head.score_with_loss(*inputs, chunk_loss)
            outputs.add(micro_batch.targets, scores, entropies, loss)
            return loss

        self._run(trees, outputs, finish, losses.router)

    def _head(self) -> Tensor:
        """The head's weight, gathered whole.

        So each tensor-parallel rank scores its own nodes a chunk at a time, with no logits to send.
        """
        tied = self._gpt.share_embeddings_and_output_weights
        part = self._gpt.shared_embedding_or_output_weight() if tied else self._gpt.output_layer.weight
        if self._groups.tp.size() == 1:
            return part
        return gather_from_sequence_parallel_region(part, group=self._groups.tp)[: self.model.config.vocab_size]

    def _read_weights(self) -> None:
        def read(name: str, shape: torch.Size, region: Region) -> Tensor:
            if isinstance(expert := region[0], int):
                return stored.read(name, shape, slice(expert, expert + 1))[0][region[1:]]
            return stored.read(name, shape)[region]

        with self._ranks.together():
            stored = StoredWeights(self._path, self.model.config)
            for name, weight in self.model.named_parameters():
                if weight.is_meta:
                    self._state.fill(base_name(name), functools.partial(read, base_name(name), weight.shape))
                else:
                    self._state.fill(name, weight.detach().__getitem__)
        self._state.spread()

    def _run(
        self, trees: Sequence[Tree], outputs: RankOutputs, finish: Finish, router: RouterLoss | None = None
    ) -> None:
        """Runs the trees through Megatron-Core's schedule, with the backward passes unless gradients are off."""

        def step(batches: Iterator[MegatronBatch], model: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
            batch = next(batches)
            hidden = model(batch.ids[None], None, None, packed_seq_params=batch, output_processor=_hidden_states)
            return hidden, functools.partial(loss, batch.micro_batch)

        def loss(micro_batch: MicroBatch, hidden: Tensor) -> tuple[Tensor, int, None]:
            part = finish(micro_batch, hidden[:, 0].index_select(0, micro_batch.predictors))
            return hidden.new_zeros(()) if part is None else part, 0, None

        if trees:
            get_forward_backward_func()(
                forward_step_func=step,
                data_iterator=(self._micro_batch(tree, outputs, router) for tree in trees),
                model=self._gpt,
                num_microbatches=len(trees),
                seq_length=0,  # the stages tell each other every tree's length
                micro_batch_size=1,
                forward_only=not torch.is_grad_enabled(),
            )

    def _micro_batch(self, tree: Tree, outputs: RankOutputs, router: RouterLoss | None) -> MegatronBatch:
        """This rank's part of a tree.

        Context parallelism cuts a tree into consecutive parts, and tensor parallelism cuts each again.
        """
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
        return MegatronBatch(
            micro_batch=MicroBatch.of(tree, layout, own, own),
            ids=ids,
            rotation=rotation,
            outputs=outputs,
            router=router,
        )


def _edges(micro_batch: MicroBatch, temperature: float) -> head.Edges:
    return head.Edges(micro_batch.rows, micro_batch.labels, temperature, support=micro_batch.support)


def _hidden_states(hidden_states: Tensor, **unused: Any) -> Tensor:
    """Returns the hidden states in place of the model's head, which would keep the logits of every node."""
    return hidden_states


def _part(nodes: slice, group: Any) -> slice:
    size = (nodes.stop - nodes.start) // group.size()
    return slice(nodes.start + group.rank() * size, nodes.start + (group.rank() + 1) * size)


class MegatronCritic(MegatronLearner):
    """Trains the critic on Megatron-Core.

    A target's score is the value of the state that it was drawn in. The value head starts at zero.
    """

    def __init__(self, path: str, stock: Any, optimizer: OptimizerConfig | None, setup: Setup) -> None:
        add_value_head(stock, "cpu")
        super().__init__(path, stock, optimizer, setup)

    def forward_backward(self, examples: Sequence[Example], objective: Objective) -> ForwardOutput:
        return self._passes.train_critic(examples, objective, self._train_values)

    def _score(self, trees: Sequence[Tree], temperature: float, outputs: RankOutputs) -> None:
        self._run(
            trees,
            outputs,
            lambda micro_batch, hidden: outputs.add(micro_batch.targets, self._values(micro_batch, hidden)),
        )

    def _train_values(self, trees: Sequence[Tree], losses: ValueLoss, outputs: RankOutputs) -> None:
        def finish(micro_batch: MicroBatch, hidden: Tensor) -> Tensor:
            values = self._values(micro_batch, hidden)
            loss = losses.over(micro_batch.targets)(values)
            outputs.add(micro_batch.targets, values, loss=loss)
            return loss

        self._run(trees, outputs, finish)

    def _values(self, micro_batch: MicroBatch, hidden: Tensor) -> Tensor:
        return self._gpt.output_layer(hidden.float())[:, 0].index_select(0, micro_batch.rows)
