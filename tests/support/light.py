"""A pytest plugin for `make test-light`: whatever uses one of the heavy packages is skipped.

Tests import a stand-in for each. It stays out of sys.modules, so hptio finds the package absent.
"""

import builtins
import os

import pytest

HEAVY = {
    *(
        "accelerate",
        "boto3",
        "diffusers",
        "einops",
        "flax",
        "h5py",
        "jax",
        "keras",
        "lightning",
        "moto",
        "onnx",
        "optax",
        "orbax",
        "peft",
        "s3fs",
    ),
    *("sentence_transformers", "tensorstore", "tokenizers", "torch", "transformers"),
}
real_import = builtins.__import__


class Absent:
    def __init__(self, package):
        self._package = package

    def __getattr__(self, name):
        # pytest and inspect ask such names of everything in a module.
        if name.startswith(("__", "_pytest", "pytest")):
            raise AttributeError(name)
        # A module may name what only some of its tests use.
        return self._skip() if "PYTEST_CURRENT_TEST" in os.environ else self

    def _skip(self, *args, **options):
        pytest.skip(f"needs {self._package}", allow_module_level=True)

    __call__ = __getitem__ = __mro_entries__ = __or__ = _skip


def import_or_stand_in(name, globals=None, locals=None, fromlist=(), level=0):
    try:
        return real_import(name, globals, locals, fromlist, level)
    except ModuleNotFoundError as error:
        if error.name not in HEAVY or not (globals or {}).get("__name__", "").startswith("tests."):
            raise
        package = name.partition(".")[0]
        # Of safetensors, only the part for torch is absent.
        if package not in HEAVY and not fromlist:
            parent = real_import(package)
            setattr(parent, name.split(".")[1], Absent(error.name))
            return parent
        return Absent(error.name)


builtins.__import__ = import_or_stand_in


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except ModuleNotFoundError as error:
        if error.name in HEAVY:
            pytest.skip(f"needs {error.name}")
        raise
    except KeyError as error:
        # This is how safetensors.safe_open misses it.
        if error.args == ("torch",):
            pytest.skip("needs torch")
        raise
