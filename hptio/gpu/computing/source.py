"""A routine as CUDA C++. Each thread takes the steps for its own elements, so a mask is one bool.

The text depends on the steps, and on the kinds and rank of the operands. Sizes, strides, addresses
and numbers are in the words of the kernel's parameter.
"""

from collections.abc import Iterator, Mapping
from textwrap import indent
from typing import NamedTuple, TypeAlias

import numpy as np

from hptio.gpu.computing.layout import Column, collapsed, memory_of
from hptio.runtime import _core
from hptio.tensor import DType, Tensor
from hptio.tensor.cuda_tensor import CudaTensor
from hptio.tensor.dtype import Shape
from hptio.tensor.expression.compiler import Instruction, Register, Routine
from hptio.tensor.expression.values import FLOAT_VALUED
from hptio.tuning import LaunchShape

NAME = "compute"
#: A `Tensor` is a table, or a single value. Only a single value may be on the host.
Bound: TypeAlias = Column | Tensor

_PACK_BYTES = 16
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


class Generated(NamedTuple):
    source: str
    words: list[int]
    #: How many threads have work to do.
    threads: int


def _type(dtype: DType) -> str:
    return _TYPES.get(dtype, f"{dtype}_t")


def _stored(dtype: DType) -> str:
    return "Bool" if dtype is DType.bool else _type(dtype)


def is_supported(routine: Routine) -> bool:
    """NVRTC has no library of complex functions."""
    return not any(
        step.kernel.operation in FLOAT_VALUED and step.out.dtype.kind == "complex"
        for step in routine.instructions
    )


def tables(routine: Routine) -> set[Register]:
    return {step.inputs[1] for step in routine.instructions if step.kernel.operation == "take"}


def _statement(step: Instruction, names: Mapping[Register, str]) -> str:
    operation, out = step.kernel.operation, names[step.out]
    inputs = [names[slot] for slot in step.inputs]
    if operation == "take":
        index, table, length = inputs
        return (
            f"if ({index} < -{length} || {index} >= {length}) {{ *fault = 1; goto done; }}\n"
            f"{out} = {table}[{index} < 0 ? {index} + {length} : {index}];"
        )
    function = f"cast<{_type(step.out.dtype)}>" if operation == "cast" else operation
    text = f"{out} = op::{_RENAMED.get(function, function)}({', '.join(inputs)});"
    if step.if_any is not None:
        text += f"\nif ({out}) goto step{step.if_any};"
    if step.if_none is not None:
        text += f"\nif (!{out}) goto step{step.if_none};"
    return text


def _body(routine: Routine, names: dict[Register, str]) -> Iterator[str]:
    *steps, last = routine.instructions
    # A reduction is the frame's work, and so is a final copy.
    is_copy = last.kernel.operation == "cast" and last.kernel.inputs[0] == last.kernel.out
    if routine.reduces or is_copy:
        result = last.inputs[0]
    else:
        steps, result = routine.instructions, last.out
    for step in steps:
        if step.out not in names:
            names[step.out] = f"v{len(names)}"
            yield f"{_type(step.out.dtype)} {names[step.out]}{{}};"
    targets = {to for step in steps for to in (step.if_any, step.if_none)}
    for at in range(len(steps) + 1):
        if at in targets:
            yield f"step{at}:"
        if at < len(steps):
            yield _statement(steps[at], names)
    yield f"{'done: ' if tables(routine) else ''}return {names[result]};"


def _width(out: CudaTensor, columns: list[Column], axes: list[tuple[int, list[int]]]) -> int:
    """How many elements a thread can load at once."""
    sizes = [column.tensor.dtype.storage.itemsize for column in columns]
    width = _PACK_BYTES // max([out.dtype.storage.itemsize, *sizes])
    is_packed = len(axes) == 1 and all(
        stride == 1 and column.address % (width * size) == 0
        for column, stride, size in zip(columns, axes[0][1], sizes, strict=True)
    )
    return width if is_packed else 1


def generate(
    routine: Routine,
    operands: Mapping[Register, Bound],
    shape: Shape,
    out: CudaTensor,
    fault: CudaTensor | None,
) -> Generated:
    """The kernel sets `fault` if an index is out of range."""
    words: list[int] = []

    def placed(*more: int) -> int:
        words.extend(more)
        return len(words) - len(more)

    def pointer(dtype: DType, address: int) -> str:
        return f"words.pointer<{_stored(dtype)}>({placed(address)})"

    names = {slot: f"v{number}" for number, slot in enumerate(operands)}
    columns = {slot: each for slot, each in operands.items() if isinstance(each, Column)}
    lines, looked_up = [], tables(routine)
    if fault is not None:
        lines.append(f"auto* fault = {pointer(fault.dtype, memory_of(fault).address)};")
    for slot, operand in operands.items():
        declared = f"const {_type(slot.dtype)} {names[slot]}"
        if isinstance(operand, CudaTensor):
            start = pointer(slot.dtype, memory_of(operand).address)
            is_table = slot in looked_up
            lines.append(
                f"const auto* {names[slot]} = {start};" if is_table else f"{declared} = *{start};"
            )
        elif isinstance(operand, Tensor):
            place = placed(*np.frombuffer(operand.tobytes().ljust(8, b"\0"), np.int64).tolist())
            lines.append(f"{declared} = words.number<{_stored(slot.dtype)}>({place});")

    parameters = ", ".join(f"{_type(slot.dtype)} {names[slot]}" for slot in columns)
    body = indent("\n".join(_body(routine, names)), "  ")
    lines.append(f"const auto element = [&]({parameters}) {{\n{body}\n}};")

    axes, count = collapsed(shape, list(columns.values())), int(np.prod(shape, dtype=np.int64))
    width = 1 if routine.jumps or routine.reduces else _width(out, list(columns.values()), axes)
    starts = [pointer(slot.dtype, column.address) for slot, column in columns.items()]
    target = f"{pointer(out.dtype, memory_of(out).address)}, words.at[{placed(count)}]"
    threads = -(-count // width)
    if width > 1:
        lines.append(f"map_packed<{width}>({', '.join([target, 'element', *starts])});")
    else:
        lengths = placed(*(length for length, _ in axes))
        loads = [
            f"{start}[position.offset(words.at + {placed(*(each[number] for _, each in axes))})]"
            for number, start in enumerate(starts)
        ]
        lines += [
            "const auto element_at = [&](int64_t i) {",
            f"  const Position<{len(axes)}> position(i, words.at + {lengths});",
            f"  return element({', '.join(loads)});",
            "};",
        ]
        if routine.reduces:
            combining = _COMBINING[routine.instructions[-1].kernel.operation]
            combine = f"[](auto a, auto b) {{ return op::{combining}(a, b); }}"
            lines.append(f"reduce<{_core.BLOCK_ELEMENTS}>({target}, element_at, {combine});")
            threads = 16 * out.size
        else:
            lines.append(f"map({target}, element_at);")
    text = indent("\n".join(["using namespace hptio;", *lines]), "  ")
    source = (
        '#include "elementwise.cuh"\n'
        f'extern "C" __global__ __launch_bounds__({LaunchShape.MOST_THREADS})\n'
        f"void {NAME}(const hptio::Words<{len(words)}> words) {{\n{text}\n}}\n"
    )
    return Generated(source, words, threads)
