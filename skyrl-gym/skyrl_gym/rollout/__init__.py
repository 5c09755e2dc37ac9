"""Runs episodes in which a sampler and an environment take turns, and records every token id exactly."""

from skyrl_gym.isolation.stacks import describe
from skyrl_gym.rollout.chat_format import ChatFormat
from skyrl_gym.rollout.env_thread import EnvThread
from skyrl_gym.rollout.episode import EpisodeLimits, run_episode
from skyrl_gym.rollout.overflow import overflows
from skyrl_gym.rollout.sampler import Sample, Sampler, SamplingParams, derive_seed
from skyrl_gym.rollout.trajectory import Context, Failure, Trajectory, Turn
from skyrl_gym.rollout.transcript import Transcript

__all__ = [
    "ChatFormat",
    "Context",
    "EnvThread",
    "EpisodeLimits",
    "Failure",
    "Sample",
    "Sampler",
    "SamplingParams",
    "Trajectory",
    "Transcript",
    "Turn",
    "derive_seed",
    "describe",
    "overflows",
    "run_episode",
]
