"""Names and metadata from a file stay text, wherever they are shown."""

import ast
import io
import json
import sys
from dataclasses import dataclass

import numpy as np
import pytest
from click.testing import CliRunner

import hptio
from hptio.cli import display, main
from hptio.commands.info import summarise
from hptio.runtime.terminal import ProgressBar
from tests.support import excessive, saved
from tests.support.foreign import write_gguf
from tests.support.mutation import ESCAPES, zipped

NAME = f"\nforged!{ESCAPES}\x7f\u2028\u2066[/]"


def assert_inert(text):
    lines = text.split("\n")
    assert "forged!" in text
    assert all(line.isprintable() and not line.lstrip().startswith("forged!") for line in lines)


def run(*args):
    # With colour, or click would itself strip some escape codes.
    return CliRunner().invoke(main, args, color=True, catch_exceptions=False)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tensors = {NAME: np.full(64, 7, np.uint8), f"{NAME}.0": np.ones(2), f"{NAME}.1": np.ones(2)}
    hptio.save(tensors | {f"{NAME}value": NAME}, "a.hpt", metadata={NAME: NAME}, compress="none")
    other = {NAME: np.ones(1), f"{NAME}.0": np.zeros(2), f"{NAME}.2": np.ones(1, complex)}
    hptio.save(other | {f"{NAME}value": [NAME]}, "b.hpt")
    data = (tmp_path / "a.hpt").read_bytes()
    (tmp_path / "damaged.hpt").write_bytes(data.replace(b"\7" * 64, bytes(64)))
    write_gguf({NAME: np.ones(2)}, "a.gguf", lambda writer: writer.add_string(NAME, NAME))


COMMANDS = [
    "info a.hpt",
    "info a.hpt --stats",
    "info a.gguf",
    "diff a.hpt b.hpt",
    "verify damaged.hpt",
    "convert a.hpt out.hpt --dry-run",
]
COMPLAINING = [
    "convert a.hpt out.npz",
    "convert a.hpt out.npy",
    "convert a.hpt out.pt",
    "convert b.hpt out.safetensors",
    "convert damaged.hpt out.hpt",
    "merge a.hpt b.hpt -o out.hpt",
]


@pytest.mark.parametrize("command", COMMANDS + COMPLAINING)
def test_in_the_terminal(command):
    assert_inert(run(*command.split()).output)


@pytest.mark.parametrize("command", COMMANDS)
def test_in_json(command):
    text = run(*command.split(), "--json").stdout
    assert_inert(text)
    assert text.isascii() and json.dumps(NAME) in json.dumps(json.loads(text))


def test_one_long_name_does_not_pad_every_row():
    hptio.save({name: np.ones(1) for name in ["x" * 10_000, *"abcdefgh"]}, "long.hpt")
    assert len(display.info(summarise("long.hpt"), sys.maxsize)) < 15_000


def test_in_scaffolded_code():
    text = run("scaffold", "a.hpt").stdout
    assert_inert(text)
    assert NAME in [getattr(node, "value", None) for node in ast.walk(ast.parse(text))]


@dataclass
class Model(hptio.FromSafeTensors):
    weight: np.ndarray


def _pickled_class():
    return b"".join(excessive.spelled(text) for text in (NAME, NAME)) + b"\x93)R"


@pytest.mark.parametrize(
    "attempt",
    [
        lambda: hptio.load("a.hpt", Model, strict=True),
        lambda: hptio.load("a.hpt", dict[str, int]),
        lambda: Model.from_safetensors("a.hpt", strict=True),
        lambda: hptio.load("damaged.hpt"),
        lambda: saved(hptio.open("a.hpt"), format="npz"),
        lambda: hptio.load(excessive.hpt(tree=["custom", NAME, 1, []])),
        lambda: hptio.load(excessive.hpt(requires=[NAME])),
        lambda: hptio.load(excessive.pickled(_pickled_class())),
        lambda: hptio.load(excessive.pickled(b"(%bl" % _pickled_class())),
        lambda: hptio.load(excessive.shaped_npy((), NAME)),
        lambda: hptio.load(zipped({NAME: b""})),
        lambda: hptio.load(zipped({f"{NAME}.npy": b""})),
    ],
)
def test_in_errors_and_warnings(attempt):
    with pytest.raises((hptio.HptioError, hptio.HptioWarning)) as caught:
        attempt()
    assert_inert(str(caught.value))


def test_in_a_progress_bar(monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    ProgressBar(NAME).close()
    assert repr(NAME)[1:-1] in sys.stderr.getvalue()


def test_in_the_name_of_a_shard(tmp_path):
    name = NAME.replace("/", "")
    (tmp_path / name).write_bytes(b"")
    (tmp_path / "x.index.json").write_text(json.dumps({"weight_map": {"x": name}}))
    with pytest.raises(hptio.FormatError) as caught:
        hptio.open("x.index.json")
    assert_inert(str(caught.value))
