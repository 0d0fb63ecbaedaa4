"""Start-up is kept short by what is not imported."""

import ast
from pathlib import Path

import pytest

import hptio
from tests.support import run_python, weights

HEAVY = {"torch", "jax", "ml_dtypes", "pydantic", "rich", "fsspec", "zstandard", "safetensors"}


def imported_by(code, *args):
    result = run_python(f"import sys\n{code}\nprint(*sys.modules, file=sys.stderr)", *args)
    assert result.returncode == 0, result.stderr
    return set(result.stderr.split())


def test_a_bare_import_takes_only_the_runtime():
    modules = imported_by("import hptio")
    assert not modules & {"numpy", *HEAVY}
    ours = {name.split(".")[1] for name in modules if name.startswith("hptio.")}
    assert ours == {"errors", "runtime"}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_info_imports_no_other_command(path, dtype):
    hptio.save({"x": weights(1000, dtype)}, path)
    modules = imported_by("from hptio.cli import main; main(standalone_mode=False)", "info", path)
    others = ["schema", "safetensors", "training", "output", "commands.diff", "commands.tune"]
    others += ["gpu", "storage.remote", "tensor.expression"]
    assert "hptio.commands.info" in modules
    assert not modules & {"numpy", *HEAVY, *(f"hptio.{name}" for name in others)}


def test_type_checkers_see_the_names_that_are_there():
    tree = ast.parse(Path(hptio.__file__).read_text())
    (block,) = (node for node in tree.body if isinstance(node, ast.If))
    declared = {}
    exec(ast.unparse(block.body), {}, declared)
    errors = {name: value for name, value in vars(hptio.errors).items() if name in hptio.__all__}
    assert declared | errors == {name: getattr(hptio, name) for name in hptio.__all__}
    assert set(hptio.__all__) <= set(dir(hptio))


def test_the_first_use_may_come_at_exit(path):
    run_python(
        "import atexit, sys, hptio; atexit.register(lambda: hptio.save([1], sys.argv[1]))", path
    )
    assert hptio.load(path) == [1]


def test_the_first_uses_may_come_from_many_threads():
    code = """
import hptio
from concurrent.futures import ThreadPoolExecutor
list(ThreadPoolExecutor(16).map(lambda name: getattr(hptio, name), hptio.__all__))
"""
    assert "hptio.ops" in imported_by(code)
