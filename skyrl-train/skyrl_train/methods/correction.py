"""Which off-policy correction a run applies."""

from skyrl_train.algorithms.corrections import corrects
from skyrl_train.algorithms.policy_loss import POLICY_LOSSES
from skyrl_train.config.algorithm import CorrectionConfig
from skyrl_train.config.trainer import TrainerConfig
from skyrl_train.error import ConfigError

_KEY = "trainer.algorithm.off_policy_correction"


def correction_of(config: TrainerConfig) -> CorrectionConfig:
    chosen, loss = config.algorithm.off_policy_correction, config.algorithm.policy_loss_type
    if not config.max_staleness:
        return chosen
    if POLICY_LOSSES[loss].holds_sampler_ratio:
        if chosen.tis_ratio_type is not None:
            raise ConfigError(f"{_KEY}.tis_ratio_type would correct twice, as the loss '{loss}' holds that ratio")
        return chosen
    if chosen.when_stale and not corrects(chosen):
        return chosen.model_copy(update={"tis_ratio_type": "token"})
    return chosen
