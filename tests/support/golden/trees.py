"""The golden trees: as the objects that were saved, and as the plain reader gives them."""

import argparse
import enum
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from tests.support.plain import Instance, Tensor

ARRAY = np.array([1, -2], np.int16)
TENSOR = Tensor("int16", (2,), b"\x01\x00\xfe\xff")
FACTORIES = (None, bool, int, float, str, list, tuple, set, dict, OrderedDict, Counter)
METADATA = {"purpose": "golden", "\u00fc\ud800": ""}


def builtins(tensor):
    """Alike for both readers. `tensor` appears several times, tied."""
    state = OrderedDict(z=tensor, a=2)
    state._metadata = OrderedDict({"": {"version": 1}})
    return {
        "atoms": [None, True, False, "", "\u00e9\U0001f600\udc80", b"", b"\x00\xff"],
        "integers": [0, -1, 2**64 - 1, -(2**63), 2**64, -(2**63) - 1, 2**71, -(10**40)],
        "floats": [0.1, -0.0, 5e-324, float("inf"), complex(1.5, -2)],
        "collections": [[], (), (1, [2, (tensor,)]), {3, -1, "a", (1, 2)}, frozenset({b"x", 300})],
        "keys": {1: 0, "1": 1, None: 2, 2.5: 3, (1, "a"): 4, b"k": 5, frozenset({1}): 6, False: 7},
        "mappings": [{}, Counter(b=2, a=1), OrderedDict(b=1, a=2), state],
        "factories": [defaultdict(factory, k=1) for factory in FACTORIES],
        "tied": tensor,
    }


class Colour(enum.Enum):
    RED = "r"


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Pair(NamedTuple):
    left: np.ndarray
    right: int


@dataclass
class Module:
    weight: np.ndarray


@dataclass
class Linear(Module):
    pass


@dataclass
class Gated(Linear):
    gate: float


@dataclass
class Box:
    content: object


BOX = {
    "tag": "golden.box",
    "encode": lambda box: [box.content],
    "decode": lambda items: Box(*items),
}


@dataclass
class Instances:
    record: Module
    pair: Pair
    member: Colour
    flags: Access
    custom: Box
    others: list


INSTANCES = Instances(
    Gated(ARRAY, 0.5),
    Pair(ARRAY, 3),
    Colour.RED,
    Access.READ | Access.WRITE,
    Box(ARRAY),
    [
        np.float16(1.5),
        np.complex64(1j),
        np.dtype("uint32"),
        np.float64,
        Path("a/b"),
        PurePosixPath("/c"),
        PureWindowsPath("d:/e"),
    ],
)
PLAIN_INSTANCES = Instance(
    "record",
    "Instances",
    {
        "record": Instance(
            "record", "Gated", {"weight": TENSOR, "gate": 0.5}, ("Linear", "Module")
        ),
        "pair": Instance("namedtuple", "Pair", {"left": TENSOR, "right": 3}),
        "member": Instance("enum", "Colour", ("RED", "r")),
        "flags": Instance("enum", "Access", (None, 3)),
        "custom": Instance("custom", "golden.box", [TENSOR]),
        "others": [
            Instance("scalar", "float16", b"\x00\x3e"),
            Instance("scalar", "complex64", b"\x00\x00\x00\x00\x00\x00\x80\x3f"),
            Instance("dtype", "numpy", "uint32"),
            Instance("dtype", "numpy type", "float64"),
            Instance("path", "local", "a/b"),
            Instance("path", "posix", "/c"),
            Instance("path", "windows", "d:\\e"),
        ],
    },
)


STANDARD = [
    range(5, -9, -2),
    date(2024, 2, 29),
    time(1, 2, 3, 4, fold=1),
    datetime(1999, 12, 31, 23, 59, 58, 7, UTC),
    timedelta(-1, 2, 3),
    timezone(timedelta(hours=-1), "West"),
    deque([1, "a"], 3),
    deque(),
    argparse.Namespace(lr=0.5),
    SimpleNamespace(),
]
PLAIN_STANDARD = [
    Instance("standard", "builtins.range", (5, -9, -2)),
    Instance("standard", "datetime.date", (2024, 2, 29)),
    Instance("standard", "datetime.time", (1, 2, 3, 4, 1, None)),
    Instance("standard", "datetime.datetime", (1999, 12, 31, 23, 59, 58, 7, 0, (0,))),
    Instance("standard", "datetime.timedelta", (-1, 2, 3)),
    Instance("standard", "datetime.timezone", (-3_600_000_000, "West")),
    Instance("deque", "3", [1, "a"]),
    Instance("deque", "", []),
    Instance("record", "argparse.Namespace", {"lr": 0.5}),
    Instance("record", "types.SimpleNamespace", {}),
]

PLAIN_TREES = {
    "tree_standard.hpt": PLAIN_STANDARD,
    "tree_standard_torch.hpt": [
        Instance("standard", "torch.device", ("cuda", 1)),
        Instance("standard", "torch.device", ("cpu", None)),
        Instance("namedtuple", "torch.Size", {"0": 2, "1": 3}),
    ],
    "tree_builtins.hpt": builtins(TENSOR),
    "tree_instances.hpt": PLAIN_INSTANCES,
    "tree_bare_tensor.hpt": TENSOR,
    "delta_bare_tensor.hpt": TENSOR,
    "delta_builtins.hpt": builtins(TENSOR),
    "delta_instances.hpt": PLAIN_INSTANCES,
    "framework_hptio.hpt": [TENSOR, Instance("dtype", "hptio", "bfloat16")],
    "framework_torch.hpt": [TENSOR, Instance("dtype", "torch", "bfloat16")],
    "framework_jax.hpt": [
        TENSOR,
        Instance("custom", "jax.weak", Tensor("float32", (), b"\x00\x00\xc0\x3f")),
        Instance("custom", "jax.key:threefry2x32", Tensor("uint32", (2,), b"\1\0\0\0\2\0\0\0")),
    ],
}


@dataclass
class Outlined:
    first: np.ndarray
    rest: list[np.ndarray]
    step: int = 0
    odd: tuple = ()


OUTLINED = Outlined(ARRAY, [-ARRAY], 100, (None, b"\xff", float("-inf"), "\ud800"))
