"""Folding LoRA adapters into their base.

`adapter` and `diffusion` read adapters, `base_weights` finds the tensors that they adapt, `updates`
computes what to add, and `fold` adds it. `folders` does that for each model of a folder.
"""
