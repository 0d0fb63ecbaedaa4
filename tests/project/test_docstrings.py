"""Every public function and class has an example, which is true, and names its arguments."""

import doctest
import inspect
import re
import sys
import types
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import pytest

import hptio
from hptio.storage import platform

OPERATIONS = [
    f"ops.{name}"
    for name, each in vars(hptio.ops).items()
    if not name.startswith("_") and getattr(each, "__module__", None) == "hptio.ops"
]
DISTRIBUTED = ["LoadPlanner", "SavePlanner", "StorageReader", "StorageWriter", "load", "save"]
PUBLIC = [*(name for name in hptio.__all__ if name != "ops"), *OPERATIONS]
PUBLIC += [f"distributed.{name}" for name in DISTRIBUTED]
VERBS = ["load", "load_file", "save", "save_file"]
PUBLIC += [f"safetensors.{home}.{verb}" for home in ("flax", "numpy", "torch") for verb in VERBS]
PUBLIC += ["safetensors.safe_open", "safetensors.torch.load_model", "safetensors.torch.save_model"]
PUBLIC += ["safetensors.deserialize", "safetensors.serialize_file"]
PUBLIC += [f"integrations.transformers.{name}" for name in ("Seq2SeqTrainer", "Trainer")]
LIGHTNING = ["CheckpointIO", "RandomStates", "load_from_checkpoint"]
PUBLIC += [f"integrations.lightning.{name}" for name in LIGHTNING]
PUBLIC += ["integrations.accelerate.register_hooks"]


@pytest.fixture(params=PUBLIC)
def public(request):
    home, _, name = f"hptio.{request.param}".rpartition(".")
    return getattr(pytest.importorskip(home, exc_type=ModuleNotFoundError), name)


def test_the_docstring_is_true_and_whole(public, tmp_path, monkeypatch):
    if public is hptio.Store:
        platform.require_posix("the store")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "example", module := types.ModuleType("example"))
    vars(module).update(hptio=hptio, np=np, dataclass=dataclass, Annotated=Annotated)
    test = doctest.DocTestParser().get_doctest(public.__doc__, {}, public.__name__, None, 0)
    test.globs = vars(module)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test)
    assert attempted and not failed
    if inspect.isfunction(public):
        words = set(re.findall(r"\w+", public.__doc__.partition("Example:")[0]))
        assert set(inspect.signature(public).parameters) <= words
