"""Runs a user's code so that it cannot stop the run: in worker processes that can be killed, or guarded in this one."""

from skyrl_gym.isolation.call import DeadlineError
from skyrl_gym.isolation.containment import contained
from skyrl_gym.isolation.pool import Workers
from skyrl_gym.isolation.remote import Diverged, Remote

__all__ = ["DeadlineError", "Diverged", "Remote", "Workers", "contained"]
