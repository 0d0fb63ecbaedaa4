"""Pickles as inert data: plain ones, and those inside the files of torch and NumPy."""
