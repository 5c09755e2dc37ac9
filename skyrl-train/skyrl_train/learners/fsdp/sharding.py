"""Shards a model over a grid of ranks with FSDP2."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from skyrl_train.checkpoints.shards import Shard
from skyrl_train.learners.fsdp.tensor_parallel import split_layers
from skyrl_train.learners.passes import Replicas
from skyrl_train.learners.sharding import MicroBatch, Sharding
from skyrl_train.models.anatomy import blocks, mixture_in
from skyrl_train.models.distributed import Ranks, UlyssesLayout
from skyrl_train.models.loading import make_tables
from skyrl_train.models.tree_attention import Kernel, TreeLayout
from skyrl_train.packing import Tree


@dataclass(frozen=True)
class Grid:
    """Arranges the ranks into groups for FSDP, sequence and tensor parallelism.

    Neighbouring ranks, which are on one node, split a layer's weights: they talk the most.
    """

    everyone: DeviceMesh
    shards: DeviceMesh  # the ranks with the same part of each layer
    sequence: dist.ProcessGroup | None  # None: of one rank
    tensor: DeviceMesh | None

    @classmethod
    def of(cls, device_type: str, tensor_size: int, sequence_size: int) -> "Grid":
        """The grid for these parallel sizes.

        The policy, the reference and the critic share one if they can, since a group takes memory on a GPU.
        """
        return _grid(dist.group.WORLD, device_type, tensor_size, sequence_size)

    @property
    def tensor_size(self) -> int:
        return 1 if self.tensor is None else self.tensor.size()

    @property
    def tensor_rank(self) -> int:
        return dist.get_rank() % self.tensor_size

    @property
    def replica_size(self) -> int:
        return self.tensor_size * (1 if self.sequence is None else self.sequence.size())


@functools.lru_cache(maxsize=3)
def _grid(world: dist.ProcessGroup, device_type: str, tensor_size: int, sequence_size: int) -> Grid:
    everyone = shards = init_device_mesh(device_type, (world.size(),))
    sequence = tensor = None
    if tensor_size > 1:
        mesh = init_device_mesh(
            device_type, (world.size() // tensor_size, tensor_size), mesh_dim_names=("shards", "tensor")
        )
        shards, tensor = mesh["shards"], mesh["tensor"]
    if sequence_size > 1:
        shape = (world.size() // (sequence_size * tensor_size), sequence_size, tensor_size)
        sequence = init_device_mesh(device_type, shape).get_group(1)
    return Grid(everyone, shards, sequence, tensor)


class FsdpSharding(Sharding):
    """Spreads a model's weights over a grid of ranks.

    A layer is split among the tensor-parallel ranks, and each part is sharded by rows over the ranks that have it.

    The embeddings, the last norm, the head and an MoE's experts are sharded over all ranks.
    """

    def __init__(self, model: Any, grid: Grid, device: torch.device, dtype: torch.dtype, *, offload: bool) -> None:
        """Shards a model on the meta device in place, and leaves its weights to be filled in."""
        super().__init__(device)
        _start_autograd()
        ranks, size = Ranks.world(), grid.replica_size
        self.replicas = Replicas.of(ranks.rank // size, ranks.count // size, whole_trees=size == 1)
        self._grid = grid
        make_tables(model, device)  # first, since it initializes the weights, which for a DTensor is a collective
        self._partial = set() if grid.tensor is None else split_layers(model, grid.tensor, dtype)
        tables = [(each, *named) for each in model.modules() for named in each.named_buffers(recurse=False)]
        policies: dict[str, Any] = {
            "mp_policy": MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
            "offload_policy": CPUOffloadPolicy(pin_memory=device.type == "cuda") if offload else OffloadPolicy(),
        }
        layers = blocks(model).values()
        experts = [mixture.experts for mixture in map(mixture_in, layers) if mixture and grid.tensor is not None]
        stacked = [each for each in experts if not isinstance(each, nn.ModuleList | nn.ModuleDict)]
        units = [fully_shard(each, mesh=grid.everyone, **policies) for each in stacked]
        units += [fully_shard(layer, mesh=grid.shards, **policies) for layer in layers]
        self._root: Any = _Root(model)
        fully_shard(self._root, mesh=grid.everyone, **policies)
        unit: Any
        for unit in (*units, self._root):  # the loss is weighted for the whole mini-batch already
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
        self._root.to_empty(device="cpu" if offload else device)
        for module, name, table in tables:  # a buffer is whole on every rank, and is never offloaded
            module._buffers[name] = torch.empty_like(table, device=device) if table.is_meta else table
        self._parameters: dict[str, Any] = dict(model.named_parameters(remove_duplicate=False))

    def micro_batch(self, tree: Tree, kernel: Kernel) -> MicroBatch:
        grid = self._grid
        tree = tree.padded(grid.replica_size)
        size, at = len(tree) // grid.replica_size, self.replicas.ranks.rank % grid.replica_size
        first = at - grid.tensor_rank
        own, seen = slice(at * size, (at + 1) * size), slice(first * size, (first + grid.tensor_size) * size)
        if grid.sequence is None:
            return MicroBatch.of(tree, TreeLayout(tree.runs, self.device, kernel), own, seen)
        return MicroBatch.of(tree, UlyssesLayout(tree.runs, self.device, kernel, grid.sequence), own, seen)

    def run[Result](self, forward: Callable[[], Result]) -> Result:
        return self._root(forward)

    def end_pass(self) -> None:
        self._root.reshard()  # without a backward pass it would keep its weights, and not see the next update

    def local(self, tensor: Tensor) -> Tensor:
        assert isinstance(tensor, DTensor)
        with torch.no_grad():
            return tensor.to_local().detach()

    def whole(self, name: str, local: Tensor) -> Tensor:
        like = self._parameters[name]
        layout = {"shape": like.shape, "stride": like.stride()}
        return DTensor.from_local(local.to(self.device), like.device_mesh, like.placements, **layout).full_tensor()

    def shard(self, name: str, local: Tensor, *, once: bool = False) -> Shard:
        like, grid = self._parameters[name], self._grid
        shard = Shard(compute_local_shape_and_global_offset(like.shape, like.device_mesh, like.placements)[1], local)
        if not once or not self._is_repeated(name):
            return shard
        return shard.rows(*(len(local) * at // grid.tensor_size for at in (grid.tensor_rank, grid.tensor_rank + 1)))

    def finish_gradients(self, gradients: Mapping[str, Tensor]) -> Tensor:
        """Sums the gradients that each tensor-parallel rank has a term of, and returns the whole gradient's norm."""
        grid = self._grid
        terms = [each for name, each in gradients.items() if name in self._partial and self._is_repeated(name)]
        if terms and grid.tensor is not None:
            flat = torch.cat([gradient.flatten() for gradient in terms]).to(self.device)
            dist.all_reduce(flat, group=grid.tensor.get_group())
            for gradient, total in zip(terms, flat.split([each.numel() for each in terms]), strict=True):
                gradient.copy_(total.view_as(gradient))
        counted = [each for name, each in gradients.items() if grid.tensor_rank == 0 or not self._is_repeated(name)]
        square = torch.nn.utils.get_total_norm(counted).double().square().cpu()
        return self.replicas.ranks.sum(square).sqrt().float()

    def _is_repeated(self, name: str) -> bool:
        """Whether the tensor-parallel ranks all hold the same share of a parameter, as of a layer's norms."""
        like = self._parameters[name]
        return like.device_mesh.size() < self.replicas.ranks.count or like.placements[-1].is_replicate()


class _Root(nn.Module):
    """Runs any function as the forward of FSDP's root module.

    FSDP has a module's weights whole during its forward, and our head and loss are not in the model's own.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward[Result](self, forward: Callable[[], Result]) -> Result:
        return forward()


def _start_autograd() -> None:
    """Runs an empty backward pass, so that autograd starts before DTensor is used.

    On a machine without a GPU, DTensor makes a CUDA build of torch pretend to have eight. If the first backward pass
    comes after that, autograd starts a thread for each, and now and then one of them aborts the process.
    """
    with torch.enable_grad():
        torch.zeros((), requires_grad=True).backward()
