"""Training: computes a loss and its gradient over sequences, and updates an adapter with it."""
