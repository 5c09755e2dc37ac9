"""Validates the config, then builds the learner, the engine and the weight sync."""
