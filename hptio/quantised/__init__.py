"""Quantised weights, one module for each scheme. `weights.plain_weights` is the way in."""
