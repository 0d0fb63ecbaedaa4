"""Reads and writes the files of `torch.save`, without importing torch."""
