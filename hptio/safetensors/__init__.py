"""Flat tensor names to nested dataclasses, and back."""
