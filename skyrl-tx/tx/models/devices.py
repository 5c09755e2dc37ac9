"""The device mesh: replicas of the model along "data", and each replica's weights split along "tensor"."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tx.error import TxError
from tx.layers.attention_kernels import CUDNN, PLAIN, Kernel, checked
from tx.models.architecture import Architecture
from tx.settings import ComputeSettings


class Devices:
    def __init__(self, settings: ComputeSettings) -> None:
        self.copies, self.shards = settings.data_parallel_size, settings.tensor_parallel_size
        needed, found = self.copies * self.shards, jax.devices()
        if needed > len(found):
            raise TxError(f"tensor and data parallelism need {needed} devices, and JAX finds {len(found)}")
        self.mesh = Mesh(np.array(found[:needed]).reshape(self.copies, self.shards), ("data", "tensor"))
        self.everywhere = NamedSharding(self.mesh, PartitionSpec())
        self.by_rows = NamedSharding(self.mesh, PartitionSpec("data"))
        self.is_cpu = found[0].platform == "cpu"
        automatic = "float32" if self.is_cpu else "bfloat16"
        self.dtype = jnp.dtype(automatic if settings.dtype == "auto" else settings.dtype)

    def place(self, weight: np.ndarray, split: int | None = None, *, exact: bool = False) -> jax.Array:
        """Puts a weight on the mesh, sharded along the axis `split`, and in float32 if it must be `exact`.

        An axis that does not divide evenly stays whole.
        """
        axes: list[str | None] = [None] * weight.ndim
        if split is not None and weight.shape[split] % self.shards == 0:
            axes[split] = "tensor"
        sharding = NamedSharding(self.mesh, PartitionSpec(*axes))
        return jax.device_put(np.ascontiguousarray(weight, np.float32 if exact else self.dtype), sharding)

    def attention_kernel(self, model: Architecture, shard_heads: bool) -> Kernel:
        """Returns the platform's fused attention, if it has one that passes its check at this model's sizes."""
        if self.mesh.devices.flat[0].platform != "gpu" or self.dtype != jnp.bfloat16:
            return PLAIN
        sharding = NamedSharding(self.mesh, PartitionSpec(None, "tensor" if shard_heads else None))
        return checked(CUDNN, model.heads, model.kv_heads, model.head_size, self.dtype, sharding)


def configure_jax(compilations: Path) -> None:
    """Sets up JAX's compilation cache and full-precision matrix products.

    Compiled programs are kept in `compilations` for the next start, unless JAX_COMPILATION_CACHE_DIR already names a
    folder.
    """
    if not jax.config.jax_compilation_cache_dir:
        jax.config.update("jax_compilation_cache_dir", str(compilations))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_default_matmul_precision", "highest")  # else float32 means fewer bits on an accelerator
