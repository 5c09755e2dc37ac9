"""Generators, which turn prompts into trajectories."""
