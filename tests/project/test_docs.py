import re
import subprocess
import sys
import types
from pathlib import Path

import pytest

from hptio import DType
from hptio.tensor.promotion import promote

ROOT = Path(__file__).parents[2]
EXAMPLE = re.compile(r"```python\n(.*?)```", re.DOTALL)
PAGES = [page for page in sorted(ROOT.glob("docs/*/*.md")) if EXAMPLE.search(page.read_text())]


README = pytest.param(ROOT / "README.md", marks=pytest.mark.network)


@pytest.mark.parametrize("page", [*PAGES, README], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "example", types.ModuleType("example"))
    for command in re.findall(r"^hptio (pack hf://.*)", page.read_text(), re.M):
        if page.parent == ROOT:  # The README's example runs the model that it has packed.
            subprocess.run([sys.executable, "-m", "hptio", *command.split()], check=True)
    exec("\n".join(EXAMPLE.findall(page.read_text())), vars(sys.modules["example"]))


def test_the_promotion_table_is_true():
    short = {dtype: re.sub(r"(?<=[a-z])(ool|nt|int|loat|omplex)", "", dtype) for dtype in DType}
    by_short = {name: dtype for dtype, name in short.items()}
    text = (ROOT / "docs/reference/tensors.md").read_text()
    rows = [
        row.replace("*", "").strip("| ").split(" | ")
        for row in re.findall(r"^\| \*\*.*", text, re.M)
    ]
    assert len(rows) == 15
    for name, *cells in rows:
        for (other, *_), cell in zip(rows, cells, strict=True):
            if cell == "error":
                with pytest.raises(TypeError):
                    promote(by_short[name], by_short[other])
            else:
                assert short[promote(by_short[name], by_short[other])] == cell
