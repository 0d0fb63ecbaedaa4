"""Moving bytes to and from accelerators."""
