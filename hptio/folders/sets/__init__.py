"""Checkpoints that other libraries spread over several files."""
