"""The `Maker` interface: where a run's heavy parts come from."""

from collections.abc import Callable
from typing import Any, Protocol

from skyrl_train.config.trainer import OptimizerConfig
from skyrl_train.entrypoints.plan import MakeGenerator
from skyrl_train.generators.base import GeneratorInterface
from skyrl_train.inference_engines.base import InferenceEngine
from skyrl_train.learners.base import Scorer, Trainable
from skyrl_train.weight_sync.base import WeightSync


class Maker(Protocol):
    """This process, a Tinker server, or other processes."""

    def learner(self, optimizer: OptimizerConfig) -> Any: ...

    def reference(self, learner: Any) -> Scorer: ...

    def engine(self, learner: Any) -> InferenceEngine: ...

    @property
    def critic(self) -> Callable[[], Trainable]: ...

    @property
    def weight_sync(self) -> Callable[[Any, Any], WeightSync]:
        """From the learner and the engine."""
        ...

    @property
    def generator(self) -> Callable[[MakeGenerator, Any], GeneratorInterface]:
        """From what makes one, and the engine."""
        ...
