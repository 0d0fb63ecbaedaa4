"""Folding LoRA adapters into their base."""
