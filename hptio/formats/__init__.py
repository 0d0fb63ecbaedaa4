"""File formats. Each reads a file into a `Checkpoint`, and some also write a tree to a file.

Start at `registry`, which lists them. `common` has what their readers and writers share.
"""
