"""Reads a checkpoint's folder as docs/formats.md describes it, with safetensors alone."""

import json

import torch
from safetensors import safe_open


def read_whole(folder):
    """Each stored tensor by its key, put together from its shards. Every number must be there once."""
    index, tensors, counts = json.loads((folder / "index.json").read_text()), {}, {}
    for path in folder.glob("shard-*.safetensors"):
        with safe_open(path, "pt") as file:
            for key, place in json.loads(file.metadata()["DCP_SHARDING_INFO"]).items():
                shard, shape = file.get_tensor(key), index["shapes"][key.partition(":")[0]]
                box = tuple(slice(at, at + size) for at, size in zip(place["saved_offsets"], shard.shape, strict=True))
                tensors.setdefault(key, torch.empty(shape))[box] = shard
                counts.setdefault(key, torch.zeros(shape))[box] += 1
    assert len(tensors) == len(index["shapes"]) * (3 if index["steps"] else 1)
    assert all((count == 1).all() for count in counts.values())
    return tensors | {f"{name}:step": torch.tensor(float(index["steps"])) for name in index["shapes"] if index["steps"]}
