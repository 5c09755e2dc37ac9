"""The sync within one process."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class MemorySync:
    """The engine copies the learner's live tensors."""

    learner: Any
    engine: Any

    async def publish(self, version: int) -> dict[str, float]:
        await self.engine.update_weights(self.learner.weights(), version)
        return {}
