"""Trains a transformers model over prefix trees: in one process, or with a `Sharding` on each of several ranks.

An update reads from top to bottom: `forward_backward` packs the mini-batch into micro-batches, runs each forward,
takes its loss and runs it backward; then `optim_step` applies the gradient.
"""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from skyrl_train.checkpoints.exports import export_adapter, export_model
from skyrl_train.checkpoints.tensors import MOMENTS, Part, frozen_digest, load_training_state, save_training_state
from skyrl_train.config.trainer import OptimizerConfig
from skyrl_train.learners.base import Example, Execution, ForwardOutput, Objective
from skyrl_train.learners.losses import PolicyLosses, ValueLoss
from skyrl_train.learners.passes import Passes, RankOutputs
from skyrl_train.learners.sharding import MicroBatch, Sharding
from skyrl_train.models import head
from skyrl_train.models.cost import Cost
from skyrl_train.models.lora import MergedWeights, adapter_off
from skyrl_train.models.router_loss import expert_loads, recorded_routes, routers_of
from skyrl_train.models.tree_attention import choose_kernel
from skyrl_train.packing import Tree


class TorchLearner:
    """Trains a model from `load_policy`, or if `add_adapter` gave one, only its `adapter`.

    Weights, gradients and optimizer state stay float32, whatever the compute type. Without an optimizer it only scores.
    """

    def __init__(
        self,
        model: Any,
        optimizer: OptimizerConfig | None,
        execution: Execution,
        adapter: Any = None,
        *,
        moe_aux_loss_coef: float = 0.0,
        sharding: Sharding | None = None,
    ) -> None:
        self.model, self.adapter, self.updates = model.train(), adapter, 0
        self._sharding = sharding = sharding or Sharding(model.device)
        self._ranks, self._execution, self._trains = sharding.replicas.ranks, execution, optimizer is not None
        self._state = TorchState(model, optimizer, sharding)
        self.cost = Cost.of(model, sharding.shape)
        head_size = model.model.layers[0].self_attn.head_dim
        self.kernel = execution.attention or choose_kernel(sharding.device, execution.dtype, head_size)
        self._passes = Passes(
            self._score,
            self.cost,
            functools.partial(execution.budget, sharding.device),
            sharding.replicas,
            backward_passes=2 if model.model.embed_tokens.weight.requires_grad else 1,
            router_coef=moe_aux_loss_coef,
            routers=routers_of(model.config, moe_aux_loss_coef),
        )
        if self._trains:
            # The engines' extras bring older releases of transformers, which have only the second name.
            enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
            enable({"use_reentrant": False})

    def forward_backward(self, examples: Sequence[Example], objective: Objective) -> ForwardOutput:
        """Adds the gradient of the mini-batch's loss.

        `Passes` packs the examples into trees, and gives this rank's share of them to `_train`.
        """
        return self._passes.train_policy(examples, objective, self._train)

    def _train(self, trees: Sequence[Tree], losses: PolicyLosses, outputs: RankOutputs) -> None:
        for batch in self._micro_batches(trees):
            loss, logprobs, entropies = self._sharding.run(functools.partial(self._loss, batch, losses))
            loss.backward()
            outputs.add(batch.targets, logprobs, entropies, loss)

    def _micro_batches(self, trees: Sequence[Tree]) -> Iterator[MicroBatch]:
        for tree in trees:
            # Our models have no dropout, so the mode only turns their checkpointing on and off.
            self.model.train(self._execution.recomputes(self._sharding.device, len(tree)))
            yield self._sharding.micro_batch(tree, self.kernel)
        self._sharding.end_pass()

    def _hidden(self, batch: MicroBatch) -> Float[Tensor, "rows hidden"]:
        """The forward pass. It gives the hidden states of the nodes that predict a target."""
        dtype, ids, positions = self._execution.dtype, batch.ids[None], batch.positions[None]
        # Each weight is used once, so autocast's cache would only hold a copy of the whole model until the pass ends.
        with torch.autocast(self._sharding.device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False):
            output = self.model.model(ids, position_ids=positions, use_cache=False, tree=batch.layout)
        return output.last_hidden_state[0].index_select(0, batch.predictors)

    def _head_inputs(self, batch: MicroBatch, temperature: float) -> tuple[Tensor, Tensor, head.Edges]:
        edges, dtype = head.Edges(batch.rows, batch.labels, temperature), self._execution.dtype
        return self._hidden(batch).to(dtype), self.model.lm_head.weight.to(dtype), edges

    def _loss(self, batch: MicroBatch, losses: PolicyLosses) -> tuple[Tensor, Tensor, Tensor]:
        with recorded_routes(self.model, losses.router is not None) as routes:
            inputs = self._head_inputs(batch, losses.temperature)
        chunk_loss = losses.over(batch.targets, lambda: head.score(*inputs)[0])
        loss, logprobs, entropies = head.score_with_loss(*inputs, chunk_loss)
        if losses.router is not None:
            loss = loss + sum(losses.router.part(layer, logits, batch.uses) for layer, (logits, _) in routes.items())
        return loss, logprobs, entropies

    def optim_step(self, lr: float) -> float:
        norm = self._state.step(lr)
        self.updates += math.isfinite(norm)
        self._free_cache()
        return norm

    def forward(self, examples: Sequence[Example], temperature: float = 1.0) -> ForwardOutput:
        result = self._passes.forward(examples, temperature)
        self._free_cache()
        return result

    def _score(self, trees: Sequence[Tree], temperature: float, outputs: RankOutputs) -> None:
        def score(batch: MicroBatch) -> tuple[Tensor, Tensor]:
            return head.score(*self._head_inputs(batch, temperature))

        for batch in self._micro_batches(trees):
            with recorded_routes(self.model, outputs.loads is not None) as routes:
                outputs.add(batch.targets, *self._sharding.run(functools.partial(score, batch)))
            if outputs.loads is not None:
                for layer, (logits, chosen) in routes.items():
                    outputs.loads[layer] += expert_loads(chosen, batch.uses, logits.shape[1])

    def weights(self) -> Mapping[str, Tensor]:
        """The whole weights, with any adapter merged. On several ranks each read is a collective."""
        return MergedWeights(self.model, self._state.read)

    def save(self, folder: Path) -> None:
        save_training_state(folder, self._state, self._ranks)

    def load(self, folder: Path) -> None:
        load_training_state(folder, self._state, self.model.name_or_path, self._ranks, optimizer=self._trains)
        self._free_cache()

    def export(self, folder: Path) -> None:
        export_model(folder, self.model.name_or_path, self.model.config, self.weights(), self._ranks)

    def export_adapter(self, folder: Path) -> None:
        export_adapter(folder, self.adapter, self._state, self._ranks)

    def _free_cache(self) -> None:
        """Frees torch's cached GPU memory, since an engine on the same GPU may be about to wake."""
        if self._sharding.device.type == "cuda":
            torch.cuda.empty_cache()


class TorchCritic(TorchLearner):
    """Learns values instead of logprobs: a target's score is the value of the state that it was drawn in."""

    def __init__(
        self, model: Any, optimizer: OptimizerConfig | None, execution: Execution, *, sharding: Sharding | None = None
    ) -> None:
        if sharding is None:  # else it had to be there to be sharded
            add_value_head(model, model.device)
        super().__init__(model, optimizer, execution, sharding=sharding)

    def forward_backward(self, examples: Sequence[Example], objective: Objective) -> ForwardOutput:
        return self._passes.train_critic(examples, objective, self._train_values)

    def _train_values(self, trees: Sequence[Tree], losses: ValueLoss, outputs: RankOutputs) -> None:
        for batch in self._micro_batches(trees):
            values = self._sharding.run(functools.partial(self._values, batch))
            loss = losses.over(batch.targets)(values)
            loss.backward()
            outputs.add(batch.targets, values, loss=loss)

    def _score(self, trees: Sequence[Tree], temperature: float, outputs: RankOutputs) -> None:
        for batch in self._micro_batches(trees):
            outputs.add(batch.targets, self._sharding.run(functools.partial(self._values, batch)))

    def _values(self, batch: MicroBatch) -> Tensor:
        weight, bias = self.model.lm_head.weight.float(), self.model.lm_head.bias.float()
        return F.linear(self._hidden(batch).float(), weight, bias)[:, 0].index_select(0, batch.rows)


@dataclass(frozen=True)
class WithoutAdapter:
    """The reference of a LoRA run, which takes no memory of its own."""

    learner: TorchLearner

    def forward(self, examples: Sequence[Example], temperature: float) -> ForwardOutput:
        with adapter_off(self.learner.model):
            return self.learner.forward(examples, temperature)


def add_value_head(model: Any, device: Any) -> None:
    """Puts a value head in the place of the model's own head. It starts at zero."""
    model.lm_head = nn.Linear(model.config.hidden_size, 1, device=device)
    for parameter in model.lm_head.parameters():
        nn.init.zeros_(parameter)


class TorchState:
    """Holds a torch learner's weights and optimizer, as a `TrainingState`.

    AdamW works on each rank's own shares, as plain tensors.
    """

    def __init__(self, model: Any, config: OptimizerConfig | None, sharding: Sharding) -> None:
        self._sharding, self._config = sharding, config
        self._parameters = dict(model.named_parameters(remove_duplicate=False))
        self._frozen = [name for name, parameter in model.named_parameters() if not parameter.requires_grad]
        self._trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self._shares = {name: sharding.local(parameter) for name, parameter in self._trained.items()}
        self.shapes = {name: sharding.shape(name, parameter) for name, parameter in self._trained.items()}
        if config is not None:
            self._optimizer = torch.optim.AdamW(
                self._shares.values(), betas=config.adam_betas, weight_decay=config.weight_decay, fused=True
            )
            # Kept for good. AdamW skips a parameter without a gradient, which would make skipping an example visible.
            for parameter in self._trained.values():
                parameter.grad = torch.zeros_like(parameter)

    @torch.no_grad()
    def step(self, lr: float) -> float:
        """Takes an optimizer step, clears the gradient and returns its norm.

        A norm that is not finite skips the step.
        """
        assert self._config is not None
        gradients = {}
        for name, parameter in self._trained.items():  # FSDP may have moved them since
            self._shares[name].data = self._sharding.local(parameter)
            self._shares[name].grad = gradients[name] = self._sharding.local(parameter.grad)
        norm = self._sharding.finish_gradients(gradients)
        if math.isfinite(norm):
            if norm > self._config.max_grad_norm > 0:
                torch.nn.utils.clip_grads_with_norm_(self._shares.values(), self._config.max_grad_norm, norm)
            self._optimizer.param_groups[0]["lr"] = lr
            self._optimizer.step()
        self._optimizer.zero_grad(set_to_none=False)
        return norm.item()

    @property
    def steps(self) -> int:
        return int(next(iter(self._optimizer.state.values()), {"step": 0})["step"])

    @functools.cached_property
    def frozen(self) -> str:
        return frozen_digest(self.read(name) for name in self._frozen)

    def read(self, name: str, part: Part = "weight") -> Tensor:
        return self._sharding.whole(name, self._local(name, part))

    def write(self, name: str, part: Part, whole: Tensor) -> None:
        self._local(name, part).copy_(self._sharding.share(name, whole))

    def restart_optimizer(self, steps: int) -> None:
        self._optimizer.state.clear()
        for share in self._shares.values() if steps else ():
            moments = {part: torch.zeros_like(share) for part in MOMENTS}
            self._optimizer.state[share] = {"step": torch.tensor(float(steps), device=share.device), **moments}

    def _local(self, name: str, part: Part) -> Tensor:
        if part == "weight":
            return self._sharding.local(self._parameters[name])
        return self._optimizer.state[self._shares[name]][part]
