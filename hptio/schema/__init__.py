"""Converts a program's objects to the trees that checkpoints hold, and back.

`encode` is the whole of a save. A load starts in `matching`, which compares the tree with a
template, or has `decode` compare it with a class. That reads no tensor, and gives a function that
makes the result once `builders` has read them. `in_place` fills an existing object instead.

Three words recur. A *record* is a class with named fields, such as a dataclass (`records`).
A *hint* is a parsed type annotation (`hints`). A *template* is an instance whose structure the
result of a load takes.
"""
