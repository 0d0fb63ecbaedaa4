"""GGUF, read only."""
