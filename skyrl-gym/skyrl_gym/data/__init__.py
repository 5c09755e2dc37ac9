"""Reads rows of prompts from files, the Hugging Face hub or an environment's own generator."""

from skyrl_gym.data.columns import to_row
from skyrl_gym.data.progress import with_progress
from skyrl_gym.data.reader import read_rows
from skyrl_gym.data.row import Row

__all__ = ["Row", "read_rows", "to_row", "with_progress"]
