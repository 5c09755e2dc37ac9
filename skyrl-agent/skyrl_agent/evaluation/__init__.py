"""`skyrl-agent run`: evaluates a model on every row of a data set, and saves each episode as it ends."""
