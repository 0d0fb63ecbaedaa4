"""What import-linter cannot see: circles through an `__init__`, and private names."""

import ast
import graphlib
from collections import defaultdict
from pathlib import Path

import pytest

import hptio

ROOT = Path(hptio.__file__).parent
MODULES = {
    ".".join(("hptio", *file.relative_to(ROOT).with_suffix("").parts)).removesuffix(
        ".__init__"
    ): ast.parse(file.read_text("utf-8"))
    for file in ROOT.rglob("*.py")
}


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            yield from ((node.module, each.name) for each in node.names)
        elif isinstance(node, ast.Import):
            yield from ((each.name, "") for each in node.names)


def check_circles(modules):
    graph = {
        name: {f"{m}.{item}" if f"{m}.{item}" in modules else m for m, item in imports(tree)}
        for name, tree in modules.items()
        if name != "hptio"  # It imports the others only when they are asked for.
    }
    graphlib.TopologicalSorter(graph).prepare()


def trespasses(modules):
    """A private name that one package uses, and only others define."""
    defined, used = defaultdict(set), set()
    for name, tree in modules.items():
        package = name.split(".")[:2][-1]
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                defined[node.name].add(package)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                defined[node.id].add(package)
            elif isinstance(node, ast.Attribute):
                used.add((node.attr, package))
                if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
                    defined[node.attr].add(package)
        used |= {(item, package) for _, item in imports(tree)}
    # torch's own attribute of a state dict, and those of a named tuple.
    public = {"_metadata", "_fields", "_replace"}
    return {
        (name, package)
        for name, package in used
        if name.startswith("_") and not name.endswith("__") and name not in public
        if defined[name] and package not in defined[name]
    }


def test_modules_form_no_circle():
    check_circles(MODULES)


def test_no_package_uses_the_private_names_of_another():
    assert not trespasses(MODULES)


def test_both_checks_find_what_they_are_for():
    modules = {
        "hptio.a": ast.parse("from hptio import b\ndef _secret(): ..."),
        "hptio.b": ast.parse("def late():\n    from hptio.a import _secret"),
    }
    assert trespasses(modules) == {("_secret", "b")}
    with pytest.raises(graphlib.CycleError):
        check_circles(modules)
