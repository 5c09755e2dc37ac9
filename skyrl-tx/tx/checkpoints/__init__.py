"""The file formats of checkpoints, and the storage that holds them."""
