"""Matching by content: how the tensors of one checkpoint come from those of another."""
