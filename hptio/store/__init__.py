"""The store, which replaces weights files by links to packed deltas over their relatives.

A packed file in the store is an object, and its id is its original's SHA-256. `objects` and `links`
hold all the data. The `catalogue` is an index of the objects, with a `sketch` of each, from which
`planning` chooses the bases. Start reading at `store`.
"""
