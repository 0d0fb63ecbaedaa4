"""Arithmetic on tensors.

An operation (`eager`) or a whole function (`fuse`) is traced into a graph (`values`, `control`).
`compiler` turns that into a program of the core's kernels, which `evaluation` runs block by block.
"""
