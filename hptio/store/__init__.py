"""The store: weights files become links to packed objects, each stored over its relatives."""
