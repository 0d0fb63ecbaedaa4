"""A pickle as inert data. Nothing that it names is imported or called, and nothing is hashed."""

import codecs
import pickletools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from hptio.formats.common.parts import Cursor
from hptio.runtime import limits
from hptio.runtime.text import printable

_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("UNICODE", "SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8"),
    *("SHORT_BINBYTES", "BINBYTES", "BINBYTES8"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TUPLE_LENGTHS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_OLD_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg", "torch.tensor": "torch._tensor"}
# Only the escapes that `repr` makes: the codec warns of others. Possessive, to keep no state.
_QUOTED = re.compile(rb"""(['"])((?:(?!\1)[^\\]|\\[\\'"nrtx])*+)\1\n""")


@dataclass(eq=False, slots=True, repr=False)
class Global:
    """A class or a function, by its dotted name."""

    name: str


@dataclass(eq=False, slots=True, repr=False)
class Call:
    """A call that was not made, and what was then to be done to its result."""

    name: str
    args: tuple[Any, ...] = ()
    state: Any = None
    #: What was appended or added; for a mapping, keys and values in turn.
    items: list[Any] = field(default_factory=list)


def _global(module: Any, name: Any) -> Global:
    if type(module) is not str or type(name) is not str:
        raise ValueError("a global's name is no string")
    module = _OLD_MODULES.get(module, module[:200]).replace("numpy.core.", "numpy._core.")
    return Global(printable(f"{module}.{name[:200]}"))


def _call(function: Any, args: Any) -> Call:
    if type(args) is not tuple:
        raise ValueError("the arguments of a call are no tuple")
    # Protocols 0 and 1 make every plain object through this helper.
    if isinstance(function, Global) and function.name == "copyreg._reconstructor":
        function, args = args[0], args[1:3]
    return Call(function.name if isinstance(function, Global) else "an object", args)


def _python2_string(text: str) -> str | bytes:
    data = text.encode("latin-1")
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


class _Machine:
    def __init__(self, persistent: Callable[[Any], Any]) -> None:
        self.stack: list[Any] = []
        self._below_marks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        self._persistent = persistent

    def _marked(self) -> list[Any]:
        items, self.stack = self.stack, self._below_marks.pop()
        return items

    def _top(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _extend(self, items: list[Any]) -> None:
        target = self.stack[-1]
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
                self._extend(self._marked())
            case "APPEND" | "SETITEM":
                self._extend(self._top(1 if opcode == "APPEND" else 2))
            case "BUILD":
                state = self.stack.pop()
                self.stack[-1].state = state
            case "POP" if self.stack:
                self.stack.pop()
            case "POP" | "POP_MARK":
                self._marked()
            case "PROTO" | "FRAME":
                pass
            case _:
                value = arg if opcode in _LITERALS else self._value(opcode, arg)
                self.stack.append(value)

    def _value(self, opcode: str, arg: Any) -> Any:
        match opcode:
            case "BINGET" | "LONG_BINGET" | "GET":
                return self._memo[arg]
            case "TUPLE":
                return tuple(self._marked())
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._top(_TUPLE_LENGTHS[opcode]))
            case "REDUCE" | "NEWOBJ":
                return _call(*self._top(2))
            case "BINPERSID" | "PERSID":
                return self._persistent(arg or self.stack.pop())
            case "EMPTY_LIST" | "LIST":
                return self._marked() if opcode == "LIST" else []
            case "EMPTY_DICT" | "EMPTY_SET":
                return Call(f"builtins.{opcode.removeprefix('EMPTY_').lower()}")
            case "DICT" | "FROZENSET":
                return Call(f"builtins.{opcode.lower()}", items=self._marked())
            case "GLOBAL":
                return _global(*arg)
            case "STACK_GLOBAL":
                return _global(*self._top(2))
            case "NEWOBJ_EX":
                return _call(*self._top(3)[:2])
            case "INST":
                return _call(_global(*arg), tuple(self._marked()))
            case "OBJ":
                cls, *args = self._marked()
                return _call(cls, tuple(args))
            case "EXT1" | "EXT2" | "EXT4":
                return Global(f"extension {arg}")
            case "STRING" | "BINSTRING" | "SHORT_BINSTRING":
                return _python2_string(arg)
            case "BYTEARRAY8":
                return bytes(arg)
            case "DUP":
                return self.stack[-1]
        return _CONSTANTS[opcode]


def _names(cursor: Cursor) -> tuple[str, str]:
    return cursor.readline()[:-1].decode(), cursor.readline()[:-1].decode()


def _quoted(cursor: Cursor) -> str:
    if not (quoted := _QUOTED.fullmatch(cursor.readline())):
        raise ValueError("a string is not as Python 2 wrote them")
    return codecs.decode(quoted[2], "unicode_escape")


# pickletools takes these for ASCII, which pickle does not.
_OWN_READERS = {"GLOBAL": _names, "INST": _names, "STRING": _quoted}
_OPCODES: dict[bytes, tuple[str, Any]] = {
    op.code.encode("latin-1"): (op.name, _OWN_READERS.get(op.name, op.arg and op.arg.reader))
    for op in pickletools.opcodes
}


def opcodes(cursor: Cursor) -> Iterator[tuple[str, Any]]:
    """The name and the argument of each, up to the end of the pickle."""
    for _ in range(limits.PICKLE_OPCODES.most):
        name, read = _OPCODES[cursor.read(1)]
        if name == "STOP":
            return
        yield name, read and read(cursor)
    raise limits.PICKLE_OPCODES.exceeded(cursor.source.name)


def _unexpected(identifier: Any) -> Any:
    raise ValueError("a storage stands outside the data")


def unpickle(cursor: Cursor, persistent: Callable[[Any], Any] = _unexpected) -> Any:
    """The next pickle, as plain values, lists, tuples, `Global`s and `Call`s."""
    machine = _Machine(persistent)
    for opcode, arg in opcodes(cursor):
        machine.step(opcode, arg)
    (value,) = machine.stack
    return value
