"""Writes zip archives that `torch.load(weights_only=True)` reads.

The pickle is put together from opcodes, because the pickle module would need torch's own objects.
"""

import pickle
import struct
from collections import Counter, OrderedDict
from collections.abc import Iterable
from typing import Any

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.in_memory import MemoryTensor
from hptio.checkpoint.selection import Selection
from hptio.checkpoint.tree import (
    DEVICE,
    STANDARD_CLASSES,
    Node,
    Path,
    Size,
    Tagged,
    class_name,
    dotted,
    maxlen_of,
    to_plain,
)
from hptio.errors import FormatError, warn
from hptio.formats.common.writing import Content, TensorStream, check_dtypes, refuse_metadata
from hptio.formats.containers.zip import ZipWriter
from hptio.formats.pickle.storages import DTYPES, STORAGE_CLASSES
from hptio.formats.pickle.unpickle import Opcodes
from hptio.runtime import limits
from hptio.runtime.workers import Workers
from hptio.storage.publish.sinks import Sink
from hptio.storage.source import BytesSource

_FOLDER = "archive/"
_LONGEST_INT_BYTES = 255
_CONSTANTS = {None: pickle.NONE, True: pickle.NEWTRUE, False: pickle.NEWFALSE}


def _global(name: str) -> bytes:
    module, _, name = name.rpartition(".")
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(items: Iterable[bytes]) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def _list(items: Iterable[bytes]) -> bytes:
    return pickle.EMPTY_LIST + pickle.MARK + b"".join(items) + pickle.APPENDS


def _call(name: str, *args: bytes) -> bytes:
    return _global(name) + _tuple(args) + pickle.REDUCE


def _str(text: str) -> bytes:
    encoded = text.encode("utf-8", "surrogatepass")
    return pickle.BINUNICODE + struct.pack("<I", len(encoded)) + encoded


def _int(number: int) -> bytes:
    if -(2**31) <= number < 2**31:
        return pickle.BININT + struct.pack("<i", number)
    encoded = number.to_bytes(number.bit_length() // 8 + 1, "little", signed=True)
    return pickle.LONG1 + bytes([len(encoded)]) + encoded


def _float(number: float) -> bytes:
    return pickle.BINFLOAT + struct.pack(">d", number)


def _refusal(path: Path, why: str) -> FormatError:
    return FormatError(f"torch cannot hold {dotted(path)!r} (.hpt can): {why}")


class _Pickler:
    """Turns a tree into pickle opcodes, and notes what it had to store as another type."""

    def __init__(self) -> None:
        #: Each tensor's number, which is both its storage's key and its place in the memo.
        self.tensors: dict[StoredTensor, int] = {}
        self.changed: list[str] = []
        #: Classes of the standard library that the safe loader does not know by itself.
        self.classes: set[str] = set()

    def dump(self, node: Node, path: Path) -> bytes:
        if isinstance(node, StoredTensor):
            return self._tensor(node, path)
        if isinstance(node, Tagged):
            return self._tagged(node, path)
        if isinstance(node, dict):
            return self._dict(node, path)
        if isinstance(node, list | tuple):
            items = [self.dump(item, (*path, index)) for index, item in enumerate(node)]
            if isinstance(node, Size):
                return _call(Size.TAG, _tuple(items))
            return _list(items) if isinstance(node, list) else _tuple(items)
        if isinstance(node, set | frozenset):
            if isinstance(node, frozenset):
                self._report(path, "a set")
            members = sorted(self.dump(key, path) for key in self._keys(node, path))
            return _call("builtins.set", _list(members))
        if isinstance(node, str):
            return _str(node)
        if isinstance(node, bytes):
            return _call("_codecs.encode", _str(node.decode("latin-1")), _str("latin1"))
        if isinstance(node, complex):
            return _call("builtins.complex", _float(node.real), _float(node.imag))
        if isinstance(node, float):
            return _float(node)
        if type(node) is not int:
            return _CONSTANTS[node]
        if node.bit_length() >= 8 * _LONGEST_INT_BYTES:
            raise _refusal(path, f"it is an integer of {node.bit_length()} bits")
        return _int(node)

    def _report(self, path: Path, stored_as: str) -> None:
        self.changed.append(f"{dotted(path)!r} as {stored_as}")

    def _instance(self, name: str, *args: bytes) -> bytes:
        self.classes.add(name)
        return _call(name, *args)

    def _standard(self, value: Any, path: Path) -> bytes:
        """Pickle a date, a time, a duration or a range as a call of its class."""
        if (name := class_name(type(value))) not in STANDARD_CLASSES:
            return self.dump(value, path)
        args = value.__reduce_ex__(4)[1]  # Earlier protocols drop the `fold` of a time.
        return self._instance(name, *(self._standard(arg, path) for arg in args))

    def _tagged(self, node: Tagged, path: Path) -> bytes:
        match node.kind:
            case "standard" if node.tag == DEVICE:
                return _call(DEVICE, *(self.dump(p, path) for p in node.value if p is not None))
            case "standard":
                return self._standard(to_plain(node), path)
            case "deque":
                parts = self.dump(node.value, path), self.dump(maxlen_of(node), path)
                return self._instance("collections.deque", *parts)
            case "record" if node.container_class:
                return self._instance(node.tag) + self.dump(node.value, path) + pickle.BUILD
            case "scalar":
                self._report(path, "a tensor")
                return self._tensor(MemoryTensor(to_plain(node), "numpy"), path)
            case "dtype" if f"torch.{node.value}" in DTYPES:
                if node.tag != "torch":
                    self._report(path, "a torch dtype")
                return _global(f"torch.{node.value}")
            case "dtype" | "path":
                self._report(path, "a string")
            case "enum":
                return self.dump(node.value[1], path)
            case "namedtuple":
                return self.dump(tuple(node.value.values()), path)
        return self.dump(node.value, path)

    def _key(self, node: Node, path: Path) -> Any:
        """Turn a key into a plain string, number or tuple."""
        if isinstance(node, tuple):
            return tuple(self._key(item, path) for item in node)
        if isinstance(node, Tagged) and node.kind == "enum":
            return self._key(node.value[1], path)
        if isinstance(node, Tagged) and node.kind == "scalar":
            key = to_plain(node).item()
            self._report((*path, key), "a Python number, in the key")
            return key
        if isinstance(node, Tagged | frozenset | list | dict | set):
            raise _refusal(path, "one of its keys is no string, number or tuple")
        return node

    def _keys(self, nodes: Iterable[Node], path: Path) -> list[Any]:
        keys = [self._key(node, path) for node in nodes]
        if len(set(keys)) < len(keys):
            raise _refusal(path, "two of its keys are equal without their classes")
        return keys

    def _dict(self, node: dict[Any, Node], path: Path) -> bytes:
        entries = b"".join(
            self.dump(key, path) + self.dump(value, (*path, key))
            for key, value in zip(self._keys(node, path), node.values(), strict=True)
        )
        fill = pickle.MARK + entries + pickle.SETITEMS
        if isinstance(node, Counter):
            return _call("collections.Counter", pickle.EMPTY_DICT + fill)
        if not isinstance(node, OrderedDict):
            return pickle.EMPTY_DICT + fill
        state = self.dump(vars(node), path) + pickle.BUILD if vars(node) else b""
        return _call("collections.OrderedDict") + fill + state

    def _tensor(self, tensor: StoredTensor, path: Path) -> bytes:
        if tensor in self.tensors:
            return pickle.LONG_BINGET + struct.pack("<I", self.tensors[tensor])
        number = self.tensors[tensor] = len(self.tensors)
        shape, dtype = tensor.shape, tensor.dtype
        if dtype.kind == "packed":
            if shape[-1] % 2:
                raise _refusal(path, f"{dtype} needs an even last axis")
            shape = (*shape[:-1], shape[-1] // 2)
        if dtype in STORAGE_CLASSES:
            version, cls, extra = 2, f"torch.{STORAGE_CLASSES[dtype]}", []
            length = tensor.nbytes // dtype.storage.itemsize
        else:
            version, cls, extra = 3, "torch.storage.UntypedStorage", [_global(f"torch.{dtype}")]
            length = tensor.nbytes
        storage = _tuple(
            [_str("storage"), _global(cls), _str(str(number)), _str("cpu"), _int(length)]
        )
        strides = Selection.everything(tuple(max(axis, 1) for axis in shape)).strides
        rebuilt = _call(
            f"torch._utils._rebuild_tensor_v{version}",
            storage + pickle.BINPERSID,
            _int(0),
            _tuple(map(_int, shape)),
            _tuple(map(_int, strides)),
            pickle.NEWFALSE,
            _call("collections.OrderedDict"),
            *extra,
        )
        return rebuilt + pickle.LONG_BINPUT + struct.pack("<I", number)


def _check_size(pickled: bytes) -> None:
    """Refuse a pickle that hptio's own reader would refuse as too large."""
    source = BytesSource(pickled)
    source.name = "the checkpoint (store large values as tensors)"
    limits.INDEX_BYTES.check(source.size, source.name)
    if source.size > limits.PICKLE_OPCODES.most:
        opcodes = Opcodes()  # Going through them raises at the limit.
        for _ in opcodes.read(opcodes.cursor(source)):
            pass


def write(content: Content, sink: Sink, workers: Workers) -> None:
    check_dtypes(content.root, set(DTYPES.values()), "torch")
    refuse_metadata(content, "torch")
    pickler = _Pickler()
    pickled = pickle.PROTO + b"\2" + pickler.dump(content.root, ()) + pickle.STOP
    _check_size(pickled)
    if pickler.changed:
        warn(f"torch's safe loader lacks some types; stored {', '.join(pickler.changed)}")
    if pickler.classes:
        classes = ", ".join(sorted(pickler.classes))
        warn(f"torch.load needs torch.serialization.safe_globals([{classes}]) for this file")
    archive, feed = ZipWriter(sink), TensorStream(pickler.tensors, workers)
    for name, data in {"data.pkl": pickled, "byteorder": b"little", "version": b"3\n"}.items():
        archive.add(_FOLDER + name, len(data), [data])
    for tensor, number in pickler.tensors.items():
        archive.add(f"{_FOLDER}data/{number}", tensor.nbytes, feed.take(tensor.nbytes))
    archive.finish()
