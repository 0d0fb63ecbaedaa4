"""Expressions: traced into typed values, lowered to the core's kernels, and run block by block."""
