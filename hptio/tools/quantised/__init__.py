"""Quantised weights, one module for each scheme."""
