"""Byte ranges in, atomic publication out. Nothing here knows what the bytes mean."""
