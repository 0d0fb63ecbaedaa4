"""A pickle as inert data. Nothing that it names is imported or called, and nothing is hashed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from hptio.errors import FormatError
from hptio.formats.common.parts import Cursor
from hptio.formats.pickle.opcodes import Opcodes
from hptio.runtime.text import printable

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
    """A call that was not made, and what was then to be done to its result."""

    name: str
    args: tuple[Any, ...] = ()
    state: Any = None
    #: What was appended or added; for a mapping, keys and values in turn.
    items: list[Any] = field(default_factory=list)
    #: Whether it is sure to make an instance of the class that it names.
    is_new: bool = False
    is_keyed: bool = False


def _global(module: Any, name: Any, where: str) -> Global:
    if type(module) is not str or type(name) is not str:
        raise ValueError("a global's name is no string")
    if module.endswith("joblib.numpy_pickle"):
        raise FormatError(
            f"{where} was written by joblib, whose arrays lie outside the pickle; load it with "
            "joblib.load, and save it again"
        )
    module = _OLD_MODULES.get(module, module[:200]).replace("numpy.core.", "numpy._core.")
    return Global(printable(f"{module}.{name[:200]}"))


def _call(function: Any, args: Any, is_new: bool = True) -> Call:
    if type(args) is not tuple:
        raise ValueError("the arguments of a call are no tuple")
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
    return Call(
        name, content if type(content) is tuple else args[2:3] * (content is not None), is_new=True
    )


class _Machine:
    def __init__(self, persistent: Callable[[Any], Any], where: str) -> None:
        self.stack: list[Any] = []
        self._below_marks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        self._persistent, self._where = persistent, where

    def _marked(self) -> list[Any]:
        items, self.stack = self.stack, self._below_marks.pop()
        return items

    def _top(self, count: int) -> list[Any]:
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
                self._extend(self._marked(), opcode)
            case "APPEND" | "SETITEM":
                self._extend(self._top(1 if opcode == "APPEND" else 2), opcode)
            case "BUILD":
                state = self.stack.pop()
                self.stack[-1].state = state
            case "POP" if self.stack:
                self.stack.pop()
            case "POP" | "POP_MARK":
                self._marked()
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
        match opcode:
            case "BINGET" | "LONG_BINGET" | "GET":
                return self._memo[arg]
            case "TUPLE":
                return tuple(self._marked())
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._top(_TUPLE_LENGTHS[opcode]))
            case "REDUCE" | "NEWOBJ":
                function, args = self._top(2)
                return _call(function, args, opcode == "NEWOBJ")
            case "BINPERSID" | "PERSID":
                return self._persistent(arg or self.stack.pop())
            case "EMPTY_LIST" | "LIST":
                return self._marked() if opcode == "LIST" else []
            case "EMPTY_DICT" | "EMPTY_SET":
                return Call(f"builtins.{opcode.removeprefix('EMPTY_').lower()}")
            case "DICT" | "FROZENSET":
                return Call(
                    f"builtins.{opcode.lower()}", items=self._marked(), is_keyed=opcode == "DICT"
                )
            case "GLOBAL":
                return _global(arg[0], arg[1], self._where)
            case "STACK_GLOBAL":
                module, name = self._top(2)
                return _global(module, name, self._where)
            case "NEWOBJ_EX":
                cls, args, keywords = self._top(3)
                call = _call(cls, args)
                call.state = keywords
                return call
            case "INST":
                return _call(_global(arg[0], arg[1], self._where), tuple(self._marked()))
            case "OBJ":
                cls, *args = self._marked()
                return _call(cls, tuple(args))
            case "EXT1" | "EXT2" | "EXT4":
                return Global(f"extension {arg}")
            case "DUP":
                return self.stack[-1]
        return _CONSTANTS[opcode]


def _unexpected(identifier: Any) -> Any:
    raise ValueError("a storage stands outside the data")


def unpickle(
    cursor: Cursor, opcodes: Opcodes, persistent: Callable[[Any], Any] = _unexpected
) -> Any:
    """The next pickle, as plain values, lists, tuples, `Blob`s, `Global`s and `Call`s."""
    machine = _Machine(persistent, cursor.source.name)
    for opcode, arg in opcodes.of(cursor):
        machine.step(opcode, arg)
    (value,) = machine.stack
    return value
