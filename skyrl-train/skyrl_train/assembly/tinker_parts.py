"""The parts of a run whose model is on a Tinker server, and what such a run cannot do."""

from typing import Any

from skyrl_train.algorithms.estimators import ESTIMATORS
from skyrl_train.assembly.parts import Parts
from skyrl_train.config import SkyRLConfig
from skyrl_train.config.trainer import OptimizerConfig
from skyrl_train.error import ConfigError
from skyrl_train.inference_engines.tinker_engine import TinkerEngine
from skyrl_train.learners.tinker_learner import TinkerLearner
from skyrl_train.models.cost import Cost, peak_memory_gb
from skyrl_train.models.loading import skeleton
from skyrl_train.models.tinker_service import TinkerService

ALPHA = 32


class TinkerParts:
    def __init__(self, parts: Parts) -> None:
        self._parts, self._trainer = parts, parts.config.trainer
        self._service = TinkerService(self._trainer.tinker, str(self._trainer.policy.model.path))
        self._cost = Cost.of(skeleton(parts.model.config))
        self.critic, self.weight_sync, self.generator = parts.critic, parts.weight_sync, parts.generator
        self.context = self._service.context_length()

    def learner(self, optimizer: OptimizerConfig) -> TinkerLearner:
        rank, seed = self._trainer.policy.model.lora.rank, self._parts.lora_seed
        return TinkerLearner(self._service, rank, seed, optimizer, self._cost)

    def reference(self, learner: Any) -> TinkerLearner:
        """An adapter that is never stepped adds nothing to the base model."""
        return TinkerLearner(self._service, 1, 0, OptimizerConfig(), self._cost)

    def engine(self, learner: Any) -> TinkerEngine:
        return TinkerEngine(self._service, lambda: learner.client, self._parts.chat)

    def check(self) -> None:
        """A server that is gone shows at the next call."""

    def peak_memory_gb(self) -> float:
        return peak_memory_gb(self._parts.device)

    def close(self) -> None:
        self._service.close()


def check_offered(config: SkyRLConfig, command: str) -> None:
    trainer, lora, rl = config.trainer, config.trainer.policy.model.lora, command == "rl"
    algorithm, temperature = trainer.algorithm, config.generator.sampling_params.temperature
    lacks = {
        "has no trainer.policy.moe_aux_loss_coef": trainer.policy.moe_aux_loss_coef,
        "trains only adapters; set trainer.policy.model.lora.rank": not lora.rank,
        f"has a fixed trainer.policy.model.lora.alpha of {ALPHA}": lora.alpha not in (None, ALPHA),
        "adapts all of attention and the MLPs; leave out lora.target_modules": lora.target_modules,
        "has no reference but the base model": trainer.ref.model.path not in (None, trainer.policy.model.path),
        f"has no critic, which {algorithm.advantage_estimator} needs": (
            rl and ESTIMATORS[algorithm.advantage_estimator].needs_critic
        ),
        "gives no entropy for trainer.algorithm.use_entropy_loss": rl and algorithm.use_entropy_loss,
        f"scores tokens at temperature 1, and generator.sampling_params has {temperature}": rl and temperature != 1,
    }
    for lack, matters in lacks.items():
        if matters:
            raise ConfigError(f"trainer.strategy=tinker {lack}")
