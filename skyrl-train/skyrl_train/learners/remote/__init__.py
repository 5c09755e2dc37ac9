"""Learners in other processes: the wire format, the ranks that carry out a call, their server and its client."""
