"""What the rest of a program sees while safetensors' functions are stood in for."""

import sys
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import pytest
import safetensors.torch
import torch

import hptio
from tests.support import run_python


def bindings():
    names = ("safe_open", "serialize_file")
    modules = [each for each in sys.modules.copy().items() if type(each[1]) is types.ModuleType]
    return {vars(module)[name] for _, module in modules for name in names if name in vars(module)}


@pytest.fixture(autouse=True)
def all_is_restored():
    before = bindings()
    yield
    assert bindings() == before


class Model:
    """As a library would be: it calls safetensors on the folder that it is given."""

    def __init__(self, value, meanwhile=lambda: None):
        self.value, self.meanwhile = value, meanwhile

    @classmethod
    def from_pretrained(cls, folder, meanwhile=lambda: None):
        meanwhile()
        return cls(safetensors.torch.load_file(f"{folder}/model.safetensors")["w"].item())

    def save_pretrained(self, folder):
        self.meanwhile()
        safetensors.torch.save_file({"w": torch.tensor(self.value)}, f"{folder}/model.safetensors")


def test_another_thread_sees_no_change(tmp_path):
    def elsewhere():
        safetensors.torch.save_file({"w": torch.ones(1)}, path := tmp_path / "plain.safetensors")
        with safetensors.safe_open(filename=path, framework="pt") as file:
            assert isinstance(file, safetensors.safe_open) and type(file).__name__ == "safe_open"
        with pytest.raises(FileNotFoundError):
            safetensors.torch.load_file(tmp_path / "a/model.safetensors")
        return path.unlink() or done.append(True)

    def meanwhile():
        with ThreadPoolExecutor() as pool:
            pool.submit(elsewhere).result()

    done = []
    hptio.save_pretrained(Model(7, meanwhile), tmp_path / "a")
    assert hptio.from_pretrained(Model, tmp_path / "a", meanwhile=meanwhile).value == 7
    assert len(done) == 2


def test_calls_at_the_same_time_and_inside_each_other(tmp_path):
    barrier = Barrier(4, timeout=60)

    def round_trip(value, inner=True):
        def meanwhile():
            if inner:
                barrier.wait()
                assert round_trip(value + 10, inner=False) == value + 10

        hptio.save_pretrained(Model(value, meanwhile), tmp_path / str(value))
        return hptio.from_pretrained(Model, tmp_path / str(value), meanwhile=meanwhile).value

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(round_trip, range(4))) == [0, 1, 2, 3]


def test_after_an_error_even_a_module_imported_meanwhile_has_the_real_functions(
    tmp_path, monkeypatch
):
    def meanwhile():
        monkeypatch.setitem(sys.modules, "late", late := types.ModuleType("late"))
        exec("from safetensors.torch import safe_open, serialize_file", vars(late))
        raise KeyboardInterrupt

    hptio.save_pretrained(Model(7), tmp_path)
    for call in (
        lambda: hptio.from_pretrained(Model, tmp_path, meanwhile=meanwhile),
        lambda: hptio.save_pretrained(Model(8, meanwhile), tmp_path),
    ):
        with pytest.raises(KeyboardInterrupt):
            call()
        assert sys.modules["late"].safe_open is safetensors.safe_open
        assert sys.modules["late"].serialize_file is safetensors.serialize_file


def test_a_library_that_swallows_damage_or_reads_past_us_gets_no_weights(tmp_path):
    class Careless(Model):
        @classmethod
        def from_pretrained(cls, folder):
            with pytest.raises(safetensors.SafetensorError):
                safetensors.torch.load(Path(folder, "model.safetensors").read_bytes())
            with pytest.raises(hptio.HptioError):
                super().from_pretrained(folder)
            return cls("random")

    hptio.save_pretrained(Model(7), tmp_path)
    (path := tmp_path / "model.safetensors.hpt").write_bytes(path.read_bytes()[:-9])
    with pytest.raises(hptio.CorruptError):
        hptio.from_pretrained(Careless, tmp_path)


def test_slices_are_what_safetensors_gives(tmp_path):
    indexes = [..., slice(None), slice(1, 3), (slice(None), slice(2, 4)), 1, (..., slice(0, 1))]

    class Sliced:
        @staticmethod
        def from_pretrained(folder):
            with safetensors.safe_open(f"{folder}/model.safetensors", "pt") as file:
                w = file.get_slice("w")
                return [w.get_shape(), w.get_dtype(), *(w[index].tolist() for index in indexes)]

    safetensors.torch.save_file({"w": torch.randn(4, 6).bfloat16()}, tmp_path / "model.safetensors")
    expected = Sliced.from_pretrained(tmp_path)
    hptio.pack(tmp_path)
    assert hptio.from_pretrained(Sliced, tmp_path) == expected


def test_importing_patches_nothing_and_brings_in_no_library():
    run_python(
        "import sys, safetensors; real = vars(safetensors).copy()\n"
        "from hptio import from_pretrained, save_pretrained\n"
        "assert vars(safetensors) == real\n"
        "assert not {'torch', 'transformers', 'diffusers', 'peft'} & set(sys.modules)"
    )
