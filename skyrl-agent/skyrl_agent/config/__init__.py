"""The task file: its keys, and reading it."""
