"""Compiled kernels for a CPU. A caller asks `proof.takes` whether they can run, and else takes its plain torch path."""
