"""The `Maker` interface: where a run's heavy parts come from."""

from collections.abc import Callable
from typing import Any, Protocol

from skyrl_train.assembly.plan import MakeGenerator
from skyrl_train.config.trainer import OptimizerConfig
from skyrl_train.generators.base import GeneratorInterface
from skyrl_train.inference_engines.base import InferenceEngine
from skyrl_train.learners.base import Scorer, Trainable
from skyrl_train.weight_sync.base import WeightSync


class Maker(Protocol):
    """This process, a Tinker server, or other processes."""

    @property
    def learner(self) -> Callable[[OptimizerConfig], Any]: ...

    @property
    def reference(self) -> Callable[[Any], Scorer]:
        """From the learner."""
        ...

    def engine(self, learner: Any) -> InferenceEngine: ...

    def check(self) -> None:
        """Raises `LearnerLost` if a rank has gone."""
        ...

    def peak_memory_gb(self) -> float: ...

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
