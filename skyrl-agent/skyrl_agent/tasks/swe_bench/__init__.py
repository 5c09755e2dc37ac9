"""The SWE task: resolve an issue in a repository, as judged by tests that the agent cannot see.

It takes the rows of SWE-bench (Jimenez et al. 2023), SWE-Gym (Pan et al. 2024), SWE-smith (Yang et al. 2025) and
R2E-Gym (Jain et al. 2025).
"""
