"""The map of layers by kind of weight that `diff` draws."""

import click
import numpy as np
import pytest
from click.testing import CliRunner

import hptio
from hptio.cli import main


@pytest.fixture
def drawn(tmp_path):
    def draw(errors, columns=80, color=False, charset="utf-8", more=(), **environment):
        """Each tensor of A is that of B, off by its relative error."""
        a, b = tmp_path / "a.hpt", tmp_path / "b.hpt"
        hptio.save({name: np.ones(2) + e for name, e in errors.items() if e is not None}, a)
        hptio.save({name: np.ones(2) for name in errors}, b)
        runner = CliRunner(charset, {"COLUMNS": str(columns), "NO_COLOR": None} | environment)
        text = runner.invoke(main, ["diff", str(a), str(b), *more], color=color).stdout
        return text.rpartition("\n\n")[0].splitlines()

    return draw


def layers(kind, errors, start="layers."):
    return {f"{start}{number}.{kind}": error for number, error in enumerate(errors)}


SMALL = layers("up", [0, 1e-7, 1e-4, 1]) | layers("norm", [0, 0]) | {"head": 100}


def test_each_cell_shows_its_error_on_a_logarithmic_scale(drawn):
    assert drawn(SMALL) == [
        "layers.*  0 1 2 3",
        "  norm    ····",
        "  up      ··▁▁▄▄██",
        "relative error: 1e-07 ▁▂▃▄▅▆▇█ 1   · same",
    ]
    assert drawn(SMALL, more=["--atol", "1e-5"])[2] == "  up      ····▁▁██"


def test_what_has_no_error_to_give_is_marked(drawn):
    assert drawn(layers("w", [None, np.nan, np.zeros((2, 2)), 1]))[1].split() == ["w", "!!!!!!██"]


def test_experts_share_a_row_and_only_stacks_that_differ_are_drawn(drawn):
    errors = layers("experts.0.w", [1, 0]) | layers("experts.1.w", [1e-3, 1e-3])
    errors |= layers("w", [0, 0], "frozen.") | layers("w", [0, 1], "decoder.")
    assert [line.split() for line in drawn(errors)[:-1]] == [
        ["decoder.*", "0", "1"],
        ["w", "··██"],
        ["layers.*", "0", "1"],
        ["experts.*.w", "██▁▁"],
    ]


@pytest.mark.parametrize("errors", [{"a": 1, "b": 2}, layers("w", [0, 0]), layers("w", [1])])
def test_without_layers_that_differ_there_is_no_map(drawn, errors):
    assert drawn(errors) == []


@pytest.mark.parametrize("count", [30, 61, 500])
@pytest.mark.parametrize("columns", [50, 80])
def test_it_fits_and_no_changed_layer_is_lost(drawn, columns, count):
    lines = drawn(layers("long." * 40 + "q", [0] * (count - 1) + [1]), columns)
    assert max(map(len, lines)) <= columns
    assert lines[1].endswith("·█") and "long.q " in lines[1]


def test_colour_adds_nothing_to_the_text(drawn):
    coloured = drawn(SMALL, color=True)
    assert coloured != drawn(SMALL) == list(map(click.unstyle, coloured))
    assert drawn(SMALL, color=True, NO_COLOR="1") == drawn(SMALL)


def test_names_stay_text(drawn):
    lines = drawn(layers("\x1b[31m\nw", [0, 1], "\x1b]0;x\a."), color=True, NO_COLOR="1")
    assert lines[0].startswith(r"\x1b]0;x\x07.*") and lines[1].startswith(r"  \x1b[31m\nw")


def test_an_encoding_without_bars_is_no_failure(drawn):
    assert len(drawn(SMALL, charset="latin-1")) == 4
