"""`skyrl-agent run`: every episode of a data set, each saved as it ends."""
