"""Encodes a training state as one safetensors file, and decodes it."""

import json

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from tx.error import TxError
from tx.models.adapter import Adapter, LoraConfig, Tensors
from tx.training.state import TrainingState

FORMAT_VERSION = 1
STATE_FILE = "state.safetensors"


def encode_state(state: TrainingState) -> bytes:
    parts = {
        "adapter": state.adapter.tensors,
        "first_moment": state.first_moment,
        "second_moment": state.second_moment,
        "gradient": state.gradient,
    }
    tensors = {f"{part}/{name}": np.ascontiguousarray(each) for part in parts for name, each in parts[part].items()}
    facts = {
        "lora": state.adapter.config.model_dump(),
        "steps": state.steps,
        "examples": state.examples,
        "course": state.course,
    }
    return safetensors.numpy.save(tensors, {"tx.format_version": str(FORMAT_VERSION), "tx.state": json.dumps(facts)})


def decode_state(data: bytes, where: str) -> TrainingState:
    try:
        tensors = safetensors.numpy.load(data)
        metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]
        version = int(metadata["tx.format_version"])
    except (SafetensorError, KeyError, ValueError) as error:
        raise TxError(f"{where} is damaged, or is not a tx checkpoint: {error}") from error
    if version > FORMAT_VERSION:
        raise TxError(f"{where} has format version {version}, and this tx reads up to {FORMAT_VERSION}; upgrade tx")

    def part(name: str) -> Tensors:
        return {key.partition("/")[2]: tensor for key, tensor in tensors.items() if key.startswith(f"{name}/")}

    facts = json.loads(metadata["tx.state"])
    adapter = Adapter(LoraConfig(**facts["lora"]), part("adapter"))
    return TrainingState(
        adapter,
        facts["steps"],
        part("first_moment"),
        part("second_moment"),
        part("gradient"),
        facts["examples"],
        facts["course"],
    )
