import ast
import sys
import types

import numpy as np
import safetensors.numpy
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hptio.safetensors.scaffold import scaffold
from tests.support import saved

AWKWARD = [
    "0",
    "1",
    "3",
    "01",
    "",
    "class",
    "None",
    "np",
    "Map",
    "Model",
    "list",
    "save",
    "self",
    "mro",
    "Weight",
    "weight",
    "bias",
    "__init__",
    "a-b",
    "a_b",
    "a b",
    "ﬁ",
    "fi",
    '");import os;("',
    "\\",
    "\n",
    "{x}",
    "items",
    "__metadata",
    "9" * 30,
]
names = st.lists(st.sampled_from(AWKWARD) | st.text(max_size=3), min_size=1, max_size=4).map(
    ".".join
)


def file_of(names):
    return saved(
        {name: np.full(1, number) for number, name in enumerate(names)}, format="safetensors"
    )


@settings(max_examples=400)
@given(st.lists(names, unique=True, max_size=8))
@example(["a", "a.b", "0.x", "1", "h.0.0", "h.1.0.w", "h.1.2.w", ".".join("a" * 100)])
@example(["x.2.w", "x.0."])
@example(["h.0.a", "h.1.a.b", "h.2.0", "h.2.a.0"])
def test_any_names_give_inert_code_that_loads_them(tmp_path_factory, names):
    data = file_of(names)
    source = scaffold(data)
    called = {node.func.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)}
    assert source.isascii() and called <= {"dataclass", "Map"}
    module = sys.modules["scaffolded"] = types.ModuleType("scaffolded")
    exec(source, vars(module))
    out = tmp_path_factory.getbasetemp() / "scaffolded.safetensors"
    module.Model.from_safetensors(data, strict=True).to_safetensors(out, durable=False)
    assert safetensors.numpy.load_file(out) == safetensors.numpy.load(data)


def test_repeated_blocks_fold_into_one_class():
    source = scaffold(
        file_of(
            [
                *(f"layers.{n}.fc.weight" for n in range(3)),
                "layers.1.extra",
                "seq.0.weight",
                "seq.2.weight",
            ]
        )
    )
    assert source.count("class ") == 3
    for line in (
        "layers: list[Layer]",
        "extra: np.ndarray | None = None",
        "seq: dict[int, Weight]",
        "class Model(",
    ):
        assert line in source
