"""The layers that a decoder is built from. They can apply a different LoRA adapter to each token."""
