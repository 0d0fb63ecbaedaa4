"""The `.hpt` format, which docs/reference/format.md specifies.

A file is a preamble, the tensors in compressed chunks, an index, and a trailer (`framing`). The
index (`index`) has the tree (`nodes`), and the tables of tensors (`tensor`) and chunks (`chunks`).
A chunk may be stored as a difference from a prediction, which is made from other tensors
(`predictions`, `delta`). Start at `reader` or `writer`.
"""
