"""The commands, in a terminal and as functions."""
