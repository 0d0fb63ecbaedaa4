"""File formats: each reads into a `Checkpoint` and writes from a tree."""
