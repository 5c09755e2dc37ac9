"""Loading a model straight into its shards. A rank maps the files and copies only its own share of each weight."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from skyrl_train.config.placement import Parallelism
from skyrl_train.config.trainer import LoraConfig
from skyrl_train.learners.fsdp.sharding import FsdpSharding, Grid
from skyrl_train.learners.torch_learner import add_value_head
from skyrl_train.models.anatomy import text_weights
from skyrl_train.models.distributed import Ranks
from skyrl_train.models.loading import build_policy
from skyrl_train.models.lora import add_adapter_to_skeleton, base_name
from skyrl_train.models.stored_weights import StoredWeights


@dataclass(frozen=True)
class ShardedLoader:
    """Loads a model into FSDP2 shards. Its calls are collectives."""

    path: str
    config: Any  # the model's
    parallelism: Parallelism
    device: torch.device
    dtype: torch.dtype  # to compute in

    def trainable(self, lora: LoraConfig, seed: int, *, value_head: bool = False) -> tuple[Any, Any, FsdpSharding]:
        """The model, peft's wrapper if it has an adapter, and its sharding."""
        model = build_policy(self.config, torch.device("meta"))
        adapter = add_adapter_to_skeleton(model, lora, seed) if lora.rank else None
        if value_head:
            add_value_head(model, "cpu")
        return model, adapter, self._load(model)

    def frozen(self) -> tuple[Any, FsdpSharding]:
        """Loads a model that only scores, and its sharding."""
        model = build_policy(self.config, torch.device("meta")).requires_grad_(False)
        return model, self._load(model)

    def _load(self, model: Any) -> FsdpSharding:
        with Ranks.world().together():
            stored = StoredWeights(self.path, self.config)
        model.name_or_path, fresh, keys = self.path, _set_aside(model), self.parallelism
        for parameter in model.parameters():
            if not parameter.requires_grad and parameter.dim() > 1:  # no update needs it in float32
                parameter.data = parameter.data.to(self.dtype)
        grid = Grid.of(self.device.type, keys.tensor_parallel_size, keys.sequence_parallel_size)
        sharding = FsdpSharding(model, grid, self.device, self.dtype, offload=keys.fsdp_config.cpu_offload)
        with Ranks.world().together():
            for name, parameter in model.named_parameters():
                offsets, local = sharding.shard(name, sharding.local(parameter))
                rows, *rest = (slice(at, at + size) for at, size in zip(offsets, local.shape, strict=True))
                if local.numel():
                    own = fresh[name][rows] if name in fresh else stored.read(base_name(name), parameter.shape, rows)
                    local.copy_(own[:, *rest])
            for name, buffer in text_weights(model).items():
                if not isinstance(buffer, nn.Parameter):
                    buffer.copy_(stored.read(base_name(name), buffer.shape))
        return sharding


def _set_aside(model: Any) -> dict[str, Tensor]:
    """Takes out the parameters that have values, which are those that no file has.

    In the model, they are moved to the meta device.
    """
    fresh = {name: parameter.detach() for name, parameter in model.named_parameters() if not parameter.is_meta}
    for owner in {name.rpartition(".")[0] for name in fresh}:
        model.get_submodule(owner).to("meta")
    return fresh
