"""Spreading a torch learner over ranks: FSDP2, with tensor and sequence parallelism."""
