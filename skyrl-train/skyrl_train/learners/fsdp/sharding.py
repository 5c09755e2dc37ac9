"""A model under FSDP2."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from skyrl_train.learners.fsdp.grid import Grid
from skyrl_train.learners.fsdp.tensor_parallel import Split, exchange_tokens, split_of
from skyrl_train.learners.passes import Replicas
from skyrl_train.learners.sharding import Sharding
from skyrl_train.learners.tree_piece import Piece
from skyrl_train.models.collectives import all_gather
from skyrl_train.models.ranks import Ranks
from skyrl_train.models.tree_attention import Kernel, TreeLayout
from skyrl_train.models.ulysses import UlyssesLayout
from skyrl_train.packing.tree import Tree


class FsdpSharding(Sharding):
    """A layer is split among the tensor-parallel ranks, and each part is sharded by rows over the ranks that have it.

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
        # As in one process, the residual stream and the rotations stay in float32.
        model.model.embed_tokens.register_forward_hook(lambda _, args, output: output.float())
        policies: dict[str, Any] = {
            "mp_policy": MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
            "offload_policy": CPUOffloadPolicy(pin_memory=device.type == "cuda") if offload else OffloadPolicy(),
        }
        units = [fully_shard(layer, mesh=grid.shards, **policies) for layer in model.model.layers]
        self._root: Any = _Root(model)
        fully_shard(self._root, mesh=grid.everyone, **policies)
        unit: Any
        for unit in (*units, self._root):  # the loss is weighted for the whole mini-batch already
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
        self._root.to_empty(device="cpu" if offload else device)
        model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(device)  # no file has its tables

    def piece(self, tree: Tree, kernel: Kernel) -> Piece:
        grid = self._grid
        tree = tree.padded(grid.replica_size)
        size, at = len(tree) // grid.replica_size, self.replicas.ranks.rank % grid.replica_size
        first = at - grid.tensor_rank
        own, seen = slice(at * size, (at + 1) * size), slice(first * size, (first + grid.tensor_size) * size)
        if grid.sequence is None:
            return Piece.of(tree, TreeLayout(tree.runs, self.device, kernel), own, seen)
        return Piece.of(tree, UlyssesLayout(tree.runs, self.device, kernel, grid.sequence), own, seen)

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
        """Of this rank's tensor-parallel part. FSDP divides them as `torch.chunk` does, so the last may get none."""
        mesh = self._mesh(name)
        size = -(-self._rows(name) // mesh.size())
        return slice(mesh.get_local_rank() * size, (mesh.get_local_rank() + 1) * size)

    def share_of_rows(self, name: str, rows: Tensor) -> Tensor:
        """From the `own_rows` of a parameter that is not split along its rows."""
        split = self._split(name)
        return rows if split is None else split.cut(rows, self._grid.tensor_rank, self._grid.tensor_size)

    def finish_gradients(self, gradients: Mapping[str, Tensor]) -> Tensor:
        """A layer's norms, its router and half of each adapter are whole on every tensor-parallel rank."""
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
    """FSDP has a module's weights whole during its forward, and our head and loss are not in the model's own."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward[Result](self, forward: Callable[[], Result]) -> Result:
        return forward()


def _start_autograd() -> None:
    """On a machine without a GPU, DTensor makes a CUDA build of torch pretend to have eight. If the first backward pass
    comes after that, autograd starts a thread for each, and now and then one of them aborts the process."""
    with torch.enable_grad():
        torch.zeros((), requires_grad=True).backward()


def _in_layer(name: str) -> bool:
    return name.startswith("model.layers.")
