"""Renames and rearranges a checkpoint's tensors to fit a model, and undoes that for an export.

Users write a `Map` (`map`) for each tensor: in a `Remap` (`remap`), or on a dataclass's field
(`classes` for a load, `instances` for a save). `steps` turns a map into lazy tensors, `backward`
inverts it, and `exporting` puts the results into the original checkpoint's tree. `content` finds
the maps between two checkpoints from their values.
"""
