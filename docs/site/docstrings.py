"""A Griffe extension, for what reading the source does not show."""

import inspect
import re
from typing import Any

import griffe

from hptio import ops


def as_examples(text: str) -> str:
    """Griffe takes a section for doctests only under the plural."""
    return re.sub(r"^Example:$", "Examples:", text, flags=re.M)


class Docstrings(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = as_examples(obj.docstring.value)

    def on_module_members(self, *, mod: griffe.Module, **_: Any) -> None:
        """Most operations are made at run time, and their docstrings with them."""
        if mod.path != ops.__name__:
            return
        for name, function in inspect.getmembers(ops, inspect.isfunction):
            if isinstance(mod.members[name], griffe.Attribute) and not name.startswith("_"):
                kind = griffe.ParameterKind.positional_only
                names = inspect.signature(function).parameters
                parameters = griffe.Parameters(*(griffe.Parameter(n, kind=kind) for n in names))
                docstring = griffe.Docstring(as_examples(function.__doc__), parser="google")
                mod[name] = griffe.Function(name, parameters=parameters, docstring=docstring)
