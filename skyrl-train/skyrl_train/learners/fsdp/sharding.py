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

from skyrl_train.learners.fsdp.tensor_parallel import Split, exchange_tokens, split_of
from skyrl_train.learners.passes import Replicas
from skyrl_train.learners.sharding import MicroBatch, Sharding
from skyrl_train.models.anatomy import blocks
from skyrl_train.models.distributed import Ranks, UlyssesLayout, all_gather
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
    tensor: dist.ProcessGroup | None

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
        shards, tensor = mesh["shards"], mesh.get_group("tensor")
    if sequence_size > 1:
        shape = (world.size() // (sequence_size * tensor_size), sequence_size, tensor_size)
        sequence = init_device_mesh(device_type, shape).get_group(1)
    return Grid(everyone, shards, sequence, tensor)


class FsdpSharding(Sharding):
    """Spreads a model's weights over a grid of ranks.

    A layer is split among the tensor-parallel ranks, and each part is sharded by rows over the ranks that have it.

    The embeddings, the last norm and the head are sharded over all ranks.
    """

    def __init__(self, model: Any, grid: Grid, device: torch.device, dtype: torch.dtype, *, offload: bool) -> None:
        """Shards a model on the meta device in place, and leaves its weights to be filled in."""
        super().__init__(device)
        _start_autograd()
        ranks, size = Ranks.world(), grid.replica_size
        self.replicas = Replicas(ranks, ranks.rank // size, ranks.count // size, whole_trees=size == 1)
        self._grid = grid
        self._shapes = {name: weight.shape for name, weight in model.named_parameters(remove_duplicate=False)}
        if grid.tensor is not None:
            self._split_layers(model, grid.tensor, dtype)
        make_tables(model, device)
        tables = [(each, *named) for each in model.modules() for named in each.named_buffers(recurse=False)]
        policies: dict[str, Any] = {
            "mp_policy": MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
            "offload_policy": CPUOffloadPolicy(pin_memory=device.type == "cuda") if offload else OffloadPolicy(),
        }
        units = [fully_shard(layer, mesh=grid.shards, **policies) for layer in blocks(model).values()]
        self._root: Any = _Root(model)
        fully_shard(self._root, mesh=grid.everyone, **policies)
        unit: Any
        for unit in (*units, self._root):  # the loss is weighted for the whole mini-batch already
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
        self._root.to_empty(device="cpu" if offload else device)
        for module, name, table in tables:  # a buffer is whole on every rank, and is never offloaded
            module._buffers[name] = torch.empty_like(table, device=device) if table.is_meta else table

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

    def shape(self, name: str, parameter: Tensor) -> torch.Size:
        return self._shapes[name]

    def whole(self, name: str, local: Tensor) -> Tensor:
        rows, mesh, split = self._rows(name), self._mesh(name), self._split(name)
        padded = torch.zeros(-(-rows // mesh.size()), *local.shape[1:], dtype=local.dtype, device=self.device)
        padded[: len(local)] = local
        part = all_gather(padded, mesh.get_group())[:rows]
        return part if split is None or self._grid.tensor is None else split.join(part, self._grid.tensor)

    def share(self, name: str, whole: Tensor) -> Tensor:
        split, grid = self._split(name), self._grid
        if split is None:
            return whole[self.own_rows(name)]
        if split.dim == 0:
            return split.cut(whole, grid.tensor_rank, grid.tensor_size)[self.own_rows(name)]
        return self.share_of_rows(name, whole[self.own_rows(name)])

    def own_rows(self, name: str) -> slice:
        """The rows that this rank holds of its tensor-parallel part of a parameter.

        FSDP divides them as `torch.chunk` does, so the last rank may get none.
        """
        mesh = self._mesh(name)
        size = -(-self._rows(name) // mesh.size())
        return slice(mesh.get_local_rank() * size, (mesh.get_local_rank() + 1) * size)

    def share_of_rows(self, name: str, rows: Tensor) -> Tensor:
        """Cuts this rank's share from the `own_rows` of a parameter that is not split along its rows."""
        split = self._split(name)
        return rows if split is None else split.cut(rows, self._grid.tensor_rank, self._grid.tensor_size)

    def finish_gradients(self, gradients: Mapping[str, Tensor]) -> Tensor:
        """Sums the gradients that tensor-parallel ranks repeat, and returns the whole gradient's norm.

        A layer's norms, its router and half of each adapter are whole on every tensor-parallel rank.
        """
        grid, repeated = self._grid, {}
        if grid.tensor is not None:
            repeated = {name: each for name, each in gradients.items() if _in_layer(name) and not self._split(name)}
        if repeated:
            flat = torch.cat([gradient.flatten() for gradient in repeated.values()]).to(self.device)
            dist.all_reduce(flat, group=grid.tensor)
            for gradient, total in zip(
                repeated.values(), flat.split([each.numel() for each in repeated.values()]), strict=True
            ):
                gradient.copy_(total.view_as(gradient))
        counted = [each for name, each in gradients.items() if name not in repeated or grid.tensor_rank == 0]
        square = torch.nn.utils.get_total_norm(counted).double().square().cpu()
        return self.replicas.ranks.sum(square).sqrt().float()

    def _split_layers(self, model: Any, group: dist.ProcessGroup, dtype: torch.dtype) -> None:
        for name, weight in list(model.named_parameters()):
            if split := self._split(name):
                owner, _, attribute = name.rpartition(".")
                part = split.cut(weight.detach(), 0, group.size()).contiguous()
                setattr(model.get_submodule(owner), attribute, nn.Parameter(part, weight.requires_grad))
        for layer in model.model.layers:
            exchange_tokens(layer, group, dtype)

    def _split(self, name: str) -> Split | None:
        return None if self._grid.tensor is None else split_of(name)

    def _mesh(self, name: str) -> DeviceMesh:
        return self._grid.shards if _in_layer(name) else self._grid.everyone

    def _rows(self, name: str) -> int:
        split = self._split(name)
        return self._shapes[name][0] // (self._grid.tensor_size if split and split.dim == 0 else 1)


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


def _in_layer(name: str) -> bool:
    return name.startswith("model.layers.")
