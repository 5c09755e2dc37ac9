"""Reads records from files as people save them, and from the Hugging Face hub. Any column names will do."""

from skyrl_gym.records.names import fold
from skyrl_gym.records.sources import read_records

__all__ = ["fold", "read_records"]
