"""Other libraries at work on `.hpt` files. Each is imported only when it is used."""
