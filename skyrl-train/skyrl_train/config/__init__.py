"""The settings of a run, and where they come from."""

from skyrl_train.config.algorithm import AlgorithmConfig as AlgorithmConfig
from skyrl_train.config.schema import SkyRLConfig as SkyRLConfig
from skyrl_train.config.schema import load_config as load_config
