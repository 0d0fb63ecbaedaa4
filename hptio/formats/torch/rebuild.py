"""An inert pickle as a tree. Only the calls listed here mean anything; the rest are left out."""

import importlib.util
import pathlib
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.derived import MemoryTensor
from hptio.checkpoint.selection import Selection
from hptio.checkpoint.tree import DEFAULT_FACTORIES, Node, Path, Tagged, dotted, tensors_of
from hptio.errors import FormatError, warn
from hptio.formats.common.bounds import check_keys, check_tree
from hptio.formats.torch.spelling import UnknownError, bytes_in, name_of, numpy_dtype, pairs_of
from hptio.formats.torch.storages import DTYPES, Storage, Storages, check_pickled_shape
from hptio.formats.torch.unpickle import Call, Global
from hptio.runtime import limits

_MOST_LISTED = 100
# A string, bytes or an integer counts as one more value for each so many bytes.
_VALUE_BYTES = 16
_MAPPINGS: dict[str, type] = {
    "builtins.dict": dict,
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": Counter,
    "collections.defaultdict": defaultdict,
}
_FACTORIES = {f"{cls.__module__}.{name}": cls for name, cls in DEFAULT_FACTORIES.items() if cls} | {
    "builtins.long": int,
    "builtins.unicode": str,
}
_PATHS = {
    "PosixPath": "local",
    "PurePosixPath": "posix",
    "WindowsPath": "windows",
    "PureWindowsPath": "windows",
}


class _Built(NamedTuple):
    #: Kept so that no other takes its identity.
    value: Any
    node: Node
    cost: int
    #: The first thing that was left out of it.
    lacking: str | None


class _Builder:
    def __init__(self, storages: Storages, where: str, pickle_bytes: int) -> None:
        self.left_out: list[tuple[Path, str]] = []
        self._storages, self._where = storages, where
        # No pickle spells out more values than it has bytes.
        self._repeated = -pickle_bytes
        self._arrays: dict[Call, StoredTensor] = {}
        #: By identity and depth.
        self._built: dict[tuple[int, int], _Built] = {}

    def _spend(self, values: int) -> None:
        self._repeated += values
        limits.REPEATED_VALUES.check(self._repeated, self._where)

    def node(self, value: Any, path: Path) -> Node:
        """Raises `UnknownError`."""
        limits.NESTING.check(len(path), self._where)
        self._spend(1)
        if isinstance(value, str | bytes):
            self._spend(len(value) // _VALUE_BYTES)
        elif isinstance(value, int):
            self._spend(value.bit_length() // 8 // _VALUE_BYTES)
        elif isinstance(value, list | tuple | Call):
            return self._once(value, path)
        elif isinstance(value, Global) and value.name in DTYPES:
            form = "torch" if importlib.util.find_spec("torch") else "hptio"
            return Tagged("dtype", form, DTYPES[value.name].value)
        elif isinstance(value, Global | Storage):
            raise UnknownError(name_of(value))
        return value

    def _once(self, value: list[Any] | tuple[Any, ...] | Call, path: Path) -> Node:
        """A repeat is charged in full without being built again, so a limit is met at once."""
        if built := self._built.get(key := (id(value), len(path))):
            self._spend(built.cost)
            if built.lacking is not None:
                self.left_out.append(((*path, "*"), built.lacking))
            return built.node
        spent, reported = self._repeated, len(self.left_out)
        if isinstance(value, Call):
            node = self._call(value, path)
        else:
            node = type(value)([self._item(item, (*path, at)) for at, item in enumerate(value)])
        cost = 0 if isinstance(node, StoredTensor) else self._repeated - spent
        lacking = self.left_out[reported][1] if len(self.left_out) > reported else None
        self._built[key] = _Built(value, node, cost, lacking)
        return node

    def _item(self, value: Any, path: Path) -> Node:
        """None holds the place of what is left out, so that later items keep their numbers."""
        try:
            return self.node(value, path)
        except UnknownError as unknown:
            self.left_out.append((path, str(unknown)))
            return None

    def _key(self, value: Any, path: Path) -> Node:
        reported = len(self.left_out)
        key = self.node(value, (*path, "<key>"))
        if type(key) is not str and (tensors_of(key) or len(self.left_out) > reported):
            del self.left_out[reported:]
            raise UnknownError("a key that is no plain value")
        return key

    def _entries(self, pairs: Iterable[Any], path: Path) -> list[tuple[Node, Node]]:
        entries = []
        for key, value in pairs:
            inner = (*path, "<key>")
            try:
                key = self._key(key, path)
                inner = (*path, key)
                entries.append((key, self.node(value, inner)))
            except UnknownError as unknown:
                self.left_out.append((inner, str(unknown)))
        check_keys([key for key, _ in entries], self._where)
        return entries

    def _call(self, call: Call, path: Path) -> Node:
        if call.name in _MAPPINGS:
            return self._mapping(call, path)
        if call.name in _REBUILDERS:
            return _REBUILDERS[call.name](self, call, path)
        if call.name.startswith("pathlib.") and call.name.rpartition(".")[2] in _PATHS:
            form = _PATHS[call.name.rpartition(".")[2]]
            cls = pathlib.PureWindowsPath if form == "windows" else pathlib.PurePosixPath
            return Tagged("path", form, str(cls(*self.node(call.args, path))))
        raise UnknownError(call.name)

    def _mapping(self, call: Call, path: Path) -> Node:
        cls, pairs = _MAPPINGS[call.name], pairs_of(call)
        result = cls()
        if cls is defaultdict:
            result.default_factory = _FACTORIES.get(name_of(call.args[0])) if call.args else None
        elif call.args:
            (initial,) = call.args
            pairs = (pairs_of(initial) if isinstance(initial, Call) else list(initial)) + pairs
        for key, value in self._entries(pairs, path):
            result[key] = value
        for name, value in pairs_of(call.state) if call.state else ():
            self._spend(1)
            if cls is OrderedDict and name == "_metadata":
                result._metadata = self._item(value, (*path, name))
                if tensors_of(result._metadata):
                    del result._metadata
                    self.left_out.append(((*path, name), "an attribute that holds tensors"))
            else:
                self.left_out.append(((*path, self._key(name, path)), "an attribute"))
        return result

    def _set(self, call: Call, path: Path) -> Node:
        members = [*(call.args[0] if call.args else ()), *call.items]
        entries = self._entries(((member, None) for member in members), path)
        return (set if call.name == "builtins.set" else frozenset)(key for key, _ in entries)

    def _complex(self, call: Call, path: Path) -> Node:
        real, imaginary = call.args
        return complex(real, imaginary)

    def _binary(self, call: Call, path: Path) -> Node:
        return self.node(bytes_in(call), path)

    def _size(self, call: Call, path: Path) -> Node:
        return self._integers(call.args[0], path)

    def _integers(self, value: Any, path: Path) -> tuple[int, ...]:
        # A tensor can be iterated too, which would read it.
        items = self.node(value, path)
        if not isinstance(items, list | tuple) or set(map(type, items)) - {int}:
            raise ValueError("a size or an order of axes is no list of integers")
        return tuple(items)

    def _tensor(self, call: Call, path: Path) -> Node:
        storage, offset, shape, strides, *rest = call.args[:8]
        if not isinstance(storage, Storage):
            raise UnknownError(f"a tensor over {name_of(storage)}")
        dtype, rest = storage.dtype, rest[2:]  # Past requires_grad and the backward hooks.
        if call.name.endswith("v3"):
            if (name := name_of(rest.pop(0))) not in DTYPES:
                raise UnknownError(f"a tensor of {name}")
            dtype = DTYPES[name]
        flags = self.node(rest[0], (*path, "flags")) if rest and rest[0] is not None else {}
        if flags.keys() - {"conj", "neg"}:
            raise UnknownError("a tensor with unknown flags")
        shape, strides = (
            self._size(axes, path) if isinstance(axes, Call) else tuple(axes)
            for axes in (shape, strides)
        )
        # torch looks only at whether a flag is there.
        layout = Selection(offset, shape, strides)
        return self._storages.tensor(storage, dtype, layout, "conj" in flags, "neg" in flags)

    def _wrapped(self, inner: Any, state: Any, path: Path) -> Node:
        if _REBUILDERS.get(name_of(inner)) is not _Builder._tensor:
            raise UnknownError(name_of(inner))
        tensor = self._tensor(inner, path)
        if state is not None and not (isinstance(state, Call) and not state.items):
            self.left_out.append((path, "only the attributes of the tensor"))
        return tensor

    def _parameter(self, call: Call, path: Path) -> Node:
        with_state = call.name.endswith("with_state")
        return self._wrapped(call.args[0], call.args[3] if with_state else None, path)

    def _subclass(self, call: Call, path: Path) -> Node:
        function, cls, args, state = call.args
        tensor = self._wrapped(Call(name_of(function), args), state, path)
        if name_of(cls) != "torch.Tensor":
            self.left_out.append((path, f"only the class {name_of(cls)} of the tensor"))
        return tensor

    def _from_device(self, call: Call, path: Path) -> Node:
        """Devices without storages save a copy, in the nearest dtype that the copy can have."""
        data, dtype = self.node(call.args[0], (*path, "data")), name_of(call.args[1])
        if not isinstance(data, StoredTensor) or data.dtype is not DTYPES.get(dtype):
            raise UnknownError(f"a tensor that is yet to be cast to {dtype}")
        data.framework = "torch"
        return data

    def _numpy_scalar(self, call: Call, path: Path) -> Node:
        dtype, stored = numpy_dtype(call.args[0])
        scalar = np.frombuffer(bytes_in(call.args[1]), stored).reshape(())
        little = scalar if stored.isnative else scalar.byteswap()
        return Tagged("scalar", dtype.value, little.tobytes())

    def _numpy_type(self, call: Call, path: Path) -> Node:
        dtype, stored = numpy_dtype(call)
        if not stored.isnative:
            raise UnknownError("a big-endian dtype")
        return Tagged("dtype", "numpy", dtype.value)

    def _numpy_array(self, call: Call, path: Path) -> Node:
        if call in self._arrays:
            return self._arrays[call]
        if call.name.endswith("_frombuffer"):
            data, dtype, shape, order, *axes = call.args[:5]
        elif name_of(call.args[0]) == "numpy.ndarray":
            shape, dtype, fortran_order, data = call.state[-4:]
            order, axes = "F" if fortran_order else "C", []
        else:
            raise UnknownError(name_of(call.args[0]))
        _, stored = numpy_dtype(dtype)
        check_pickled_shape(shape, self._where)
        array = np.frombuffer(bytes_in(data), stored)
        self._spend(array.nbytes // _VALUE_BYTES)
        if order == "K":
            array = array.reshape(shape).transpose(self._integers(axes[0], path))
        else:
            array = array.reshape(shape, order="F" if order == "F" else "C")
        tensor = self._arrays[call] = MemoryTensor(array, "numpy")
        return tensor


_REBUILDERS: dict[str, Callable[[_Builder, Call, Path], Node]] = {
    "_codecs.encode": _Builder._binary,
    "builtins.bytearray": _Builder._binary,
    "builtins.bytes": _Builder._binary,
    "builtins.complex": _Builder._complex,
    "builtins.frozenset": _Builder._set,
    "builtins.set": _Builder._set,
    "numpy._core.multiarray._reconstruct": _Builder._numpy_array,
    "numpy._core.multiarray.scalar": _Builder._numpy_scalar,
    "numpy._core.numeric._frombuffer": _Builder._numpy_array,
    "numpy.dtype": _Builder._numpy_type,
    "torch.Size": _Builder._size,
    "torch._tensor._rebuild_from_type": _Builder._subclass,
    "torch._tensor._rebuild_from_type_v2": _Builder._subclass,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _Builder._from_device,
    "torch._utils._rebuild_device_tensor_from_numpy": _Builder._from_device,
    "torch._utils._rebuild_parameter": _Builder._parameter,
    "torch._utils._rebuild_parameter_with_state": _Builder._parameter,
    "torch._utils._rebuild_tensor": _Builder._tensor,
    "torch._utils._rebuild_tensor_v2": _Builder._tensor,
    "torch._utils._rebuild_tensor_v3": _Builder._tensor,
    "torch.nn.parameter.Parameter": _Builder._parameter,
}


def rebuild(pickled: Any, storages: Storages, where: str, pickle_bytes: int) -> Node:
    builder = _Builder(storages, where, pickle_bytes)
    try:
        root = builder.node(pickled, ())
    except UnknownError as unknown:
        raise FormatError(
            f"{where} holds one object ({unknown}), which only its own code can rebuild; "
            "save a state_dict() of dense tensors instead"
        ) from None
    check_tree(root, where)
    if builder.left_out:
        listed = [f"{dotted(at)!r:.200} ({what})" for at, what in builder.left_out[:_MOST_LISTED]]
        if more := len(builder.left_out) - len(listed):
            listed.append(f"and {more:,} more")
        warn(f"{where}: hptio runs no code from a file; left out: {', '.join(listed)}")
    return root
