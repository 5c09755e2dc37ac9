"""The SWE-bench task: resolve an issue in a repository, as judged by tests that the agent cannot see.

Jimenez et al. 2023, "SWE-bench".
"""
