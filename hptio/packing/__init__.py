"""`pack`, `unpack` and `mount`: trees of folders, made smaller and given back byte for byte.

A weights file `X`, the original, becomes the packed file `X.hpt`. That holds its tensors, and an
envelope with all the bytes between them. `originals` converts one file, and `transfer` a tree.
"""
