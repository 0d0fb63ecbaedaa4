import numpy as np
import pytest

import hptio
from tests.cli.test_cli import run


def compared(tmp_path, a, b, *flags):
    hptio.save(a, tmp_path / "a.hpt")
    hptio.save(b, tmp_path / "b.hpt")
    return run("diff", tmp_path / "a.hpt", tmp_path / "b.hpt", *flags).stdout.splitlines()


def layers(count):
    return {f"layers.{n}.{kind}": np.ones(2) for n in range(count) for kind in ("attn", "mlp")}


def test_the_map_has_a_column_for_each_layer_above_the_list(tmp_path):
    changes = {"layers.0.mlp": np.full(2, 1.001), "layers.2.mlp": np.full(2, 1.1)}
    lines = compared(tmp_path, layers(3) | changes | {"layers.1.attn": np.ones(3)}, layers(3))
    assert lines[:6] == [
        "layers.*  0 1 2",
        "  attn    ··!!··",
        "  mlp     ▁▁··██",
        "relative error: 0.001 ▁▂▃▄▅▆▇█ 0.1   · same",
        "! shape, missing or not finite",
        "",
    ]
    assert any("layers.2.mlp" in line for line in lines[6:])


def test_one_changed_layer_shows_among_more_than_fit(tmp_path):
    lines = compared(tmp_path, layers(500) | {"layers.333.mlp": np.zeros(2)}, layers(500))
    assert lines[2].count("█") == 1 and "█" not in lines[1] and "worst of" in lines[3]
    assert max(map(len, lines[:4])) <= 120


@pytest.mark.parametrize(("name", "flags"), [("head", []), ("layers.0.mlp", ["--atol", 1])])
def test_there_is_no_map_unless_a_layer_differs(tmp_path, name, flags):
    model = layers(3) | {"head": np.ones(2)}
    assert "█" not in "".join(compared(tmp_path, model | {name: np.zeros(2)}, model, *flags))
