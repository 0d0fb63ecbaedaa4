from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

_Array: TypeAlias = np.ndarray[Any, Any]
_Bytes: TypeAlias = bytes | bytearray | memoryview

class Block:
    def __buffer__(self, flags: int, /) -> memoryview: ...

class Fetching:
    def __init__(
        self,
        steps: list[tuple[bytes, int, memoryview, int, int]],
        task_bytes: int,
        threads: int,
        room: _Bytes,
        /,
    ) -> None: ...
    def work(self, seconds: float, /) -> int: ...
    def cancel(self) -> None: ...
    def stop(self) -> None: ...
    @property
    def has_work(self) -> bool: ...
    @property
    def done(self) -> int: ...

class Program:
    def __init__(
        self, steps: Sequence[tuple[int, bool, int, Sequence[int], int, int]], buffers: int, /
    ) -> None: ...
    def run(self, buffers: list[_Array | memoryview], n: int, /) -> None: ...

class Survey:
    opcodes: int
    end: int
    index_bytes: int
    depth: int
    tensors: int
    rank: int
    colliding_keys: int
    repeated_names: int
    values: int
    elements: float
    view_bytes: float
    has_long_key: bool

def survey(
    syntax: str,
    fetch: Callable[[int], _Bytes],
    size: int,
    index_bytes: int,
    opcodes: int,
    free_name_length: int,
    free_views: int,
    long_integer: bytes,
    /,
) -> Survey: ...

BLOCK_ELEMENTS: int
DIRECT_SLACK_BYTES: int

def kernels() -> list[tuple[str, tuple[str, ...], int, str, str, int, int]]: ...
def dlpack_code(capsule: object, /) -> int: ...
def set_dlpack_code(capsule: object, code: int, /) -> None: ...
def active_isa() -> str: ...
def supported_isas() -> list[str]: ...
def select_isa(name: str, /) -> None: ...
def allocate(sizes: Sequence[int], /) -> list[Block]: ...
def address(array: _Array | memoryview, /) -> int: ...
def copy(target: _Array, source: _Array, swap: bool, /) -> None: ...
def crc32c(data: _Bytes, /) -> int: ...
def weights_bound(raw_bytes: int, /) -> int: ...
def encode_weights(
    values: _Bytes,
    width: int,
    mantissa_bits: int,
    thorough: bool,
    columns: int,
    first: int,
    base: _Bytes,
    out: _Bytes,
    /,
) -> int: ...
def fetch_chunks(
    source: int | tuple[int, _Bytes],
    requests: Sequence[tuple[int, int, int | None, int, memoryview]],
    /,
) -> tuple[int, str] | None: ...
def encode_chunks(
    jobs: Sequence[tuple[_Bytes, _Bytes, int, tuple[int, int, bool, int], int]], out: _Bytes, /
) -> list[tuple[int, int, int, int, bool]]: ...
def write_directly(file: int, offset: int, parts: list[_Bytes], room: _Bytes, /) -> bool: ...
def same_bytes(a: _Bytes, b: _Bytes, /) -> bool: ...
def use_gathers(gathers: bool, /) -> None: ...
def looks_repetitive(data: _Bytes, /) -> bool: ...
