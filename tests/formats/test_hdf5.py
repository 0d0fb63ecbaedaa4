"""HDF5, judged by h5py."""

import h5py
import numpy as np
import pytest

import hptio
from hptio import HptioWarning, LimitError
from tests.support import bits, noise, run_python


@pytest.mark.parametrize("user_block", [0, 512])
def test_every_layout_reads_as_h5py_reads_it(path, user_block):
    array = noise((70, 90), "float32")
    with h5py.File(path, "w", userblock_size=user_block) as file:
        file["plain/big"] = array.astype(">f4")
        file["plain/tied"] = file["plain/big"]
        file.create_dataset("chunks/big", data=array.astype(">f4"), chunks=(9, 7), fletcher32=True)
        file.create_dataset("chunks/lzf", data=array, compression="lzf")
        file.create_dataset("unwritten", (3,), "i2", fillvalue=7)
        file.create_group("empty/inner")
        file.attrs.update(version="3", names=np.array([b"a", b"b"]), epoch=2)
    with hptio.open(path) as checkpoint, h5py.File(path) as file:
        assert list(checkpoint.tree) == ["chunks", "plain", "unwritten"] and len(checkpoint) == 5
        for name, tensor in checkpoint.items():
            assert bits(tensor.read()) == bits(file[name.replace(".", "/")][...])
        assert checkpoint["plain.tied"] is checkpoint["plain.big"]
        assert checkpoint.metadata == {"version": "3", "names": '["a", "b"]', "epoch": "2"}


def test_no_other_file_is_opened_and_no_plug_in_loaded(path, tmp_path):
    with h5py.File(other := tmp_path / "other.h5", "w") as file:
        file["secret"] = np.ones(2)
    with h5py.File(path, "w") as file:
        file["kept"], file["text"], file["cycle"] = np.ones(2), "a", file["/"]
        file["link"], file["soft"] = h5py.ExternalLink(other, "secret"), h5py.SoftLink("link")
        file.create_dataset("raw", (2,), "u1", external=[(other, 0, 2)])
        file.create_dataset("filtered", (2,), "u1", compression=32015, allow_unknown_filter=True)
        layout = h5py.VirtualLayout((2,), "f8")
        layout[:] = h5py.VirtualSource(other, "secret", (2,))
        file.create_virtual_dataset("virtual", layout)
        file["records"] = np.zeros(2, "i4,f4")
    with pytest.warns(HptioWarning, match="cycle.*plug-in 32015.*soft.*text"):
        checkpoint = hptio.open(path)
    with checkpoint:
        assert list(checkpoint) == ["kept"]
        lost = [name for (name,) in checkpoint.omitted]
        assert lost == ["filtered", "link", "raw", "records", "virtual"]


def test_a_vast_dataset_that_was_never_written_is_refused(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("vast", (2**20, 2**20), "f4", chunks=(64, 64))
    with pytest.raises(LimitError, match="decompressed size"):
        hptio.open(path)


def test_a_file_that_is_left_open_does_not_crash_the_exit(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=np.ones(9), compression="gzip")
    result = run_python("import hptio, sys; kept = hptio.open(sys.argv[1]); kept['x'].read()", path)
    assert (result.returncode, result.stderr) == (0, "")
