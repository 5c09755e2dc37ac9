"""Supplies an RL run with groups of episodes."""
