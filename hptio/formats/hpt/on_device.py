"""Chunks as steps for a device. Those that it cannot decode are read on the host."""

from collections.abc import Iterable
from functools import partial

from hptio.compress.codecs import DELTA, NONE, SHARED, SPARSE, UNCHANGED, WEIGHTS
from hptio.formats.hpt.chunks import Chunk, Chunks
from hptio.gpu.runtime import Memory
from hptio.gpu.steps import Action, Fault, OnHost, Step, Steps

_ACTIONS: dict[int, Action] = {
    NONE: "copy",
    **dict.fromkeys(WEIGHTS, "weights"),
    DELTA: "weights",
    UNCHANGED: "keep",
    SHARED: "keep",
    SPARSE: "sparse",
}


def _report(chunks: Chunks, chunk: Chunk, fault: Fault) -> None:
    if Fault.wrong_base in fault:
        raise chunk.wrong_base()
    what = "it fails its checksum" if Fault.checksum in fault else "it does not decode"
    raise chunks.damaged(chunk, what)


def plan_chunks(
    chunks: Chunks, wanted: Iterable[Chunk], swapped: int, values: Memory, steps: Steps
) -> None:
    """`values` is the memory for just those chunks. Raw bytes are reversed `swapped` at a time."""
    for chunk, (_, part) in zip(wanted, values.parts(chunks.raw_bytes), strict=True):
        if (action := _ACTIONS.get(chunk.codec)) is None:
            steps.upload(part, chunk.tensor, chunk.start)
            continue
        if chunk.lender:
            chunk.base.tensor.plan_on_device(chunk.start, part, steps.earlier)
        stored, report = (
            OnHost(chunks.file, chunk.offset, chunk.stored),
            partial(_report, chunks, chunk),
        )
        crc = None if action == "keep" else chunks.crc[chunk.number]
        steps.append(Step(action, part, stored, report, crc, chunk.base_crc, (swapped, 0)))
