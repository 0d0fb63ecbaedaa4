"""NumPy's .npy, and .npz, which is a zip archive of them."""
