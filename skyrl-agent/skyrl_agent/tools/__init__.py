"""What agents can call, beyond the gym's tools."""
