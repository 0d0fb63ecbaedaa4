"""Chunks as steps for a device. Those that it cannot decode are read on the host."""

from functools import partial

from hptio.checkpoint import StoredTensor
from hptio.compress.codecs import DELTA, NONE, SHARED, SPARSE, UNCHANGED, WEIGHTS
from hptio.devices.runtime import Memory
from hptio.devices.steps import Action, Fault, OnHost, Step, Steps
from hptio.formats.hpt.chunks import Chunks

_ACTIONS: dict[int, Action] = {
    NONE: "copy",
    WEIGHTS: "weights",
    DELTA: "weights",
    UNCHANGED: "keep",
    SHARED: "keep",
    SPARSE: "sparse",
}


def _report(
    chunks: Chunks, tensor: StoredTensor, number: int, start: int, size: int, fault: Fault
) -> None:
    if Fault.wrong_base in fault:
        what = f"other values in the {size:,} bytes from {start:,}"
        raise chunks.lenders[chunks.codec[number]].mismatch(number, what)
    what = "it fails its checksum" if Fault.checksum in fault else "it does not decode"
    raise chunks.damaged(tensor, chunks.offset[number], what)


def plan_chunks(
    chunks: Chunks,
    tensor: StoredTensor,
    first: int,
    swapped: int,
    start: int,
    values: Memory,
    steps: Steps,
) -> None:
    """`first` numbers the tensor's first chunk. Raw bytes are reversed `swapped` at a time."""
    step, file = chunks.raw_bytes, chunks.file
    if start % step or (values.size % step and start + values.size != tensor.nbytes):
        return steps.upload(values, tensor, start)
    for at, part in values.parts(step):
        number = first + (start + at) // step
        if (action := _ACTIONS.get(codec := chunks.codec[number])) is None:
            steps.upload(part, tensor, start + at)
            continue
        if lender := chunks.lenders.get(codec):
            lender.counterpart(tensor, number).plan_on_device(start + at, part, steps.earlier)
        stored = OnHost(file, chunks.offset[number], chunks.size[number])
        report = partial(_report, chunks, tensor, number, start + at, part.size)
        crc = None if action == "keep" else chunks.crc[number]
        base_crc = lender.crc[number] if lender else None
        steps.append(Step(action, part, stored, report, crc, base_crc, (swapped, 0)))
