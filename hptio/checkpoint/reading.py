"""Reading whole tensors, on all threads."""

import operator
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from functools import partial
from itertools import chain

from hptio.checkpoint.ranges import (
    ByteRange,
    Piece,
    Ranges,
    T,
    cut_up,
    fetch_pieces,
    new_record,
    prefetch,
    read_pieces,
)
from hptio.errors import LimitError
from hptio.runtime.memory import Scratch, allocate, gc_paused
from hptio.runtime.workers import Workers
from hptio.storage.prefetch import OPEN_SOURCES

# Ctrl-C waits for the task in hand.
_MOST_JOINED = 4


def fetch_whole(
    places: Iterable[tuple[T, memoryview]],
    workers: Workers,
    task_bytes: int,
    meanwhile: Callable[[], object] = lambda: None,
) -> list[T]:
    """Has the core fill what it can by itself, as one job, and returns the other tensors."""
    pieces = (new_record(Piece, (tensor, 0, out)) for tensor, out in places if out)
    scratch = Scratch()
    rest = fetch_pieces(pieces, lambda fetch: fetch.share(scratch, workers, task_bytes, meanwhile))
    return [piece.tensor for piece in rest]


def tapered(cut: Iterable[list[ByteRange[T]]], threads: int) -> list[list[ByteRange[T]]]:
    """Batches joined into tasks that start long and end short.

    Each task costs a wait for the interpreter's lock and for the disk's first answer, while the
    short ones let all threads end together. Remote batches are best read in their order.
    """
    waiting, tasks = deque(cut), []
    while waiting:
        count = 1 if OPEN_SOURCES else min(_MOST_JOINED, -(-len(waiting) // (2 * threads)))
        tasks.append([each for _ in range(count) for each in waiting.popleft()])
    return tasks


def _room_for(tensors: Sequence[Ranges]) -> list[memoryview]:
    """Pages that cost nothing until data reaches them, so a false size takes no memory."""
    sizes = [tensor.nbytes for tensor in tensors]
    try:
        return allocate(sizes)
    except MemoryError:
        raise LimitError(
            f"the tensors take {sum(sizes):,} bytes, more than this process can allocate; "
            "read them in parts through hptio.open"
        ) from None


def read_all(
    tensors: Sequence[T],
    workers: Workers,
    *,
    mmap: bool = False,
    meanwhile: Callable[[dict[T, memoryview]], object] | None = None,
) -> dict[T, memoryview]:
    """The bytes of distinct tensors, each in memory of its own.

    In a large job, one of the threads gives `meanwhile` the buffers, perhaps unfilled.
    """
    from hptio.tuning import ReadSize, tuned_value

    results: dict[T, memoryview] = {}
    nbytes = sum([tensor.nbytes for tensor in tensors])
    workers.expect(nbytes)
    if mmap:
        for tensor, mapped in zip(
            tensors, workers.stream(lambda t, _: t.mapped(), tensors), strict=True
        ):
            if mapped:
                results[tensor] = mapped
                workers.advance(len(mapped))
        tensors = [tensor for tensor in tensors if tensor not in results]
    with gc_paused():
        results.update(zip(tensors, room := _room_for(tensors), strict=True))

    early = [meanwhile] if meanwhile else []

    def call_once() -> None:
        if early:
            early.pop()(results)

    def read(batch: list[ByteRange[T]], scratch: Scratch) -> None:
        pieces: list[Piece[T]] = []
        for tensor, start, size in batch:
            out = results[tensor]
            out = out if size == len(out) else out[start : start + size]
            pieces.append(new_record(Piece, (tensor, start, out)))
        read_pieces(pieces, scratch)
        workers.advance(sum([each.size for each in batch]))

    size = tuned_value(ReadSize(nbytes, workers.threads))
    if not (rest := fetch_whole(zip(tensors, room, strict=True), workers, size, call_once)):
        return results
    cut = tapered(cut_up(rest, size, False, size), workers.threads)
    tasks: list[Callable[[Scratch], object]] = [partial(read, batch) for batch in cut]
    if min(len(tasks), workers.threads) > 1:
        tasks.append(lambda _: call_once())
    with closing(prefetch(chain.from_iterable(cut))):
        workers.run(operator.call, tasks)
    return results
