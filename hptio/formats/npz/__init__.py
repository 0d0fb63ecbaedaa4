"""NumPy's zip archives of arrays."""
