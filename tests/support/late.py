"""Files that are past one limit each, but only after a long index that keeps to all of them.

A format's function takes the fault, and the share of the longest index to put before it.
"""

import pickle
import struct

import msgpack
import numpy as np

from hptio.runtime import limits
from tests.support import excessive, index_of, saved
from tests.support.excessive import CHILDREN, COLLIDING, LONG_NAME, MANY, integer_node, spelled
from tests.support.foreign import torch_bytes
from tests.support.mutation import split_opcodes

HIGH, HUGE = (1,) * 65, (2**40, 2**40)


def _filler(item, share, room):
    """An item as often as it fits, and how often that is."""
    count = int(share * room) // len(item)
    return item * count, count


def _room(fault):
    return limits.INDEX_BYTES.most - len(fault) - 1000


def _msgpack_list(fault, share):
    items, _ = _filler(b"".join(map(msgpack.packb, [0, -1, "", None])), share, _room(fault))
    return b"\xdd" + struct.pack(">I", len(items) + 1) + items + fault


def _hpt(fault, share):
    original = saved(np.zeros(0))
    offset, index = index_of(original)
    del index["tree"]
    start = msgpack.packb(index | {"tree": ["list", 0]})[:-1]
    tree = _msgpack_list(msgpack.packb(fault), share)
    return excessive.with_packed_index(original[:offset], start + tree)


def _nested(depth, wrap=lambda inner: [inner]):
    return wrap(_nested(depth - 1, wrap)) if depth else 0


def _opcodes(fault, share):
    """Each makes a dict, which is the most that one can cost. None is the limit on opcodes."""
    most = limits.PICKLE_OPCODES.most
    if fault is None:
        return b"\x80\2(" + b"}" * most + b"l"
    return b"\x80\2(" + _filler(b"}", share, most - len(fault) - 1000)[0] + fault + b"l"


def _torch(fault, share):
    return excessive.pickled(_opcodes(fault, share), b"\0")


def _legacy_torch(fault, share):
    empty = torch_bytes(None, _use_new_zipfile_serialization=False)
    return b"".join(split_opcodes(empty, pickles=5)).replace(
        b"\x80\2N.", _opcodes(fault, share) + b"."
    )


def _view(shape):
    storage = b"(Vstorage\nctorch\nByteStorage\nV0\nVcpu\nI1\ntQ"
    layout = b"".join(map(spelled, (0, shape, (0,) * len(shape))))
    return b"ctorch._utils\n_rebuild_tensor\n(%b%btR" % (storage, layout)


def _safetensors(fault, share):
    entry = b'"%d":{"dtype":"U8","shape":[0],"data_offsets":[0,0]},'
    count = int(share * limits.TENSORS.most) - 1
    entries = b"".join(entry % number for number in range(count))
    return excessive.safetensors(b'{%b"x":{"dtype":"U8",%b}}' % (entries, fault))


def _ftz(fault, share):
    return excessive.ftz(b"[%b%b]" % (_filler(b"[],", share, _room(fault))[0], fault))


def _record(shape):
    fields = b'"size":0,"dtype":"u8","endian":"","indices":[],"compress_algo":""'
    return b'{"shape":%r,%b}' % (list(shape), fields)


def _gguf(fault, share):
    fields, tensor = fault
    strings, count = _filler(bytes(8), share, _room(b"") - 10_000)
    start = struct.pack("<Q1sIIQ", 1, b"a", 9, 8, count) + strings
    return excessive.gguf(bool(tensor), 1 + bool(fields), start + fields + tensor)


def _gguf_tensor(shape):
    return b"", excessive.shaped_gguf(shape)[24:]


def _flax(fault, share):
    return b"\x81\xa1a" + _msgpack_list(fault, share)


def _flax_array(shape):
    return msgpack.packb(msgpack.ExtType(1, msgpack.packb((shape, "uint8", b""))))


def _sized(number, content):
    """A field of protobuf, whose length takes five bytes."""
    length = bytes(len(content) >> 7 * at & 127 | 128 * (at < 4) for at in range(5))
    return bytes([number << 3 | 2]) + length + content


def _onnx(fault, share):
    """Empty nodes come first. None is the limit on fields."""
    most = limits.PROTOBUF_FIELDS.most
    count = most if fault is None else int(share * (most - len(fault)))
    return b"\x08\x09" + _sized(7, b"\x0a\0" * count + (fault or b"")) + _sized(8, b"")


_IN_PICKLES = {
    "PICKLE_OPCODES": lambda: None,
    "NESTING": lambda: spelled(_nested(64)),
    "REPEATED_VALUES": lambda: b"N" + b"2\x86" * 60,
    "REPEATED_NAMES": lambda: spelled({LONG_NAME: [None] * CHILDREN}),
    "COLLIDING_KEYS": lambda: spelled(dict.fromkeys(COLLIDING)),
    "KEY_DIGITS": lambda: spelled({10**4300: 0}),
}

#: The function, and the faults by the limit that each passes.
FORMATS = {
    "hpt": (
        _hpt,
        {
            "NESTING": lambda: _nested(64, lambda inner: ["list", [inner]]),
            "TENSORS": lambda: ["list", [["tensor", 0]] * MANY],
            "REPEATED_NAMES": lambda: ["dict", [LONG_NAME], [["list", [0] * CHILDREN]], None],
            "COLLIDING_KEYS": lambda: ["set", list(map(integer_node, COLLIDING))],
            "KEY_DIGITS": lambda: ["dict", [integer_node(10**4300)], [0], None],
        },
    ),
    "safetensors": (
        _safetensors,
        {
            "NESTING": lambda: b'"more":' + b"[" * 100_000,
            "RANK": lambda: b'"data_offsets":[0,1],"shape":%r' % list(HIGH),
            "TENSOR_BYTES": lambda: b'"data_offsets":[0,1],"shape":%r' % list(HUGE),
        },
    ),
    "torch": (
        _torch,
        _IN_PICKLES
        | {
            "TENSORS": lambda: _view((1,)) + pickle.DUP * MANY,
            "RANK": lambda: _view(HIGH),
            "TENSOR_BYTES": lambda: _view(HUGE),
            "VIEW_BYTES": lambda: _view((2**32,)),
        },
    ),
    "legacy torch": (_legacy_torch, _IN_PICKLES),
    "pickle": (lambda fault, share: _opcodes(fault, share) + pickle.STOP, _IN_PICKLES),
    "ftz": (
        _ftz,
        {
            "NESTING": lambda: b"[" * 64 + b"]" * 64,
            "RANK": lambda: _record(HIGH),
            "TENSOR_BYTES": lambda: _record(HUGE),
            "REPEATED_NAMES": lambda: b'{"%b":%r}' % (LONG_NAME.encode(), [0] * CHILDREN),
        },
    ),
    "gguf": (
        _gguf,
        {
            "NESTING": lambda: (struct.pack("<QI", 0, 9) + struct.pack("<IQ", 9, 1) * 100, b""),
            "RANK": lambda: _gguf_tensor(HIGH),
            "TENSOR_BYTES": lambda: _gguf_tensor(HUGE),
        },
    ),
    "flax": (
        _flax,
        {
            "NESTING": lambda: msgpack.packb(_nested(64)),
            "TENSORS": lambda: b"\xdd" + struct.pack(">I", MANY) + _flax_array((0,)) * MANY,
            "RANK": lambda: _flax_array(HIGH),
            "TENSOR_BYTES": lambda: _flax_array(HUGE),
        },
    ),
    "onnx": (
        _onnx,
        {
            "PROTOBUF_FIELDS": lambda: None,
            "TENSORS": lambda: b"\x2a\4\x08\0\x10\1" * MANY,
            "RANK": lambda: _sized(5, b"\x08\1" * 65),
        },
    ),
}
