"""From a config to a run's parts: what can be refused before anything starts, and how each part is built."""
