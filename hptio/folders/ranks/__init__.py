"""Checkpoints of many ranks: a folder with one .hpt file for each, and a manifest of them all."""
