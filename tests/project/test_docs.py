import re
import shlex
import subprocess
import sys
import types
from pathlib import Path

import click
import pytest

from hptio import DType
from hptio.cli import main
from hptio.tensor.dtype import promote
from tests.project.test_docstrings import PUBLIC

ROOT = Path(__file__).parents[2]
README, QUICKSTART = ROOT / "README.md", ROOT / "docs/quickstart.md"
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.M)
# These pages fetch a model, and their Python needs what these commands leave.
COMMANDS_TO_RUN = {README: {"pack"}, QUICKSTART: set(main.commands)}


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def commands(block):
    """The arguments of each line that calls hptio, up to a pipe or a redirection."""
    lines = re.findall(r"^(?:\w+=\S+ )*hptio ([^|>\n]*)", block.replace("\\\n", ""), re.M)
    return [shlex.split(line, comments=True) for line in lines]


def prose(page):
    return BLOCK.sub("", page.read_text("utf-8"))


def links(page):
    found = re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.network] * (page in COMMANDS_TO_RUN))
        for page in [README, *MANUAL]
        if "```python" in page.read_text("utf-8")
    ],
    ids=name_of,
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "example", module := types.ModuleType("example"))
    for language, block in BLOCK.findall(page.read_text("utf-8")):
        if language == "python":
            if "from zipnn" in block:  # It is compiled on installing, so only `make bench` has it.
                pytest.importorskip("zipnn")
            exec(block, vars(module))
        elif language == "sh":
            for arguments in commands(block):
                if arguments[0] in COMMANDS_TO_RUN.get(page, ()):
                    subprocess.run([sys.executable, "-m", "hptio", *arguments], check=True)


@pytest.mark.parametrize("page", [README, *MANUAL], ids=name_of)
def test_the_commands_and_their_options_exist(page):
    shell = "".join(block for kind, block in BLOCK.findall(page.read_text("utf-8")) if kind == "sh")
    for arguments in commands(shell):
        command = main
        while isinstance(command, click.Group) and not arguments[0].startswith("-"):
            command = command.commands[arguments.pop(0)]
        *_, left_over, _ = command.make_parser(click.Context(command)).parse_args(arguments)
        assert not left_over


@pytest.mark.parametrize("page", [README, *MANUAL], ids=name_of)
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.is_file()
        assert not anchor or anchor in anchors(target), target


def test_every_page_is_in_the_readme_and_in_the_navigation():
    assert not set(MANUAL) - {target for target, _ in links(README)}
    listed = re.findall(
        r"^ +- (?:\w+: )?(\S+\.md)$", (ROOT / "mkdocs.yml").read_text("utf-8"), re.M
    )
    assert {ROOT / "docs" / name for name in listed if name != "index.md"} == set(MANUAL)


def test_the_generated_reference_has_every_public_name():
    text = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/api/*.md"))
    shown = set(re.findall(r"^::: hptio\.(\S+)", text, re.M))
    assert not [name for name in PUBLIC if not {name, name.rpartition(".")[0]} & shown]


def test_the_promotion_table_is_true():
    short = {dtype: re.sub(r"(?<=[a-z])(ool|nt|int|loat|omplex)", "", dtype) for dtype in DType}
    by_short = {name: dtype for dtype, name in short.items()}
    text = (ROOT / "docs/reference/tensors.md").read_text("utf-8")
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
