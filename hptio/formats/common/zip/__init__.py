"""Zip archives, as torch and NumPy use them: read by ranges, written with no seek."""
