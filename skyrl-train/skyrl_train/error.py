"""Errors that a user can mend. Commands show their message and no traceback."""

from skyrl_gym.error import Error

__all__ = ["CheckpointError", "ConfigError", "Error", "ModelError", "TrainingError"]


class ConfigError(Error):
    """A setting is unknown, invalid, or at odds with another."""


class ModelError(Error):
    """A model cannot be found, loaded or computed exactly."""


class CheckpointError(Error):
    """A checkpoint or a run folder cannot be written, read or resumed."""


class TrainingError(Error):
    """The run stopped itself because its numbers cannot be trusted."""


class OutOfPrompts(TrainingError):
    """Every prompt that is left has been set aside or turned down."""


class LearnerLost(TrainingError):
    """A learner's process is gone, and with it all since the last checkpoint."""


class EnginesLost(Error):
    """Too few engines are left to go on with."""


def first_line(error: Exception) -> str:
    """The start of a library's error, to quote in one of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
