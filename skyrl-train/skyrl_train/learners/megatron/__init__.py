"""Learners on Megatron-Core. Only `limits` imports without the `mcore` extra."""
