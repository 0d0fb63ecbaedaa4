"""Files that are past one limit each, and as cheap to make as can be."""

import pickle
import struct
import zipfile

import msgpack
import numpy as np

from hptio.runtime import _core, limits
from tests.support import index_of, safetensors_bytes, saved, with_index
from tests.support.mutation import zipped

MANY = limits.TENSORS.most + 1
LONG_NAME, CHILDREN = "x" * 50_000, 50_000
#: These all have the hash 0.
COLLIDING = [number * (2**61 - 1) for number in range(2000)]


def with_packed_index(body, packed):
    location = struct.pack("<QQI", len(body), len(packed), _core.crc32c(packed))
    return body + packed + location + struct.pack("<I", _core.crc32c(location)) + b"HPT-END\n"


def hpt(shape=(0,), **fields):
    def edit(index):
        index["layouts"][0]["shape"] = shape
        index.update(fields)

    return with_index(saved(np.zeros(0)), edit)


def hpt_with_packed_tree(packed):
    original = saved(None)
    offset, index = index_of(original)
    del index["tree"]
    return with_packed_index(original[:offset], msgpack.packb(index | {"tree": 0})[:-1] + packed)


def integer_node(number):
    return ["int", number.to_bytes(number.bit_length() // 8 + 1, "little")]


def safetensors(text):
    return struct.pack("<Q", len(text)) + text


def many_safetensors():
    entry = b'"%d":{"dtype":"U8","shape":[0],"data_offsets":[0,0]}'
    return safetensors(b"{%b}" % b",".join(entry % number for number in range(MANY)))


def shaped_safetensors(shape):
    return safetensors_bytes({"x": {"dtype": "U8", "shape": shape, "data_offsets": [0, 0]}})


def pickled(opcodes, storage=b"", method=zipfile.ZIP_STORED):
    return zipped({"archive/data.pkl": opcodes + pickle.STOP, "archive/data/0": storage}, method)


def spelled(value):
    return pickle.dumps(value, 2)[2:-1]


def views(storage_bytes, layouts):
    """A list of tensors of bytes, each given as its offset, shape and strides."""
    storage = b"(Vstorage\nctorch\nByteStorage\nV0\nVcpu\nI%d\ntQ" % storage_bytes
    tensors = (
        b"ctorch._utils\n_rebuild_tensor\n(%b%btR" % (storage, b"".join(map(spelled, layout)))
        for layout in layouts
    )
    return pickled(b"(%bl" % b"".join(tensors), bytes(storage_bytes))


def many_members():
    """The count alone is too large; the directory is never looked at."""
    data = zipped({"x.npy": b""})[:-22]
    offset = data.index(b"PK\1\2")
    end = struct.pack("<4sQHH8xQQQQ", b"PK\6\6", 44, 45, 45, MANY, MANY, len(data) - offset, offset)
    return data + end + struct.pack("<4s4xQI", b"PK\6\7", len(data), 1) + b"PK\5\6" + bytes(18)


def npy(header):
    text = header.encode() + b"\n"
    return b"\x93NUMPY\2\0" + struct.pack("<I", len(text)) + text


def shaped_npy(shape, descr="<f4"):
    return npy(repr({"descr": descr, "fortran_order": False, "shape": shape}))


def ftz(text):
    return b"FASTTENSOR%20d%b" % (30, text)


def gguf(tensors, fields, rest):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, fields) + rest


def shaped_gguf(shape):
    return gguf(1, 0, struct.pack(f"<QI{len(shape)}QIQ", 0, len(shape), *shape, 0, 0))


def _too_long():
    return b" " * (limits.INDEX_BYTES.most + 1)


def _nested(depth):
    return ["list", [_nested(depth - 1)]] if depth else 0


_GGUF_ARRAY = struct.pack("<QI", 0, 9)
_SHAPED = {
    "hpt": hpt,
    "safetensors": shaped_safetensors,
    "torch": lambda shape: views(1, [(0, shape, (0,) * len(shape))]),
    "npy": shaped_npy,
    "gguf": shaped_gguf,
    "ftz": lambda shape: ftz(
        b'{"shape":%r,"size":0,"dtype":"u8","endian":"","indices":[],"compress_algo":""}'
        % list(shape)
    ),
}

#: By limit, and then by case.
FILES = {
    "INDEX_BYTES": {
        "hpt": lambda: with_packed_index(saved(None)[:16], _too_long()),
        "safetensors": lambda: safetensors(b"{" + _too_long()),
        "torch": lambda: pickled(_too_long(), method=zipfile.ZIP_DEFLATED),
        "ftz": lambda: ftz(_too_long()),
        "gguf": lambda: gguf(0, 1, _GGUF_ARRAY + struct.pack("<IQ", 8, 10**8) + _too_long()),
    },
    "TENSORS": {
        "hpt": lambda: hpt(
            tensors={"layout": bytes(4 * MANY), "offset": bytes(8 * MANY)},
            tree=["list", [["tensor", 0]] * MANY],
        ),
        "safetensors": many_safetensors,
        "zip": many_members,
        "gguf": lambda: gguf(MANY, 0, bytes(24 * MANY)),
    },
    "RANK": {name: lambda make=make: make((1,) * 65) for name, make in _SHAPED.items()},
    "TENSOR_BYTES": {name: lambda make=make: make((2**40,) * 2) for name, make in _SHAPED.items()},
    "NESTING": {
        "hpt": lambda: hpt(tree=_nested(65)),
        "hpt, beyond msgpack": lambda: hpt_with_packed_tree(b"\x91" * 100_000 + b"\0"),
        "safetensors": lambda: safetensors(b'{"x":' + b"[" * 100_000),
        "torch": lambda: pickled(b"]" * 10_000 + b"a" * 9_999),
        "torch, a cycle": lambda: pickled(b"]q\0h\0a"),
        "ftz": lambda: ftz(b"[" * 65 + b"0" + b"]" * 65),
        "ftz, beyond json": lambda: ftz(b"[" * 100_000),
        "gguf": lambda: gguf(0, 1, _GGUF_ARRAY + struct.pack("<IQ", 9, 1) * 100),
    },
    "REPEATED_VALUES": {
        "doubling": lambda: pickled(b"N" + b"2\x86" * 60),
        "doubling what is left out": lambda: pickled(b"cos\nsep\n" + b"2\x86" * 60),
        "doubling a key": lambda: pickled(b"}N" + b"2\x86" * 60 + b"Ns"),
        "a long string": lambda: pickled(b"(" + spelled(LONG_NAME) + b"2" * CHILDREN + b"l"),
    },
    "REPEATED_NAMES": {
        "hpt": lambda: hpt(tree=["dict", [LONG_NAME], [["list", [0] * CHILDREN]], None]),
        "torch": lambda: pickled(spelled({LONG_NAME: [None] * CHILDREN})),
        "ftz": lambda: ftz(b'{"%b":%r}' % (LONG_NAME.encode(), [0] * CHILDREN)),
    },
    "VIEW_BYTES": {
        "broadcast": lambda: views(1, [(0, (2**28,), (0,))]),
        "overlapping": lambda: views(2**20, [(at, (2**19,), (1,)) for at in range(1000)]),
    },
    "INFLATED_BYTES": {"torch": lambda: pickled(b"]" * 10**7, method=zipfile.ZIP_DEFLATED)},
    "COLLIDING_KEYS": {
        "hpt": lambda: hpt(tree=["set", list(map(integer_node, COLLIDING))]),
        "torch": lambda: pickled(spelled(dict.fromkeys(COLLIDING))),
    },
    "KEY_DIGITS": {
        "hpt": lambda: hpt(tree=["dict", [integer_node(10**4300)], [["tensor", 0]], None]),
        "torch": lambda: pickled(spelled({10**4300: 0})),
    },
    "NPY_HEADER_BYTES": {"npy": lambda: npy(" " * 10_000)},
}
