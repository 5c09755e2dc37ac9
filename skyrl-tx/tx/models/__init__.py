"""Llama, Qwen2, Qwen3 and Qwen3.5, and their adapters."""
