"""The functions and classes that users start from.

`saving` has `save`, and `loading` has `load`, `open` and `load_into`. `mixins` gives a dataclass
those as methods, and `writer` saves tensors one at a time. They gather the options, and leave
objects to `hptio.schema` and files to `hptio.folders`.
"""
