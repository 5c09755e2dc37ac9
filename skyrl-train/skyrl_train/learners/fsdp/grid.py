"""Arranging the ranks as replicas × sequence × tensor."""

import functools
from dataclasses import dataclass

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh


@dataclass(frozen=True)
class Grid:
    """Neighbouring ranks, which are on one node, split a layer's weights: they talk the most."""

    everyone: DeviceMesh
    shards: DeviceMesh  # the ranks with the same part of each layer
    sequence: dist.ProcessGroup | None  # None: of one rank
    tensor: dist.ProcessGroup | None

    @classmethod
    def of(cls, device_type: str, tensor_size: int, sequence_size: int) -> "Grid":
        """The policy, the reference and the critic share one if they can, since a group takes memory on a GPU."""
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
