"""Finds the rules between two checkpoints of the same weights, from their values.

`matching` drives it. `hptio.relatives` finds where each tensor of the target lies in the source,
`choosing` picks among equal sources, and `rules` and `sizes` write the result as maps.
"""
