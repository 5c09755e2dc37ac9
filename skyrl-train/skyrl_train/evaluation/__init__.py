"""Scoring a policy on held-out prompts, and keeping its good episodes as data."""
