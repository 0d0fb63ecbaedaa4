"""`from_pretrained` and `save_pretrained` for transformers, diffusers and their kin.

The library does all of its own work, on a temporary folder. Only the tensors go through hptio.
"""
