"""Other libraries' tensors as NumPy arrays of the storage dtype, and back."""
