import ast
import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from importlib.metadata import version
from importlib.resources import files as package_data
from pathlib import Path

import pytest

from hptio.runtime import _core
from tests.support import run_python

ROOT = Path(__file__).parents[2]
in_a_checkout = pytest.mark.skipif(not (ROOT / "native").exists(), reason="needs the sources")


@in_a_checkout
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
            elif isinstance(node, ast.FunctionDef) and node.decorator_list:
                assert isinstance(getattr(owner, node.name), property), node.name
            # A slot, which is a method only from Python 3.12 on.
            elif isinstance(node, ast.FunctionDef) and node.name != "__buffer__":
                (bound,) = ast.parse(f"def {getattr(owner, node.name).__doc__}: ...").body
                assert arity(node) == arity(bound), node.name

    stubs = ast.parse(package_data("hptio.runtime").joinpath("_core.pyi").read_text("utf-8")).body
    compare(stubs, _core)
    names = {node.name for node in stubs if isinstance(node, ast.ClassDef | ast.FunctionDef)}
    names |= {node.target.id for node in stubs if isinstance(node, ast.AnnAssign)}
    public = {name for name in names if not name.startswith("_")}
    assert public == {name for name in dir(_core) if not name.startswith("_")}


def package_files():
    """Links are followed: a header of the CUDA kernels is one, into native/."""
    return {
        file.relative_to(ROOT).as_posix(): file.read_bytes()
        for file in (ROOT / "hptio").rglob("*")
        if file.is_file() and file.suffix not in (".so", ".pyc")
    }


@in_a_checkout
def test_the_sdist_has_the_sources_and_nothing_built(tmp_path):
    code = "import sys, scikit_build_core.build as backend; backend.build_sdist(sys.argv[1])"
    run_python(code, tmp_path, cwd=ROOT, check=True)
    with tarfile.open(*tmp_path.glob("*.tar.gz")) as sdist:
        files = {file.name.split("/", 1)[1]: sdist.extractfile(file).read() for file in sdist}
    native = {file.relative_to(ROOT).as_posix() for file in ROOT.glob("native/*/*")}
    assert files.keys() >= {"CMakeLists.txt", "LICENSE", *native}
    assert not [name for name, data in package_files().items() if files.get(name) != data]
    assert not [name for name in files if name.startswith((".", "build", "dist"))]
    assert not [name for name in files if name.endswith((".so", ".o", ".pyc"))]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """What `make wheel` gives."""
    folder = tmp_path_factory.mktemp("wheel")
    settings = [f"PYTHON={sys.executable}", f"BUILD={folder}", f"DIST={folder}/dist"]
    subprocess.run(["make", "wheel", *settings], cwd=ROOT, check=True)
    (wheel,), (sdist,) = folder.glob("dist/*.whl"), folder.glob("dist/*.tar.gz")
    return {"wheel": wheel, "sdist": sdist}


@pytest.mark.network
def test_the_wheel_is_manylinux_and_has_every_file(built):
    abi = "cp312-abi3" if sys.version_info >= (3, 12) else "cp311-cp311"
    assert f"-{abi}-manylinux" in built["wheel"].name
    with zipfile.ZipFile(built["wheel"]) as wheel:
        names = [name for name in wheel.namelist() if re.fullmatch("hptio/.*[^/]", name)]
        files = {name: wheel.read(name) for name in names}
    (core,) = (name for name in names if name.endswith(".so"))
    assert files.keys() - {core} == package_files().keys()
    assert not [name for name, data in package_files().items() if files[name] != data]


FOLLOW_A_PAGE = """
import ast, subprocess, sys
for language, code in ast.literal_eval(sys.argv[1]):
    if language == "python":
        exec(code, globals())
    elif sys.platform == "win32":
        for line in code.splitlines():
            subprocess.run([sys.executable, "-m", *line.split()], check=True)
    else:
        subprocess.run(["/bin/sh", "-ec", code], check=True)
import hptio
assert hptio.__file__.startswith(sys.prefix)
"""


@pytest.mark.network
@pytest.mark.parametrize("way", ["wheel", "sdist", "git"])
def test_the_quickstart_runs_in_a_new_environment(tmp_path, request, way):
    page = (ROOT / "docs/quickstart.md").read_text("utf-8")
    (_, install), *steps = re.findall(r"^```(sh|python)\n(.*?)^```", page, re.M | re.S)
    (extras,) = re.findall(r"pip install .*(\[.*\])", install)
    git = f"git+file://localhost{ROOT}"  # Older pips refuse a URL without a host.
    url = git if way == "git" else request.getfixturevalue("built")[way].as_uri()
    programs, folder = tmp_path / "env/bin", tmp_path / "empty"
    subprocess.run([sys.executable, "-m", "venv", programs.parent], check=True)
    folder.mkdir()
    usual = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    no_compiler = usual | {"PATH": str(programs)}

    # The torch that the other tests use: the newest may bring gigabytes of CUDA libraries.
    packages = [f"hptio{extras} @ {url}", f"torch=={version('torch').partition('+')[0]}"]
    subprocess.run(
        [programs / "pip", "install", "--no-compile", *packages],
        cwd=folder,
        env=no_compiler if way == "wheel" else usual,
        check=True,
    )
    command = [programs / "python", "-c", FOLLOW_A_PAGE, repr(steps)]
    assert "Paris" in subprocess.check_output(command, cwd=folder, env=no_compiler, text=True)
    shutil.rmtree(programs.parent)  # Over a gigabyte.
