import numpy as np
import pytest

import hptio
from hptio import CorruptError, HptioError, SchemaError
from tests.support import assert_same, saved, weights


@pytest.mark.parametrize("name", ["x.hpt", "x.safetensors"])
def test_a_buffer_may_be_used_again(tmp_path, name):
    buffer = np.zeros(400_000, np.float32)
    with hptio.Writer(tmp_path / name, metadata={"a": "b"}) as writer:
        for number in range(3):
            buffer[:] = number
            writer.add(str(number), buffer)
        assert not (tmp_path / name).exists()
    assert_same(
        hptio.load(tmp_path / name), {str(n): np.full(400_000, n, np.float32) for n in range(3)}
    )
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_it_writes_what_save_writes(path):
    tree = {"a": weights(400_000), "empty": weights(0), "b": weights(3)}
    with hptio.Writer(path) as writer:
        for name, array in tree.items():
            writer.add(name, array)
    assert path.read_bytes() == saved(tree)


def test_settings_for_one_tensor(path):
    with hptio.Writer(path, compress=hptio.Compress("zstd", endian="big")) as writer:
        writer.add("a", weights(3), "gzip")
    with hptio.open(path) as checkpoint:
        assert (checkpoint["a"].meta.algo, checkpoint["a"].meta.endian) == ("gzip", "big")


def test_an_exception_leaves_the_old_file(path):
    hptio.save("old", path)
    with pytest.raises(SchemaError, match="'a' has been added"), hptio.Writer(path) as writer:
        writer.add("a", weights(3))
        writer.add("a", weights(3))
    assert hptio.load(path) == "old"
    with pytest.raises(HptioError, match="not open"):
        writer.add("b", weights(3))


def test_a_tensor_that_the_format_cannot_hold_is_refused_at_once(tmp_path):
    with hptio.Writer(tmp_path / "x.safetensors") as writer:
        writer.add("kept", weights(3))
        with pytest.raises(hptio.FormatError, match="'z'"):
            writer.add("z", np.ones(1, complex))
    assert hptio.load(tmp_path / "x.safetensors").keys() == {"kept"}


def test_a_swallowed_failure_publishes_nothing(path):
    data = bytearray(saved({"x": weights(900_000)}))
    data[-5000] ^= 1
    with (
        pytest.raises(HptioError, match="nothing was saved"),
        hptio.Writer(path) as writer,
        pytest.raises(CorruptError),
    ):
        writer.add("x", hptio.open(data)["x"])
    assert not path.exists()
