"""Reads pickles without running them: plain ones, and those inside torch's and NumPy's files.

`unpickle` turns opcodes into inert values, in which each call is only recorded. `builder` walks
those into a tree, with a rebuilder from `objects`, `arrays` or `tensors` for each known call.
"""
