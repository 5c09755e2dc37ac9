"""The process that holds the models. It may be killed at any moment."""
