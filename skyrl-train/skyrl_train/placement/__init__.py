"""Starting learners, engines and environment workers: as child processes, or on Ray."""
