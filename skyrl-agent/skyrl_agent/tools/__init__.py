"""Tools that agents can call, in addition to those of skyrl-gym."""
