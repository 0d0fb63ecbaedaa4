"""One reversible vocabulary for how a tensor comes from others.

`map` and `remap` are what users write. `steps` runs them forwards and `undoing` backwards, on the
lazy tensors of `tensors`. `classes` and `instances` find the maps on a dataclass's fields.
"""
