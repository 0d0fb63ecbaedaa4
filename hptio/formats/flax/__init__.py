"""Flax's msgpack files. Read only."""
