"""Generating a CUDA kernel from the routine of an expression.

Each thread runs the instructions for its own elements, so a mask is one bool. The source depends
only on the instructions and on the kinds and rank of the operands. Sizes, strides, addresses and
numbers are passed in the 64-bit words of the kernel's one parameter.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from textwrap import indent
from typing import NamedTuple, TypeAlias

import numpy as np

from hptio.gpu.cuda import DeviceMemory
from hptio.runtime import _core
from hptio.tensor import DType, Tensor
from hptio.tensor.cuda_tensor import CudaTensor
from hptio.tensor.dtype import Array, Shape
from hptio.tensor.expression.compiler import Input, Instruction, Register, Routine
from hptio.tensor.expression.values import FLOAT_VALUED
from hptio.tensor.strided import with_ellipsis
from hptio.tuning import LaunchShape

KERNEL_NAME = "compute"

_VECTOR_BYTES = 16
_COMBINING = {"sum": "add", "min": "minimum", "max": "maximum"}
_RENAMED = {"isnan": "is_nan", "isinf": "is_inf"}
_TYPES = {
    DType.bool: "bool",
    DType.float16: "Float16",
    DType.bfloat16: "BFloat16",
    DType.float32: "float",
    DType.float64: "double",
    DType.complex64: "Complex64",
    DType.complex128: "Complex128",
    DType.float8_e4m3fn: "Float8E4M3Fn",
    DType.float8_e4m3fnuz: "Float8E4M3Fnuz",
    DType.float8_e5m2: "Float8E5M2",
    DType.float8_e5m2fnuz: "Float8E5M2Fnuz",
    DType.float8_e8m0fnu: "Float8E8M0",
}


def _span(tensor: CudaTensor) -> int:
    """The number of elements from the first to the last. torch has no negative strides."""
    steps = zip(tensor.data.shape, tensor.data.stride(), strict=True)
    return 1 + sum((int(length) - 1) * int(stride) for length, stride in steps)


def memory_of(tensor: CudaTensor) -> DeviceMemory:
    """The memory that a tensor's elements span."""
    size = _span(tensor) * tensor.dtype.storage.itemsize
    return DeviceMemory(tensor.data.data_ptr(), size, tensor)


class StridedOperand(NamedTuple):
    """An operand that is read element by element. The offset and strides count elements."""

    tensor: CudaTensor
    offset: int
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: CudaTensor, source: Input, shape: Shape) -> "StridedOperand":
        """The operand for a routine's input, with its views applied and broadcast."""
        # NumPy works out the view, on bytes that stand for the elements and are never read.
        base = np.empty(1, np.uint8)
        probe = np.lib.stride_tricks.as_strided(base, tensor.shape, tensor.data.stride())
        for seen_as, index in source.views:
            probe = np.broadcast_to(probe, seen_as)[with_ellipsis(index)]
        probe = np.broadcast_to(probe, shape)
        return cls(tensor, probe.ctypes.data - base.ctypes.data, probe.strides)

    @property
    def address(self) -> int:
        return memory_of(self.tensor).address + self.offset * self.tensor.dtype.storage.itemsize

    def fetch(self, shape: Shape, positions: Array) -> Array:
        """The elements at some flat positions, gathered by torch and not by us."""
        offsets = np.full(positions.shape, self.offset, DType.int64.storage)
        indices = np.unravel_index(positions, shape or 1)
        for index, stride in zip(indices, self.strides, strict=False):
            offsets += index * stride
        flat = self.tensor.as_integers.as_strided((_span(self.tensor),), (1,))
        picked = flat[Tensor(offsets).torch().to(flat.device)]
        return Tensor(picked).storage.view(self.tensor.dtype.storage)


#: A `Tensor` is a table, or a single value. Only a single value may be on the host.
BoundOperand: TypeAlias = StridedOperand | Tensor


def _collapse_axes(shape: Shape, strided: Sequence[StridedOperand]) -> list[tuple[int, list[int]]]:
    """Merge axes where the strides allow. Gives each one's length and operand strides."""
    axes: list[tuple[int, list[int]]] = []
    for axis, length in enumerate(shape):
        strides = [operand.strides[axis] for operand in strided]
        if axes and axes[-1][1] == [stride * length for stride in strides]:
            axes[-1] = axes[-1][0] * length, strides
        elif length > 1:
            axes.append((length, strides))
    return axes or [(1, [1] * len(strided))]


class GeneratedKernel(NamedTuple):
    """A kernel's source, and what its launch needs."""

    source: str
    words: list[int]
    #: How many threads have work to do.
    threads: int


def _c_type(dtype: DType) -> str:
    return _TYPES.get(dtype, f"{dtype}_t")


def _c_storage_type(dtype: DType) -> str:
    return "Bool" if dtype is DType.bool else _c_type(dtype)


def is_supported(routine: Routine) -> bool:
    """Whether a GPU can run the routine. NVRTC has no library of complex functions."""
    return not any(
        step.kernel.operation in FLOAT_VALUED and step.out.dtype.kind == "complex"
        for step in routine.instructions
    )


def table_registers(routine: Routine) -> set[Register]:
    """The inputs that a `take` looks values up in."""
    return {step.inputs[1] for step in routine.instructions if step.kernel.operation == "take"}


def _statement(step: Instruction, names: Mapping[Register, str]) -> str:
    operation, out = step.kernel.operation, names[step.out]
    inputs = [names[register] for register in step.inputs]
    if operation == "take":
        index, table, length = inputs
        return (
            f"if ({index} < -{length} || {index} >= {length}) {{ *fault = 1; goto done; }}\n"
            f"{out} = {table}[{index} < 0 ? {index} + {length} : {index}];"
        )
    function = f"cast<{_c_type(step.out.dtype)}>" if operation == "cast" else operation
    text = f"{out} = op::{_RENAMED.get(function, function)}({', '.join(inputs)});"
    if step.if_any is not None:
        text += f"\nif ({out}) goto step{step.if_any};"
    if step.if_none is not None:
        text += f"\nif (!{out}) goto step{step.if_none};"
    return text


def _body(routine: Routine, names: dict[Register, str]) -> Iterator[str]:
    """The statements of the function that computes one element. It adds to `names`."""
    *steps, last = routine.instructions
    # The loop around this function does a reduction, and a final copy.
    is_copy = last.kernel.operation == "cast" and last.kernel.inputs[0] == last.kernel.out
    if routine.reduces or is_copy:
        result = last.inputs[0]
    else:
        steps, result = routine.instructions, last.out
    for step in steps:
        if step.out not in names:
            names[step.out] = f"v{len(names)}"
            yield f"{_c_type(step.out.dtype)} {names[step.out]}{{}};"
    targets = {to for step in steps for to in (step.if_any, step.if_none)}
    for at in range(len(steps) + 1):
        if at in targets:
            yield f"step{at}:"
        if at < len(steps):
            yield _statement(steps[at], names)
    yield f"{'done: ' if table_registers(routine) else ''}return {names[result]};"


def _vector_width(
    out: CudaTensor, strided: list[StridedOperand], axes: list[tuple[int, list[int]]]
) -> int:
    """How many elements a thread can load at once."""
    sizes = [operand.tensor.dtype.storage.itemsize for operand in strided]
    width = _VECTOR_BYTES // max([out.dtype.storage.itemsize, *sizes])
    is_aligned = len(axes) == 1 and all(
        stride == 1 and operand.address % (width * size) == 0
        for operand, stride, size in zip(strided, axes[0][1], sizes, strict=True)
    )
    return width if is_aligned else 1


class _Words(list[int]):
    """The words of a kernel's parameter, added as the source comes to need them."""

    def add(self, *words: int) -> int:
        """Append words, and return the index of the first."""
        self.extend(words)
        return len(self) - len(words)

    def pointer(self, dtype: DType, address: int) -> str:
        """Append an address, and return the C++ expression for it."""
        return f"words.pointer<{_c_storage_type(dtype)}>({self.add(address)})"


def _declaration(name: str, dtype: DType, tensor: Tensor, is_table: bool, words: _Words) -> str:
    """The statement that defines a table or a single value."""
    if not isinstance(tensor, CudaTensor):
        at = words.add(*np.frombuffer(tensor.tobytes().ljust(8, b"\0"), np.int64).tolist())
        return f"const {_c_type(dtype)} {name} = words.number<{_c_storage_type(dtype)}>({at});"
    start = words.pointer(dtype, memory_of(tensor).address)
    if is_table:
        return f"const auto* {name} = {start};"
    return f"const {_c_type(dtype)} {name} = *{start};"


def _loop(
    routine: Routine,
    strided: dict[Register, StridedOperand],
    shape: Shape,
    out: CudaTensor,
    words: _Words,
) -> tuple[list[str], int]:
    """The statements that call `element` for each element, and how many threads they need."""
    operands, count = list(strided.values()), math.prod(shape)
    axes = _collapse_axes(shape, operands)
    starts = [words.pointer(register.dtype, each.address) for register, each in strided.items()]
    target = f"{words.pointer(out.dtype, memory_of(out).address)}, words.at[{words.add(count)}]"
    width = 1 if routine.jumps or routine.reduces else _vector_width(out, operands, axes)
    if width > 1:
        arguments = ", ".join([target, "element", *starts])
        return [f"map_packed<{width}>({arguments});"], -(-count // width)

    lengths_at = words.add(*(length for length, _ in axes))
    loads = []
    for number, start in enumerate(starts):
        strides_at = words.add(*(strides[number] for _, strides in axes))
        loads.append(f"{start}[position.offset(words.at + {strides_at})]")
    lines = [
        "const auto element_at = [&](int64_t i) {",
        f"  const Position<{len(axes)}> position(i, words.at + {lengths_at});",
        f"  return element({', '.join(loads)});",
        "};",
    ]
    if not routine.reduces:
        return [*lines, f"map({target}, element_at);"], count
    operation = _COMBINING[routine.instructions[-1].kernel.operation]
    combine = f"[](auto a, auto b) {{ return op::{operation}(a, b); }}"
    lines.append(f"reduce<{_core.BLOCK_ELEMENTS}>({target}, element_at, {combine});")
    return lines, 16 * out.size  # Half a warp for each partial result.


def generate(
    routine: Routine,
    operands: Mapping[Register, BoundOperand],
    shape: Shape,
    out: CudaTensor,
    fault: CudaTensor | None,
) -> GeneratedKernel:
    """The kernel that fills `out`. It sets `fault` if an index is out of range."""
    words, tables = _Words(), table_registers(routine)
    names = {register: f"v{number}" for number, register in enumerate(operands)}
    lines = ["using namespace hptio;"]
    if fault is not None:
        lines.append(f"auto* fault = {words.pointer(fault.dtype, memory_of(fault).address)};")
    strided = {}
    for register, operand in operands.items():
        if isinstance(operand, StridedOperand):
            strided[register] = operand
        else:
            name, is_table = names[register], register in tables
            lines.append(_declaration(name, register.dtype, operand, is_table, words))

    parameters = ", ".join(f"{_c_type(register.dtype)} {names[register]}" for register in strided)
    body = indent("\n".join(_body(routine, names)), "  ")
    lines.append(f"const auto element = [&]({parameters}) {{\n{body}\n}};")
    loop, threads = _loop(routine, strided, shape, out, words)

    text = indent("\n".join(lines + loop), "  ")
    source = (
        '#include "elementwise.cuh"\n'
        f'extern "C" __global__ __launch_bounds__({LaunchShape.MOST_THREADS})\n'
        f"void {KERNEL_NAME}(const hptio::Words<{len(words)}> words) {{\n{text}\n}}\n"
    )
    return GeneratedKernel(source, words, threads)
