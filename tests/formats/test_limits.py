"""Past a limit, reading and writing are both refused, and no length in a file is trusted."""

import json
import re
import struct
import tracemalloc
import warnings
import zlib
from contextlib import contextmanager

import numpy as np
import pytest
import zstandard

import hptio
from hptio import CorruptError, LimitError
from hptio.runtime import _core, limits
from tests.support import MIB, assert_same, excessive, index_of, saved, with_index

TREE_FORMATS = ["hpt", "torch", "ftz"]


@contextmanager
def allocating_under(nbytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < nbytes
    finally:
        tracemalloc.stop()


def past(limit):
    return pytest.raises(LimitError, match=re.escape(getattr(limits, limit).what))


def lower(monkeypatch, limit, most):
    monkeypatch.setattr(limits, limit, getattr(limits, limit)._replace(most=most))


@pytest.mark.parametrize(
    ("limit", "case"), [(limit, case) for limit, cases in excessive.FILES.items() for case in cases]
)
def test_a_file_past_a_limit_is_refused_in_little_memory(limit, case):
    data = excessive.FILES[limit][case]()
    with allocating_under(128 * MIB), past(limit):
        hptio.load(data)


def test_nested_arrays_that_declare_more_than_there_is():
    claim = b"\xdd" + struct.pack(">I", 100_000)
    data = excessive.hpt_with_packed_tree(claim * 1000 + bytes(100_000))
    with allocating_under(4 * MIB), pytest.raises(CorruptError):
        hptio.open(data)


@pytest.mark.parametrize(
    "shared",
    [
        b"ccopyreg\n_reconstructor\nq\0(" + b"N" * 3000 + b"tq\1",
        b"ctorch._utils\n_rebuild_tensor\nq\0(" + b"N" * 3000 + b"tq\1",
    ],
    ids=["object", "tensor"],
)
def test_calls_do_not_copy_their_shared_arguments(shared):
    data = excessive.pickled(shared + b"00(" + b"h\0h\1R" * 3000 + b"l")
    with allocating_under(8 * MIB), warnings.catch_warnings(action="ignore"):
        assert len(hptio.open(data).root) == 3000


def _frame(nbytes, **options):
    return zstandard.ZstdCompressor(**options).compress(bytes(nbytes))


def _lying_frame():
    """Declares the right size, and holds much more."""
    honest, long = _frame(4096), _frame(64 * MIB)
    return honest[: zstandard.frame_header_size(honest)] + long[zstandard.frame_header_size(long) :]


@pytest.mark.parametrize(
    ("algo", "make"),
    [
        ("zstd", lambda: _frame(64 * MIB)),
        ("zstd", lambda: _frame(64 * MIB, write_content_size=False)),
        ("zstd", _lying_frame),
        ("zstd", lambda: _frame(4095)),
        ("zstd", lambda: _frame(4096)[:-1]),
        ("zstd", lambda: _frame(4096, write_checksum=True)[:-4]),
        ("zstd", lambda: _frame(4096) * 2),
        ("zlib", lambda: zlib.compress(bytes(64 * MIB))),
        ("zlib", lambda: zlib.compress(bytes(4096))[:-1]),
    ],
    ids=["long", "unsized", "lying", "short", "cut", "cut sum", "two", "long zlib", "cut zlib"],
)
def test_a_chunk_gives_exactly_its_size(algo, make):
    original, chunk = saved(np.zeros(4096, np.uint8), compress=algo), make()
    _, index = index_of(original)
    index["tensors"]["offset"] = struct.pack("<Q", 16)
    index["chunks"].update(
        size=struct.pack("<I", len(chunk)), crc=struct.pack("<I", _core.crc32c(chunk))
    )
    data = with_index(
        excessive.with_packed_index(original[:16] + chunk, b"\x80"), lambda new: new.update(index)
    )
    with allocating_under(4 * MIB), pytest.raises(CorruptError, match="in its chunk"):
        hptio.load(data)


@pytest.mark.parametrize("format", ["hpt", "safetensors", "torch", "npz", "ftz"])
def test_as_many_tensors_are_written_as_are_read(monkeypatch, format):
    tensors = {str(number): np.full(1, number) for number in range(21)}
    too_many = saved(tensors, format=format)
    lower(monkeypatch, "TENSORS", 20)
    with past("TENSORS"):
        hptio.open(too_many)
    with past("TENSORS"):
        saved(tensors, format=format)
    # A torch file has three members that are no tensors.
    fewer = dict(list(tensors.items())[: 17 if format == "torch" else 20])
    assert_same(hptio.load(saved(fewer, format=format), framework="numpy"), fewer)


@pytest.mark.parametrize("format", TREE_FORMATS)
def test_the_deepest_tree_is_written_and_read(format):
    tree = np.ones(2)
    for _ in range(limits.NESTING.most):
        tree = [tree]
    data = saved(tree, format=format)
    assert_same(hptio.load(data, framework="numpy"), tree)
    with past("NESTING"):
        saved([hptio.open(data)], format=format)


@pytest.mark.parametrize("format", TREE_FORMATS)
@pytest.mark.parametrize(
    ("limit", "tree"),
    [
        ("REPEATED_NAMES", {excessive.LONG_NAME: [0] * excessive.CHILDREN}),
        ("COLLIDING_KEYS", dict.fromkeys(excessive.COLLIDING)),
        ("COLLIDING_KEYS", set(excessive.COLLIDING)),
        ("KEY_DIGITS", {(1, 10**4300): 0}),
        ("TENSOR_BYTES", np.empty((0, 2**51), np.uint8)),
        ("TENSOR_BYTES", np.broadcast_to(np.float64(0), 2**48)),
    ],
    ids=["names", "keys", "members", "digits", "empty", "broadcast"],
)
def test_what_would_not_open_is_not_written(tmp_path, format, limit, tree):
    with past(limit):
        hptio.save(tree, tmp_path / "x", format=format)
    assert not list(tmp_path.iterdir())


def test_as_many_opcodes_are_written_as_are_read(monkeypatch):
    fits, too_many = saved([0] * 90, format="torch"), saved([0] * 100, format="torch")
    lower(monkeypatch, "PICKLE_OPCODES", 100)
    assert saved(hptio.load(fits), format="torch") == fits
    with past("PICKLE_OPCODES"):
        hptio.open(too_many)
    with past("PICKLE_OPCODES"):
        saved([0] * 100, format="torch")


@pytest.mark.parametrize("format", ["hpt", "safetensors", "torch", "npz", "ftz"])
def test_an_index_that_is_too_long_is_not_written(monkeypatch, format):
    lower(monkeypatch, "INDEX_BYTES", 1000)
    with past("INDEX_BYTES"):
        saved({"x" * 1000: np.ones(1)}, format=format)


def test_ties_are_not_written_out_without_end():
    data = saved(dict.fromkeys(map(str, range(3000)), np.zeros(MIB, np.uint8)))
    assert len(data) < 60_000 and len(hptio.open(saved(hptio.open(data), format="torch"))) == 3000
    for format in ("safetensors", "npz", "ftz"):
        with past("TIED_BYTES"):
            saved(hptio.open(data), format=format)


def test_only_tensors_count_as_tensors(monkeypatch):
    lower(monkeypatch, "TENSORS", 1)
    metadata = {"header": json.dumps([{"data_offsets": 0}] * 2)}
    data = saved({"data_offsets": np.ones(1)}, format="safetensors", metadata=metadata)
    assert hptio.open(data).metadata == metadata


def test_numpy_scalars_count_where_they_become_tensors(monkeypatch):
    lower(monkeypatch, "TENSORS", 1)
    with past("TENSORS"):
        saved([np.int8(1), np.int8(2)], format="safetensors")


def test_a_writer_keeps_to_the_limits(monkeypatch, path):
    lower(monkeypatch, "TENSORS", 1)
    with past("TENSORS"), hptio.Writer(path) as writer:
        writer.add("a", np.ones(1))
        writer.add("b", np.ones(1))
    with past("TENSOR_BYTES"), hptio.Writer(path) as writer:
        writer.add("a", np.empty((0, 2**51), np.uint8))
    assert not path.exists()


def test_more_than_can_be_allocated_is_a_limit(monkeypatch):
    data = saved(np.zeros(MIB, np.uint8))
    allocate = _core.allocate
    monkeypatch.setattr(_core, "allocate", lambda sizes: allocate([2**59]))
    with pytest.raises(LimitError, match="1,048,576 bytes"):
        hptio.load(data)
