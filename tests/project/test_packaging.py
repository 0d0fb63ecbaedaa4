import ast
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

import hptio
from hptio import _core
from tests.support import assert_same, run_python, weights

ROOT = Path(__file__).parents[2]


def test_an_unbuilt_checkout_says_how_to_build(tmp_path):
    shutil.copytree(ROOT / "hptio", tmp_path / "hptio", ignore=shutil.ignore_patterns("*.so"))
    result = subprocess.run(
        [sys.executable, "-S", "-c", "import hptio"], cwd=tmp_path, capture_output=True, text=True
    )
    assert "make build" in result.stderr


def test_the_stubs_have_the_names_and_arities_of_the_core():
    """mypy's stubtest cannot see into nanobind's functions, whose docstrings are signatures."""

    def arity(function):
        return len(function.args.posonlyargs + function.args.args)

    def compare(nodes, owner):
        for node in nodes:
            if isinstance(node, ast.ClassDef):
                compare(node.body, getattr(owner, node.name))
            # A slot, which is a method only from Python 3.12 on.
            elif isinstance(node, ast.FunctionDef) and node.name != "__buffer__":
                (bound,) = ast.parse(f"def {getattr(owner, node.name).__doc__}: ...").body
                assert arity(node) == arity(bound), node.name

    stubs = ast.parse((ROOT / "hptio/_core.pyi").read_text()).body
    compare(stubs, _core)
    names = {node.name for node in stubs if isinstance(node, ast.ClassDef | ast.FunctionDef)}
    names |= {node.target.id for node in stubs if isinstance(node, ast.AnnAssign)}
    public = {name for name in names if not name.startswith("_")}
    assert public == {name for name in dir(_core) if not name.startswith("_")}


def build_sdist(folder):
    code = "import sys, scikit_build_core.build as backend; backend.build_sdist(sys.argv[1])"
    run_python(code, folder, cwd=ROOT, check=True)
    (sdist,) = folder.glob("*.tar.gz")
    return sdist


def test_the_sdist_has_the_sources_and_nothing_built(tmp_path):
    with tarfile.open(build_sdist(tmp_path)) as sdist:
        files = {Path(*Path(name).parts[1:]) for name in sdist.getnames()}
    needed = ["CMakeLists.txt", "LICENSE", "hptio/_core.pyi", "hptio/py.typed"]
    assert files >= {*map(Path, needed), *(p.relative_to(ROOT) for p in ROOT.glob("native/*/*"))}
    assert not [file for file in files if file.parts[0].startswith((".", "build", "dist"))]
    assert not [file for file in files if file.suffix in (".so", ".o", ".pyc")]


@pytest.mark.network
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_copy_converts(tmp_path, way):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    pip, package = tmp_path / "env/bin/pip", f"git+file://{ROOT}"
    if way == "wheel":
        sdist = build_sdist(tmp_path)
        subprocess.run([pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, sdist], check=True)
        (package,) = tmp_path.glob("*.whl")
    subprocess.run([pip, "install", package], check=True)
    tree = {"x": weights(100_000, "bfloat16")}
    hptio.save(tree, tmp_path / "a.safetensors")
    for pair in (["a.safetensors", "b.hpt"], ["b.hpt", "c.safetensors"]):
        subprocess.run([tmp_path / "env/bin/hptio", "convert", *pair], cwd=tmp_path, check=True)
    assert_same(hptio.load(tmp_path / "c.safetensors"), tree)
