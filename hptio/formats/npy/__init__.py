"""NumPy's file of one array."""
