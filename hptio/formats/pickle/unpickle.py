"""Turns a pickle into inert values. Nothing that it names is imported, called or hashed.

A class or a function becomes a `Global`, and a call becomes a `Call`. Dicts and sets are `Call`s
too. A long string can stay in the file, as a `Blob`.
"""

import codecs
import pickletools
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from operator import length_hint
from typing import Any, Literal, TypeAlias

import numpy as np

from hptio.errors import FormatError
from hptio.formats.common.numpy_dtypes import BY_NAME, dtype_of
from hptio.formats.common.reading import UnreadableError, damage_error
from hptio.formats.common.sources import Cursor, DerivedSource
from hptio.formats.common.survey import Syntax, survey
from hptio.runtime import limits
from hptio.runtime.terminal import printable
from hptio.storage.prefetch import Extent
from hptio.storage.source import Source
from hptio.tensor import DType

_StringKind: TypeAlias = Literal["bytes", "text", "python 2"]

_BLOCK_BYTES = 256 << 10


def _python2_string(data: bytes) -> str | bytes:
    """Give a Python 2 string as text if it is UTF-8, and else as bytes."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def _decode_string(kind: _StringKind, data: bytes) -> str | bytes:
    if kind == "text":
        return data.decode("utf-8", "surrogatepass")
    return data if kind == "bytes" else _python2_string(data)


class _Latin1(DerivedSource):
    """Decodes bytes that protocols 1 and 2 stored as text: one character for each, in UTF-8."""

    def __init__(self, text: Source) -> None:
        self._source, self.name = text, text.name
        #: Where each block starts, in the text and in the bytes.
        self._stored, self._starts = [0], [0]
        while (at := self._stored[-1]) < text.size:
            block = np.frombuffer(text.read(at, _BLOCK_BYTES), np.uint8)
            if block[-1] >= 0xC0 and len(block) > 1:  # The first half of a character.
                block = block[:-1]
            self._stored.append(at + len(block))
            self._starts.append(self._starts[-1] + int(np.count_nonzero(block >> 6 != 2)))
        self.size = self._starts[-1]

    def _read_some(self, offset: int, out: memoryview) -> int:
        number = bisect_right(self._starts, offset) - 1
        start, end = self._stored[number : number + 2]
        try:
            block = self._source.read(start, end - start).decode().encode("latin-1")
        except UnicodeError as error:
            raise damage_error(
                self.name, "an array's bytes are stored as text that is not Latin-1"
            ) from error
        part = block[offset - self._starts[number] :][: len(out)]
        out[: len(part)] = part
        return len(part)

    def extents(self, offset: int, size: int) -> tuple[Extent, ...]:
        return ()


@dataclass(eq=False, repr=False)
class Blob:
    """A long string or bytes value, which stays in the file until it is read."""

    kind: _StringKind
    stored: Source

    @cached_property
    def data(self) -> Source:
        """Its bytes, for use as the content of an array."""
        return _Latin1(self.stored) if self.kind == "text" else self.stored

    @cached_property
    def value(self) -> str | bytes:
        return _decode_string(self.kind, self.stored.read(0, self.stored.size))


# Only the escapes that `repr` makes: the codec warns of others. Possessive, to keep no state.
_QUOTED = re.compile(rb"""(['"])((?:(?!\1)[^\\]|\\[\\'"nrtx])*+)\1\n""")
_LEAST_BLOB_BYTES = 1024
# For each opcode of a string: the width of its length, and the kind of string.
_STRINGS: dict[str, tuple[int, _StringKind]] = {
    "SHORT_BINSTRING": (1, "python 2"),
    "BINSTRING": (4, "python 2"),
    "SHORT_BINUNICODE": (1, "text"),
    "BINUNICODE": (4, "text"),
    "BINUNICODE8": (8, "text"),
    "SHORT_BINBYTES": (1, "bytes"),
    "BINBYTES": (4, "bytes"),
    "BINBYTES8": (8, "bytes"),
    "BYTEARRAY8": (8, "bytes"),
}


def _read_global(cursor: Cursor) -> tuple[str, str]:
    return cursor.readline()[:-1].decode(), cursor.readline()[:-1].decode()


def _read_quoted(cursor: Cursor) -> str | bytes:
    if not (quoted := _QUOTED.fullmatch(cursor.readline())):
        raise ValueError("expected a quoted string, as Python 2 wrote them")
    return _python2_string(codecs.decode(quoted[2], "unicode_escape").encode("latin-1"))


def _read_string(width: int, kind: _StringKind, blobs: bool, cursor: Cursor) -> str | bytes | Blob:
    size = int.from_bytes(cursor.read(width), "little")
    if blobs and size >= _LEAST_BLOB_BYTES:
        return Blob(kind, cursor.skip(size))
    return _decode_string(kind, cursor.read(size))


def _opcode_table(blobs: bool) -> dict[bytes, tuple[str, Any]]:
    """Map each opcode's byte to its name, and to the function that reads its argument."""
    # pickletools takes the first three for ASCII, which pickle does not.
    own: dict[str, Callable[[Cursor], Any]] = {
        "GLOBAL": _read_global,
        "INST": _read_global,
        "STRING": _read_quoted,
    }
    own |= {name: partial(_read_string, *form, blobs) for name, form in _STRINGS.items()}
    return {
        op.code.encode("latin-1"): (op.name, own.get(op.name, op.arg and op.arg.reader))
        for op in pickletools.opcodes
    }


_OPCODES = {blobs: _opcode_table(blobs) for blobs in (False, True)}


class Opcodes:
    """Reads the pickles of one file, which share the limit on opcodes."""

    def __init__(self, *, blobs: bool = False) -> None:
        """With `blobs`, a long string is not read, and is no part of the index."""
        self._opcode_table = _OPCODES[blobs]
        self._allowed = iter(range(limits.PICKLE_OPCODES.most))

    def cursor(self, source: Source, syntax: Syntax = "pickle", whole: bytes = b"") -> Cursor:
        """Make a cursor that surveys a long pickle. `whole` is the source's bytes, if read."""
        used = limits.PICKLE_OPCODES.most - length_hint(self._allowed)
        if whole:
            survey(syntax, whole, source.name, used)
        return Cursor(source, whole, partial(survey, syntax, source, source.name, used))

    def read(self, cursor: Cursor) -> Iterator[tuple[str, Any]]:
        """Yield the name and the argument of each opcode, up to the end of the next pickle."""
        table = self._opcode_table
        for _ in self._allowed:
            name, read = table[cursor.read(1)]
            if name == "STOP":
                return
            yield name, read and read(cursor)
        raise limits.PICKLE_OPCODES.exceeded(cursor.source.name)


_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("UNICODE", "SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8"),
    *("SHORT_BINBYTES", "BINBYTES", "BINBYTES8", "BYTEARRAY8"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TUPLE_LENGTHS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_OLD_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg", "torch.tensor": "torch._tensor"}


@dataclass(eq=False, slots=True, repr=False)
class Global:
    """A class or a function, by its dotted name."""

    name: str


@dataclass(eq=False, slots=True, repr=False)
class Call:
    """A call that was recorded and not made, with the state and items given to its result."""

    name: str
    args: tuple[Any, ...] = ()
    state: Any = None
    #: What was appended or added to the result. For a mapping, keys and values alternate.
    items: list[Any] = field(default_factory=list)
    #: Whether it is sure to make an instance of the class that it names.
    is_new: bool = False
    #: Whether `items` were set by key.
    is_keyed: bool = False


def _global(module: Any, name: Any, where: str) -> Global:
    if type(module) is not str or type(name) is not str:
        raise ValueError("expected strings for the module and the name of a global")
    if module.endswith("joblib.numpy_pickle"):
        raise FormatError(
            f"{where} was written by joblib, whose arrays lie outside the pickle; load it with "
            "joblib.load, and save it again"
        )
    module = _OLD_MODULES.get(module, module[:200]).replace("numpy.core.", "numpy._core.")
    return Global(printable(f"{module}.{name[:200]}"))


def _call(function: Any, args: Any, is_new: bool = True) -> Call:
    if type(args) is not tuple:
        raise ValueError(f"expected a tuple of arguments, found {type(args).__name__}")
    name = function.name if isinstance(function, Global) else "an object"
    if name != "copyreg._reconstructor":
        return Call(name, args, is_new=is_new)
    # Protocols 0 and 1 make every plain object through this helper.
    name = args[0].name if isinstance(args[0], Global) else "an object"
    content = args[2] if len(args) > 2 else None
    if isinstance(content, Call):
        return Call(name, items=content.items, is_new=True, is_keyed=content.is_keyed)
    if type(content) is list:
        return Call(name, items=content, is_new=True)
    if content is None:
        return Call(name, is_new=True)
    return Call(name, content if type(content) is tuple else (content,), is_new=True)


class _Machine:
    """Pickle's stack machine. `persistent` resolves persistent identifiers, which name storages."""

    def __init__(self, persistent: Callable[[Any], Any], where: str) -> None:
        self.stack: list[Any] = []
        self._below_marks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        self._persistent, self._where = persistent, where

    def _pop_to_mark(self) -> list[Any]:
        items, self.stack = self.stack, self._below_marks.pop()
        return items

    def _pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _extend(self, items: list[Any], opcode: str) -> None:
        target = self.stack[-1]
        if opcode.startswith("SETITEM"):
            target.is_keyed = True
        (target if type(target) is list else target.items).extend(items)

    def step(self, opcode: str, arg: Any) -> None:
        match opcode:
            case "BINPUT" | "LONG_BINPUT" | "PUT":
                if not 0 <= arg < 2**32:
                    raise ValueError("a memo index is out of range")
                self._memo[arg] = self.stack[-1]
            case "MEMOIZE":
                self._memo[len(self._memo)] = self.stack[-1]
            case "MARK":
                self._below_marks.append(self.stack)
                self.stack = []
            case "APPENDS" | "SETITEMS" | "ADDITEMS":
                self._extend(self._pop_to_mark(), opcode)
            case "APPEND" | "SETITEM":
                self._extend(self._pop(1 if opcode == "APPEND" else 2), opcode)
            case "BUILD":
                state = self.stack.pop()
                self.stack[-1].state = state
            case "POP" if self.stack:
                self.stack.pop()
            case "POP" | "POP_MARK":
                self._pop_to_mark()
            case "NEXT_BUFFER":
                raise FormatError(
                    f"{self._where} is a pickle whose arrays were stored apart from it"
                )
            case "PROTO" | "FRAME":
                pass
            case _:
                value = arg if opcode in _LITERALS else self._value(opcode, arg)
                self.stack.append(value)

    def _value(self, opcode: str, arg: Any) -> Any:
        """Give the value that an opcode pushes."""
        match opcode:
            case "BINGET" | "LONG_BINGET" | "GET":
                return self._memo[arg]
            case "TUPLE":
                return tuple(self._pop_to_mark())
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._pop(_TUPLE_LENGTHS[opcode]))
            case "REDUCE" | "NEWOBJ":
                function, args = self._pop(2)
                return _call(function, args, opcode == "NEWOBJ")
            case "BINPERSID" | "PERSID":
                return self._persistent(arg or self.stack.pop())
            case "EMPTY_LIST" | "LIST":
                return self._pop_to_mark() if opcode == "LIST" else []
            case "EMPTY_DICT" | "EMPTY_SET":
                return Call(f"builtins.{opcode.removeprefix('EMPTY_').lower()}")
            case "DICT" | "FROZENSET":
                return Call(
                    f"builtins.{opcode.lower()}",
                    items=self._pop_to_mark(),
                    is_keyed=opcode == "DICT",
                )
            case "GLOBAL":
                return _global(arg[0], arg[1], self._where)
            case "STACK_GLOBAL":
                module, name = self._pop(2)
                return _global(module, name, self._where)
            case "NEWOBJ_EX":
                cls, args, keywords = self._pop(3)
                call = _call(cls, args)
                call.state = keywords
                return call
            case "INST":
                return _call(_global(arg[0], arg[1], self._where), tuple(self._pop_to_mark()))
            case "OBJ":
                cls, *args = self._pop_to_mark()
                return _call(cls, tuple(args))
            case "EXT1" | "EXT2" | "EXT4":
                return Global(f"extension {arg}")
            case "DUP":
                return self.stack[-1]
        return _CONSTANTS[opcode]


def _refuse_persistent_id(identifier: Any) -> Any:
    raise ValueError("a storage is named outside the data")


def unpickle(
    cursor: Cursor, opcodes: Opcodes, persistent: Callable[[Any], Any] = _refuse_persistent_id
) -> Any:
    """Read the next pickle, as plain values, lists, tuples, `Blob`s, `Global`s and `Call`s."""
    machine = _Machine(persistent, cursor.source.name)
    for opcode, arg in opcodes.read(cursor):
        machine.step(opcode, arg)
    (value,) = machine.stack
    return value


_DICTS = ("builtins.dict", "collections.OrderedDict")


def name_of(value: Any) -> str:
    """Give the dotted name of a global or a call, or the type name of any other value."""
    return value.name if isinstance(value, Global | Call) else type(value).__name__


def pairs_of(call: Call) -> list[tuple[Any, Any]]:
    """Give the keys and values that were set on a call's result."""
    return list(zip(call.items[::2], call.items[1::2], strict=True))


def fields_of(state: Any) -> dict[str, Any] | None:
    """Give the attributes in an object's pickled state, or None if it holds anything else.

    The state is a dict with names for keys, or a pair of them if the class has slots.
    """
    is_pair = type(state) is tuple and len(state) == 2 and state[1] is not None
    pairs: list[Any] = []
    for part in state[state[0] is None :] if is_pair else [state]:
        if not isinstance(part, Call) or part.name not in _DICTS:
            return None
        if part.args and type(part.args[0]) is not list:
            return None
        # Python 2 gave an OrderedDict its items as a list.
        pairs += (part.args[0] if part.args else []) + pairs_of(part)
    return dict(pairs) if all(type(name) is str for name, _ in pairs) else None


def bytes_literal(value: Any) -> tuple[bytes | str | Blob, str]:
    """Give the literal that stands for a bytes value, and the encoding to use if it is text.

    Before protocol 3, bytes are pickled as a call. In Python 2 they were strings.
    """
    if isinstance(value, Call) and value.name in ("builtins.bytes", "builtins.bytearray"):
        if len(value.args) < 2:
            return bytes_literal(value.args[0] if value.args else b"")
        value = Call("_codecs.encode", value.args)
    if isinstance(value, Call) and value.name == "_codecs.encode":
        text, encoding = value.args
        if encoding in ("latin1", "latin-1") and isinstance(text, str | Blob):
            return text, "latin-1"
    if type(value) not in (bytes, str, Blob):
        raise UnreadableError(name_of(value))
    return value, "utf-8"


def bytes_in(value: Any) -> bytes:
    """Give the bytes of a short bytes value, however it was pickled."""
    content, encoding = bytes_literal(value)
    if isinstance(content, Blob):
        raise ValueError(f"expected a few bytes, found {content.stored.size:,}")
    return content.encode(encoding) if isinstance(content, str) else content


def dtype_code(value: Any) -> str:
    """Give a pickled dtype's code, such as `f4`, or the name of its class in ml_dtypes."""
    is_dtype = isinstance(value, Call) and value.name == "numpy.dtype" and value.args
    code = value.args[0] if is_dtype else None
    return code[:8] if type(code) is str else name_of(code)


def numpy_dtype(value: Any) -> tuple[DType, bool]:
    """Give a pickled NumPy dtype as a `DType`, and whether it is big-endian."""
    if not isinstance(value, Call) or value.name != "numpy.dtype":
        raise ValueError("a NumPy value has no dtype")
    code = dtype_code(value)
    if (dtype := dtype_of(code) or BY_NAME.get(code.rpartition(".")[2])) is None:
        raise UnreadableError(f"NumPy data of the dtype {code!r}")
    return dtype, value.state[1] == ">"
