"""Learners, which hold a model's weights and compute their gradient."""
