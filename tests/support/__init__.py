"""Values to test with, and ways to compare them."""

import dataclasses
import io
import json
import struct
import subprocess
import sys
from contextlib import contextmanager
from unittest import mock

import msgpack
import numpy as np
from hypothesis import strategies as st

import hptio
from hptio import Compress, DType
from hptio.formats.hpt.chunks import ChunkTable
from hptio.runtime import _core
from hptio.storage.fetch import Fetch

MIB = 1 << 20
NUMERIC = [dtype for dtype in DType if dtype.kind != "packed"]
FLOATS = [dtype for dtype in DType if dtype.kind == "float"]
ALGOS = ["auto", "weights", "zstd", "gzip", "deflate", "zlib", "none"]


def weights(shape, dtype="float32", seed=0):
    return (np.random.default_rng(seed).standard_normal(shape) * 0.02).astype(DType(dtype).numpy)


def noise(shape, dtype, seed=0):
    """Any bit pattern, NaN payloads included."""
    dtype, rng = DType(dtype), np.random.default_rng(seed)
    raw = rng.integers(0, 2 if dtype == "bool" else 256, dtype.nbytes(shape), np.uint8)
    return raw.view(dtype.numpy).reshape(shape)


def bits(array):
    array = np.asarray(array)
    native = array.dtype.newbyteorder("=")
    return native, array.shape, (array if array.dtype.isnative else array.byteswap()).tobytes()


def assert_same(found, expected):
    """Equal in every type, key, order and bit."""
    assert type(found) is type(expected)
    if isinstance(expected, np.ndarray | np.generic):
        assert bits(found) == bits(expected)
    elif isinstance(expected, dict):
        assert_same(list(found.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        assert len(found) == len(expected)
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif dataclasses.is_dataclass(expected) and not isinstance(expected, type):
        for field in dataclasses.fields(expected):
            assert_same(getattr(found, field.name), getattr(expected, field.name))
    elif isinstance(expected, float | complex):
        assert bits(found) == bits(expected)
    else:
        assert found == expected


def saved(obj, **options):
    file = io.BytesIO()
    hptio.save(obj, file, **options)
    return file.getvalue()


def round_trip(obj, cls=None, **options):
    return hptio.load(saved(obj, **options), cls)


@contextmanager
def using_isa(name):
    before = _core.active_isa()
    _core.select_isa(name)
    try:
        yield
    finally:
        _core.select_isa(before)


def run_python(code, *args, **options):
    return subprocess.run(
        [sys.executable, "-c", code, *map(str, args)],
        capture_output=True,
        text=True,
        timeout=600 if sys.platform == "win32" else 120,  # Wine is slow to look for a file.
        **options,
    )


def peak_mebibytes(*args):
    """Of an hptio command. A child's peak starts at its parent's, so a bare one is between."""
    code = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "hptio", *sys.argv[1:]], stdout=sys.stderr, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""
    return float(run_python(code, *args, check=True).stdout)


class CountingFile(io.BytesIO):
    def __init__(self, data):
        super().__init__(data)
        self.ranges = []

    def read(self, size=-1):
        start, data = self.tell(), super().read(size)
        self.ranges.append((start, start + len(data)))
        return data

    def bytes_read(self):
        return sum(end - start for start, end in self.ranges)


def index_of(data):
    offset, size = struct.unpack_from("<QQ", data, len(data) - 32)
    return offset, msgpack.unpackb(data[offset : offset + size])


def with_index(data, edit):
    """The file with an edited index, and checksums to match."""
    offset, index = index_of(data)
    edit(index)
    packed = msgpack.packb(index)
    location = struct.pack("<QQI", offset, len(packed), _core.crc32c(packed))
    return (
        bytes(data[:offset])
        + packed
        + location
        + struct.pack("<I", _core.crc32c(location))
        + bytes(data[-8:])
    )


def chunk_ranges(data):
    """Where the chunks of a file's first tensor lie. Those of a later one come out wrong."""
    _, index = index_of(data)
    (start,) = struct.unpack_from("<Q", index["tensors"]["offset"])
    ends = (start + np.cumsum(np.frombuffer(index["chunks"]["size"], "<u4"))).tolist()
    return list(zip([start, *ends], ends, strict=False))


@contextmanager
def chunks_read():
    """The stored sizes of the chunks that are read meanwhile, in any way."""
    sizes, fetch, read_blocks, start = [], ChunkTable.fetch, ChunkTable.read_blocks, Fetch._started

    def fetching(chunks, requests, *args):
        sizes.extend(request[0].stored for request in requests)
        return fetch(chunks, requests, *args)

    def in_part(chunks, chunk, blocks, *args):
        sizes.append(blocks.stored)
        return read_blocks(chunks, chunk, blocks, *args)

    def running(batch, *args):
        for table, first, out, *_ in batch.steps:
            rows = np.frombuffer(table, np.int64).reshape(-1, 5)[first:]
            sizes.extend(filter(None, rows[np.cumsum(rows[:, 4]) <= len(out), 1].tolist()))
        return start(batch, *args)

    with (
        mock.patch.object(ChunkTable, "fetch", fetching),
        mock.patch.object(ChunkTable, "read_blocks", in_part),
        mock.patch.object(Fetch, "_started", running),
    ):
        yield sizes


def safetensors_bytes(header, data=b"", padding=0):
    text = json.dumps(header).encode() + b" " * padding
    return struct.pack("<Q", len(text)) + text + data


shapes = st.lists(st.integers(0, 6), max_size=4).map(tuple) | st.sampled_from(
    [(700,), (70, 130), (40_000,), (3, 11_111), (257, 257)]
)

compressions = st.builds(
    Compress, st.sampled_from(ALGOS), endian=st.sampled_from([None, "little", "big", "native"])
) | st.builds(
    Compress,
    st.sampled_from(["auto", "weights", "zstd"]),
    level=st.integers(1, 9),
    endian=st.sampled_from(["little", "big"]),
)


@st.composite
def arrays(draw, dtypes=NUMERIC, shapes=shapes):
    dtype, shape, seed = draw(st.sampled_from(dtypes)), draw(shapes), draw(st.integers(0, 99))
    rng = np.random.default_rng(seed)
    content = draw(st.sampled_from(["noise", "bell", "few", "sparse", "skewed"]))
    if content == "noise":
        return noise(shape, dtype, seed)
    values = {
        "bell": lambda: rng.standard_normal(shape) * 3,
        "few": lambda: rng.integers(0, seed % 19 + 1, shape),
        "sparse": lambda: rng.standard_normal(shape) * (rng.random(shape) < 0.05),
        "skewed": lambda: rng.geometric(0.5, shape),
    }[content]()
    with np.errstate(all="ignore"):
        return np.asarray(values, np.float32).astype(dtype.numpy)


@st.composite
def views(draw, arrays):
    array = draw(arrays)
    for change in draw(
        st.lists(
            st.sampled_from(["permute", "step", "broadcast", "unaligned", "swap", "frozen"]),
            max_size=3,
        )
    ):
        if change == "permute":
            array = array.transpose(draw(st.permutations(range(array.ndim))))
        elif change == "step":
            array = array[
                (
                    *(
                        slice(None, None, draw(st.sampled_from([-2, -1, 1, 3])))
                        for _ in array.shape
                    ),
                    ...,
                )
            ]
        elif change == "broadcast":
            array = np.broadcast_to(array, (2, *array.shape))
        elif change == "unaligned":
            array = (
                np.frombuffer(b"." + array.tobytes(), np.uint8)[1:]
                .view(array.dtype)
                .reshape(array.shape)
            )
        elif change == "swap" and array.dtype.kind in "iufc" and array.itemsize > 1:
            array = array.byteswap().view(array.dtype.newbyteorder())
        elif change == "frozen":
            array = array.view()
            array.flags.writeable = False
    return array


def flip_bits(file, at, mask):
    """Change one byte of a file that is open for reading and writing."""
    file.seek(at)
    (byte,) = file.read(1)
    file.seek(at)
    file.write(bytes([byte ^ mask]))
    file.flush()
