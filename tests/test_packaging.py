import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import hptio
from tests.support import assert_same, weights

ROOT = Path(__file__).parent.parent


def test_an_unbuilt_checkout_says_how_to_build(tmp_path):
    shutil.copytree(ROOT / "hptio", tmp_path / "hptio", ignore=shutil.ignore_patterns("*.so"))
    result = subprocess.run(
        [sys.executable, "-S", "-c", "import hptio"], cwd=tmp_path, capture_output=True, text=True
    )
    assert "make build" in result.stderr


@pytest.mark.network
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_copy_converts(tmp_path, way):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    pip, package = tmp_path / "env/bin/pip", f"git+file://{ROOT}"
    if way == "wheel":
        subprocess.run([pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
        (package,) = tmp_path.glob("*.whl")
    subprocess.run([pip, "install", package], check=True)
    tree = {"x": weights(100_000, "bfloat16")}
    hptio.save(tree, tmp_path / "a.safetensors")
    for pair in (["a.safetensors", "b.hpt"], ["b.hpt", "c.safetensors"]):
        subprocess.run([tmp_path / "env/bin/hptio", "convert", *pair], cwd=tmp_path, check=True)
    assert_same(hptio.load(tmp_path / "c.safetensors"), tree)
