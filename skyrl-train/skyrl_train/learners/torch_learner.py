"""Trains a transformers model over prefix trees: in one process, or with a `Sharding` on each of several ranks.

An update reads from top to bottom: `forward_backward` packs the mini-batch into micro-batches, and `TreeRunner`
runs each forward, takes its loss and runs it backward; then `optim_step` applies the gradient.
"""

import contextlib
import functools
import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from skyrl_train.checkpoints.tensors import (
    export_adapter,
    load_training_state,
    save_training_state,
)
from skyrl_train.config.trainer import OptimizerConfig
from skyrl_train.error import ConfigError
from skyrl_train.learners.base import Example, Execution, ForwardOutput, Objective
from skyrl_train.learners.losses import TEACHER_KL, PolicyLosses, ValueLoss
from skyrl_train.learners.passes import Passes, RankOutputs, Replicas
from skyrl_train.learners.remote import wire
from skyrl_train.learners.sharding import MicroBatch, Sharding
from skyrl_train.learners.torch_state import TorchState
from skyrl_train.learners.way_probe import check_against_stock, choose_way
from skyrl_train.learners.ways import Finish, TreeRunner, Way
from skyrl_train.models import head
from skyrl_train.models.anatomy import attention_heads, trains_tower
from skyrl_train.models.cost import Cost
from skyrl_train.models.heap import holes_given_back
from skyrl_train.models.kept_products import KeptProducts
from skyrl_train.models.loading import read_config
from skyrl_train.models.lora import MergedWeights, adapter_off
from skyrl_train.models.matmul import gradients_in_place
from skyrl_train.models.router_loss import Routes, expert_loads, routers_of
from skyrl_train.models.saving import export_model
from skyrl_train.models.sight import Sight, pictures_are_causal
from skyrl_train.models.tree_attention import choose_kernel
from skyrl_train.packing import TokenSequence, Tree

logger = logging.getLogger(__name__)


class TorchLearner:
    """Trains a model from `load_policy`, or if `add_adapter` gave one, only its `adapter`.

    What is trained stays float32, whatever the compute type. Without an optimizer it only scores.
    """

    _has_logits = True

    def __init__(
        self,
        model: Any,
        optimizer: OptimizerConfig | None,
        execution: Execution,
        adapter: Any = None,
        *,
        moe_aux_loss_coef: float = 0.0,
        sharding: Sharding | None = None,
        way: Way | None = None,
    ) -> None:
        self.model, self.adapter, self.updates = model.eval(), adapter, 0
        self.teacher: TorchLearner | None = None  # on the same ranks, for the exact KL
        self.kept: KeptProducts | None = None  # by a sampler in this process
        self.way = way or choose_way(model.config, execution.prefix_sharing)
        self._sharding = sharding = sharding or Sharding(model.device)
        self._ranks, self._execution, self._trains = sharding.replicas.ranks, execution, optimizer is not None
        self.replicas, self._state = sharding.replicas, TorchState(model, optimizer, sharding)
        self.cost = Cost.of(model)
        sizes = {heads.size for heads in attention_heads(model.config) if self.way.name == "flat"}
        self.kernel = execution.attention or choose_kernel(sharding.device, execution.dtype, *sizes)
        self._sight = Sight(execution.vision, model, sharding.device, execution.dtype)
        checks = execution.checks and sharding.replicas.whole_trees  # a stock pass cannot be divided
        self._unchecked = {False, execution.vision is not None} if checks else set()  # without pictures, and with
        self._passes = Passes(
            self._score,
            self.cost,
            functools.partial(execution.budget, sharding.device),
            backward_passes=2 if adapter is None else 1,
            router_coef=moe_aux_loss_coef,
            routers=routers_of(model.config, moe_aux_loss_coef),
        )
        self._way_for_text = self.way
        self._take(self.way)

    def _take(self, way: Way) -> None:
        self.way, sharding, dtype = way, self._sharding, self._execution.dtype
        self._runner = TreeRunner(
            self.model, way, sharding, dtype, self.kernel, logits=self._has_logits, sight=self._sight
        )
        replicas = sharding.replicas if way.name == "flat" else replace(sharding.replicas, whole_trees=False)
        self._passes = replace(self._passes, replicas=replicas, size=way.size)

    def _take_way_for(self, examples: Sequence[Example]) -> None:
        """Not every model's pictures can run flat. Every rank must take the same way."""
        way = self._way_for_text
        [has_pictures] = self._ranks.most(any(path.has_pictures for example in examples for path in example.paths))
        if has_pictures and not self._sharding.replicas.whole_trees:
            raise ConfigError("a mini-batch has a picture, which cannot have tensor parallelism; leave that size out")
        if has_pictures and way.name == "flat" and not pictures_are_causal(self.model.config):
            way = replace(choose_way(self.model.config, "forked"), layers=way.layers)
            _say_once(f"a mini-batch with a picture runs {way.name}, since its tokens see each other")
        if way != self.way:
            self._take(way)

    def forward_backward(self, examples: Sequence[Example], objective: Objective) -> ForwardOutput:
        """Adds the gradient of the mini-batch's loss.

        `Passes` packs this replica's share of the examples into trees, and gives them to `_train`.
        """
        for learner in filter(None, (self, self.teacher)):
            learner._take_way_for(examples)
        result = self._passes.train_policy(examples, objective, self._train)
        if self._unchecked:
            self._check(examples, result, objective.temperature)
        return result

    def _train(self, trees: Sequence[Tree], losses: PolicyLosses, outputs: RankOutputs) -> None:
        teacher = TeacherBeside(self.teacher) if losses.whole.needs_teacher and self.teacher else None

        def loss_of(batch: MicroBatch, features: Tensor, routes: Routes) -> Tensor:
            inputs = self._runner.head_inputs(batch, features, losses.temperature)
            chunk_loss = losses.over(batch.targets, lambda: head.score(*inputs)[0])
            theirs = teacher.head_at(batch, losses.whole.teacher_weights(batch.targets)) if teacher else None
            loss, logprobs, entropies = head.score_with_loss(*inputs, chunk_loss, theirs)
            if theirs is not None:
                losses.whole.note({TEACHER_KL: theirs.kl}, logprobs.shape)
            if losses.router is not None:
                loss = loss + sum(losses.router.part(at, logits, batch.uses) for at, (logits, _) in routes.items())
            outputs.add(batch.targets, logprobs, entropies, loss)
            return loss

        self._run(teacher.running(trees) if teacher else trees, loss_of, routes=losses.router is not None)

    def _run(self, trees: Iterable[Tree], finish: Finish, *, routes: bool = False) -> None:
        """Runs each tree forward, and backward from the losses that `finish` gives."""
        device = self._sharding.device
        for tree in trees:
            recompute = self._execution.recomputes(device, len(tree))
            with contextlib.ExitStack() as during:
                if device.type == "cpu" and len(tree) > self._execution.kept_nodes(device):
                    during.enter_context(holes_given_back(self.model))
                if type(self._sharding) is Sharding and torch.is_grad_enabled():
                    during.enter_context(gradients_in_place(self.model))
                    if self.kept is not None and self.way.name == "flat":
                        during.enter_context(self.kept.serving(tree))
                self._runner.run(tree, finish, recompute=recompute, routes=routes)
        self._sharding.end_pass()

    def _check(self, examples: Sequence[Example], result: ForwardOutput, temperature: float) -> None:
        for has_pictures in sorted(self._unchecked):  # a stock pass is a collective, so all ranks check one sequence
            own = next(
                (each for each in _last_sequences(examples, result) if each.paths[0].has_pictures == has_pictures), None
            )
            if (found := self._ranks.first(wire.encode({}, wire.pack_examples([own])) if own else b"")) is None:
                continue
            [example] = wire.unpack_examples(wire.decode(found[1]).tensors)
            path, ours, dtype = example.paths[0], example.old_logprobs, self._execution.dtype
            if path.support is not None or path.routes is not None:  # which the stock pass cannot replay
                path = TokenSequence(path.ids, path.targets)
                [ours] = self._passes.forward([Example([path], example.advantages)], temperature).scores
            assert ours is not None
            check_against_stock(self.model, self.way, self._sharding, dtype, path, ours, temperature, self._sight)
            self._unchecked.remove(has_pictures)

    def optim_step(self, lr: float) -> float:
        norm = self._state.step(lr)
        self.updates += math.isfinite(norm)
        if self.kept is not None:
            self.kept.clear()
        self._free_cache()
        return norm

    def forward(self, examples: Sequence[Example], temperature: float = 1.0) -> ForwardOutput:
        self._take_way_for(examples)
        result = self._passes.forward(examples, temperature)
        self._free_cache()
        return result

    def _score(self, trees: Sequence[Tree], temperature: float, outputs: RankOutputs) -> None:
        def score(batch: MicroBatch, features: Tensor, routes: Routes) -> None:
            outputs.add(batch.targets, *head.score(*self._runner.head_inputs(batch, features, temperature)))
            if outputs.loads is not None:
                for layer, (logits, chosen) in routes.items():
                    outputs.loads[layer] += expert_loads(chosen, batch.uses, logits.shape[1])

        self._run(trees, score, routes=outputs.loads is not None)

    def weights(self) -> Mapping[str, Tensor]:
        """The whole weights, with any adapter merged. On several ranks each read is a collective."""
        return MergedWeights(self.model, self._state.read)

    def trained_weights(self) -> Mapping[str, Tensor]:
        """Under LoRA, the adapter's factors alone, by their names in `model`."""
        return {name: self._state.read(name) for name in self._state.shapes}

    def save(self, folder: Path, *, background: bool = False) -> Future[None]:
        return save_training_state(folder, self._state, self._ranks, background=background)

    def load(self, folder: Path) -> None:
        load_training_state(folder, self._state, self.model.name_or_path, self._ranks, optimizer=self._trains)
        self._free_cache()

    def export(self, folder: Path, dtype: torch.dtype = torch.float32) -> None:
        path = self.model.name_or_path
        weights = MergedWeights(self.model, self._state.read_unrounded)
        export_model(folder, path, read_config(path, trains_tower(self.model.config)), weights, self._ranks, dtype)

    def export_adapter(self, folder: Path) -> None:
        export_adapter(folder, self.adapter, self._state, self._ranks)

    def _free_cache(self) -> None:
        """Frees torch's cached GPU memory, since an engine on the same GPU may be about to wake."""
        if self._sharding.device.type == "cuda":
            torch.cuda.empty_cache()


class TorchCritic(TorchLearner):
    """Learns values instead of logprobs: a target's score is the value of the state that it was drawn in."""

    _has_logits = False

    def __init__(
        self, model: Any, optimizer: OptimizerConfig | None, execution: Execution, *, sharding: Sharding | None = None
    ) -> None:
        if sharding is None:  # else it had to be there to be sharded
            add_value_head(model, model.device)
        super().__init__(model, optimizer, execution, sharding=sharding)

    def forward_backward(self, examples: Sequence[Example], objective: Objective) -> ForwardOutput:
        self._take_way_for(examples)
        return self._passes.train_critic(examples, objective, self._train_values)

    def _train_values(self, trees: Sequence[Tree], losses: ValueLoss, outputs: RankOutputs) -> None:
        def loss_of(batch: MicroBatch, hidden: Tensor, routes: Routes) -> Tensor:
            values = self._values(batch, hidden)
            loss = losses.over(batch.targets)(values)
            outputs.add(batch.targets, values, loss=loss)
            return loss

        self._run(trees, loss_of)

    def _score(self, trees: Sequence[Tree], temperature: float, outputs: RankOutputs) -> None:
        self._run(trees, lambda batch, hidden, routes: outputs.add(batch.targets, self._values(batch, hidden)))

    def _values(self, batch: MicroBatch, hidden: Tensor) -> Tensor:
        layer = self.model.get_output_embeddings()
        return F.linear(hidden.float(), layer.weight.float(), layer.bias.float())[:, 0].index_select(0, batch.rows)


class TeacherBeside:
    """Runs a teacher on each tree just before the policy, and holds its hidden states for the policy's head."""

    def __init__(self, teacher: TorchLearner) -> None:
        self._teacher, self._weight = teacher, None
        if teacher.way.head_scale is not None:  # read whole, since its shards are not gathered during the policy's pass
            own = teacher.model.get_output_embeddings()
            name = next(name for name, module in teacher.model.named_modules() if module is own)
            self._weight = teacher._state.read(f"{name}.weight").to(teacher._execution.dtype)
        self._hidden, self._row_of = torch.empty(0), dict[int, int]()  # by target

    def running(self, trees: Sequence[Tree]) -> Iterator[Tree]:
        for tree in trees:
            self._run(tree)
            yield tree

    def head_at(self, batch: MicroBatch, loss_weights: Tensor) -> head.Teacher:
        target_of = dict(zip(batch.rows.tolist(), batch.targets.tolist(), strict=True))  # any that leaves the row
        hidden = self._hidden[[self._row_of[target] for target in target_of.values()]]
        loss_weights = loss_weights.to(batch.rows.device)
        return head.Teacher(hidden, self._weight, self._teacher.way.head_cap, loss_weights, 0 * loss_weights)

    @torch.no_grad()
    def _run(self, tree: Tree) -> None:
        parts, self._row_of = list[Tensor](), {}

        def keep(batch: MicroBatch, features: Tensor, routes: Routes) -> None:
            rows = batch.rows + sum(map(len, parts))
            self._row_of |= zip(batch.targets.tolist(), rows.tolist(), strict=True)
            parts.append(self._teacher._runner.head_inputs(batch, features, 1.0)[0])

        self._teacher._run([replace(tree, routes=None)], keep)
        self._hidden = torch.cat(parts)


@dataclass(frozen=True)
class WithoutAdapter:
    """The reference of a LoRA run, which takes no memory of its own."""

    learner: TorchLearner

    def forward(self, examples: Sequence[Example], temperature: float) -> ForwardOutput:
        with adapter_off(self.learner.model):
            return self.learner.forward(examples, temperature)

    @property
    def replicas(self) -> Replicas:
        return self.learner.replicas


def _last_sequences(examples: Sequence[Example], result: ForwardOutput) -> Iterator[Example]:
    """The last sequence of each example that was run, with its scores as the old logprobs."""
    for example, scores in zip(examples, result.scores, strict=True):
        if scores is not None and len(scores):
            yield [each for each in replace(example, old_logprobs=scores).by_path() if len(each)][-1]


@functools.cache
def _say_once(message: str) -> None:
    logger.info("%s", message)


def add_value_head(model: Any, device: Any) -> None:
    """Puts a value head in the place of the model's own head. It starts at zero."""
    if (own := model.get_output_embeddings()) is None:
        raise ConfigError(f"a '{model.config.model_type}' model cannot be a critic, since we cannot find its head")
    layer = nn.Linear(own.weight.shape[1], 1, device=device)
    model.set_submodule(next(name for name, module in model.named_modules() if module is own), layer)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
