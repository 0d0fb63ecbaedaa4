"""The initialisers of every graph in a model, and the constants that can be weights."""

import math
import re

import numpy as np

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.derived import MemoryTensor
from hptio.errors import FormatError
from hptio.formats.common.damage import cut_short, parsing
from hptio.formats.common.external import CheckpointWithExternalData
from hptio.formats.common.omissions import Omissions
from hptio.formats.common.options import ReadOptions
from hptio.formats.onnx.tensors import Tensors, UnreadableError, library, parsed
from hptio.formats.onnx.wire import Field, Wire
from hptio.runtime import limits
from hptio.storage.source import Source

# protobuf has no magic. A model starts with its IR version, and its producer or a later field.
_START = re.compile(rb"\x08[\1-\x1f](\x12(\0|[\1-\x7f][ -~])|[\x1a\x22\x28\x32\x3a\x42])")

# The numbers of fields, from onnx.proto.
_GRAPH, _OPSET, _METADATA, _TRAINING, _FUNCTION = 7, 8, 14, 20, 25
_NODE, _INITIALISER, _SPARSE_INITIALISER, _FUNCTION_NODE = 1, 5, 15, 7
_OUTPUT, _ATTRIBUTE, _DOMAIN = 2, 5, 7
_FLOATS = 7
_TENSORS, _GRAPHS, _SPARSE_TENSORS = (5, 10), (6, 11), (22, 23)
_VALUES, _INDICES, _DIMS = 1, 2, 3


class _Weights:
    def __init__(self, wire: Wire) -> None:
        self._wire, self._where = wire, wire.source.name
        self.tensors, self.omissions = Tensors(wire), Omissions()
        self.found: dict[str, StoredTensor] = {}

    def _key(self, name: str) -> str:
        """Graphs side by side may use the same names."""
        return f"{name}#{len(self.found)}" if name in self.found else name

    def _add(self, name: str, tensor: StoredTensor) -> None:
        if self.found.setdefault(name := self._key(name), tensor) is not tensor:
            raise ValueError(f"the name {name!r:.200} is used twice")
        limits.TENSORS.check(len(self.found), self._where)

    def _dense(self, message: Field, name: str | None = None, *, constant: bool = False) -> None:
        header, values = self.tensors.header(message)
        if type(name := header.name if name is None else name) is not str:
            raise ValueError("a name is no text")
        # Every exporter makes constants of shapes, axes and factors, and some of the weights too.
        of_the_graph = header.INT32, header.INT64, header.BOOL, header.STRING
        if constant and (header.data_type in of_the_graph or math.prod(header.dims[:64]) <= 1):
            return
        try:
            self._add(name, self.tensors.tensor(self._key(name), header, values))
        except UnreadableError as why:
            self.omissions.add(
                (name,), str(why), weights=header.data_type != header.STRING, data=True
            )

    def _sparse(self, message: Field, name: str | None = None) -> None:
        fields = list(self._wire.inside(message))
        parts = {field.number: field for field in fields}
        name = name or str(self.tensors.header(parts[_VALUES])[0].name)
        self._dense(parts[_INDICES], f"{name}.indices")
        self._dense(parts[_VALUES], f"{name}.values")
        dims = b"".join(self._wire.read(f.tag, f.end) for f in fields if f.number == _DIMS)
        size = parsed(library().SparseTensorProto, dims).dims
        self._add(f"{name}.size", MemoryTensor(np.array(size, np.int64), None))

    def graph(self, message: Field, depth: int = 0) -> None:
        limits.NESTING.check(depth, self._where)
        for field in self._wire.inside(message):
            if field.number == _INITIALISER:
                self._dense(field)
            elif field.number == _SPARSE_INITIALISER:
                self._sparse(field)
            elif field.number == _NODE:
                self.node(field, depth)

    def node(self, message: Field, depth: int = 0) -> None:
        wire, fields = self._wire, list(self._wire.inside(message))
        if not (attributes := [field for field in fields if field.number == _ATTRIBUTE]):
            return
        name = next((wire.text(field) for field in fields if field.number == _OUTPUT), "")
        is_classical = any(f.number == _DOMAIN and wire.text(f) == "ai.onnx.ml" for f in fields)
        for attribute in attributes:
            has_floats = False
            for field in wire.inside(attribute):
                has_floats |= field.number == _FLOATS
                if field.number in _TENSORS:
                    self._dense(field, name, constant=True)
                elif field.number in _SPARSE_TENSORS:
                    self._sparse(field, name)
                elif field.number in _GRAPHS:
                    self.graph(field, depth + 1)
            if has_floats and is_classical and (name,) not in self.omissions.weights:
                self.omissions.add((name,), "the parameters of an ai.onnx.ml node", weights=True)


def recognises(source: Source, head: bytes) -> bool:
    return bool(_START.match(head))


def read(source: Source, options: ReadOptions) -> Checkpoint:
    wire, metadata = Wire(source), {}
    weights = _Weights(wire)
    with parsing(source.name, "its protobuf"):
        fields = list(wire.fields(0, source.size))
        numbers = {field.number for field in fields}
        # Opsets follow the graph. Models before IR version 3 have none.
        if _GRAPH not in numbers or (_OPSET not in numbers and source.read(1, 1) >= b"\3"):
            raise cut_short(source, "an ONNX graph and its opsets")
        for field in fields:
            if field.number == _GRAPH:
                weights.graph(field)
            elif field.number == _METADATA:
                entry = {part.number: wire.text(part) for part in wire.inside(field)}
                metadata[entry.get(1, "")] = entry.get(2, "")
            elif field.number in (_TRAINING, _FUNCTION):
                for part in wire.inside(field):
                    if field.number == _TRAINING and part.number in (1, 2):
                        weights.graph(part)
                    elif field.number == _FUNCTION and part.number == _FUNCTION_NODE:
                        weights.node(part)
    if not (weights.found or weights.omissions.weights):
        raise FormatError(f"{source.name} is an ONNX graph without weights")
    checkpoint = CheckpointWithExternalData(
        weights.found,
        format="onnx",
        name=source.name,
        metadata=metadata,
        stored_bytes=source.size,
        flat=True,
        close=source.close,
    )
    weights.omissions.noted_in(checkpoint)
    checkpoint.external = list(weights.tensors.external.values())
    return checkpoint
