"""A path, a folder or a URL to a `Checkpoint`, and back."""
