"""Verifying a sync, by comparing digests of the learner's weights with digests of those that each engine holds.

The logprob gap cannot do this in bfloat16, where rounding moves the logprobs more than a step does.
"""

import hashlib
import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from skyrl_train.error import TrainingError

logger = logging.getLogger(__name__)

type Digests = dict[str, str]  # by the weight's name

ADAPTER = "adapter"  # the one entry of the digests when only an adapter is sent
# From a weight's name in a checkpoint to that of the tensor which holds it in SGLang and vLLM.
_FUSED = {
    r"\.experts\.(\d+\.(gate|up)_proj\.weight|.*w13_weight)$": ".experts.w13_weight",
    r"\.experts\.(\d+\.down_proj\.weight|.*w2_weight)$": ".experts.w2_weight",
    r"\.[qkv]_proj\.": ".qkv_proj.",
    r"\.(gate|up)_proj\.": ".gate_up_proj.",
}


def digests_of(weights: Iterable[tuple[str, Tensor]], dtype: torch.dtype) -> Digests:
    """The SHA-256 of each weight's bytes in `dtype`."""
    return {
        name: hashlib.sha256(
            weight.detach().to(dtype).cpu().contiguous().view(-1).view(torch.uint8).numpy().data
        ).hexdigest()
        for name, weight in weights
    }


def adapter_digests(folder: Path) -> Digests:
    """The digest of peft's adapter file. There is none if the file is gone."""
    try:
        with (folder / "adapter_model.safetensors").open("rb") as file:
            return {ADAPTER: hashlib.file_digest(file, "sha256").hexdigest()}
    except FileNotFoundError:
        return {}


@dataclass(frozen=True)
class Held:
    """What an engine says of its weights."""

    digests: Digests
    like_ours: bool  # False: it fuses, shards or repacks them, and may have a hash of its own


class SyncCheck:
    """Checks that the engines hold the learner's weights.

    An engine starts with the learner's weights, so it would pass the first sync even if that did nothing.

    It is therefore checked at every sync until it has passed one in which the weights had changed.
    """

    def __init__(self) -> None:
        self._last: dict[str, tuple[Digests, Digests]] = {}  # by engine: the learner's digests, and its own
        self._trusted: set[str] = set()

    def due(self, engines: Iterable[str]) -> list[str]:
        return [engine for engine in engines if engine not in self._trusted]

    def forget(self, keep: Iterable[str]) -> None:
        """Forgets all engines but those in `keep`, since one that was lost may come back as another process."""
        for engine in (self._last.keys() | self._trusted) - set(keep):
            self._last.pop(engine, None)
            self._trusted.discard(engine)

    def verify(self, engine: str, version: int, sent: Digests, held: Held) -> None:
        ours, theirs = (sent, held.digests) if held.like_ours else (_by_tensor(sent), _by_tensor(held.digests))
        if not held.like_ours and not ours.keys() & theirs.keys():
            logger.warning("%s gives no digests of its weights, so only the logprob gap checks its syncs", engine)
            self._trusted.add(engine)
            return
        ours_before, theirs_before = self._last.get(engine, ({}, {}))
        changed = {name for name in ours_before if ours_before[name] != ours[name]}
        stale = {name for name in changed & theirs.keys() if theirs[name] == theirs_before.get(name)}
        if held.like_ours:
            wrong = {name for name in ours if ours[name] != theirs.get(name)}
        else:
            # A tensor whose digest has once been ours is laid out and hashed as ours is. Any other must at least change
            # when ours does; but for the vectors, where an engine in a narrower type may round a small step away.
            comparable = {name for name in ours_before if _same(ours_before[name], theirs_before.get(name))}
            wrong = {name for name in comparable if not _same(ours[name], theirs.get(name))}
            wrong |= {name for name in stale if not name.endswith(("norm.weight", "bias"))}
        if wrong:
            what = "kept its old weights" if wrong <= stale else "holds other weights than the learner"
            raise TrainingError(
                f"after the sync of version {version}, {engine} {what}: the digests of {len(wrong)} of "
                f"{len(ours)} tensors say so, such as {min(wrong)}. Its samples would not be the policy's, so the run "
                "stops. Try another generator.weight_sync_backend; disk is the simplest. For an engine that changes "
                "the weights on purpose, as by quantizing them, set generator.weight_sync_check=false"
            )
        self._last[engine] = ours, theirs
        if changed:
            self._trusted.add(engine)


def _by_tensor(digests: Mapping[str, str]) -> Digests:
    parts = defaultdict(list)
    for name, digest in sorted(digests.items()):
        for pattern, fused in _FUSED.items():
            name = re.sub(pattern, fused, name)
        parts[name].append(digest)
    return {name: " ".join(each) for name, each in parts.items()}


def _same(ours: str, theirs: str | None) -> bool:
    """Whether two digests match. SGLang keeps only the start of a SHA-256."""
    return bool(theirs) and " " not in ours and ours.startswith(theirs or "")
