"""The `InferenceEngine` interface."""

from typing import Protocol

from skyrl_gym.rollout import Sampler


class InferenceEngine(Sampler, Protocol):
    """A sampler whose weights a `WeightSync` changes. A request is aborted by cancelling its `sample`.

    A request in flight goes on with the new weights, and shares no KV of the old ones with any other.
    """

    @property
    def computed_tokens(self) -> int:
        """The tokens that have gone through the model since the engine started."""
        ...

    @property
    def end_ids(self) -> tuple[int, ...]:
        """The token ids that end the model's turn."""
        ...

    async def sleep(self) -> None:
        """Frees the weights' memory for a learner on the same device. The next sync wakes it."""
        ...

    async def reset_prefix_cache(self) -> None: ...
