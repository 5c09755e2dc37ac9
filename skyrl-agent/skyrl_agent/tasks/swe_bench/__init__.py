"""Jimenez et al. 2023, "SWE-bench": resolve an issue in a repository, as judged by tests that the agent cannot see."""
