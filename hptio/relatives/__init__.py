"""Finds, from their values, which tensors are copies or near copies of others.

It has two users. The `.hpt` writer stores a tensor as its difference from a `Prediction`, which
`counterparts` finds in a base and `duplicates` in the same file. They compare a few `samples`, so
the values need only be close. `hptio match` needs equal values in any layout, which `exact` finds
by `fingerprints` of whole tensors.
"""
