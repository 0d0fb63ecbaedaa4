"""Reading byte ranges of tensors: the interface that a format implements, and reading in batches.

There are two ways to read a range. `plan` describes the read to the core, which does many such at
once without the GIL. `read_into` reads in Python. It serves whatever the core cannot read, and
after the core has met damage, it raises the error that says what is wrong.
"""

from __future__ import annotations

import operator
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain, groupby
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from hptio.errors import LimitError
from hptio.runtime.memory import Scratch, allocate, gc_paused
from hptio.runtime.workers import Workers
from hptio.storage.fetch import Fetch, ReadTarget
from hptio.storage.prefetch import OPEN_SOURCES, Extent, PrefetchPlan
from hptio.tensor.dtype import DType, Shape

if TYPE_CHECKING:
    from hptio.gpu.cuda import DeviceMemory
    from hptio.gpu.decoder import DecodeSteps

MIB = 1 << 20
#: What a thread takes on at once. When it reads into new memory, `tuning.ReadSize` decides instead.
TASK_BYTES = 8 * MIB
# What each range adds to the size of its batch, so that a batch of tiny ones stays short.
_RANGE_OVERHEAD = 4096
# Ctrl-C waits for the task in hand, so no task is long.
_MAX_BATCHES_PER_TASK = 4
#: `new_tuple(cls, fields)` makes a named tuple in a third of the usual time, for per-tensor loops.
new_tuple = tuple.__new__


# Not an ABC, whose isinstance is slow enough to show with many tensors.
class TensorSource:
    """A tensor whose bytes can be read range by range, in C order and native byte order.

    A range holds whole elements. A subclass needs only `read_into`; the rest is for speed.
    """

    __slots__ = ("dtype", "nbytes", "shape")

    dtype: DType
    shape: Shape
    nbytes: int
    #: The tensors that this one is computed from, element by element.
    inputs: Sequence[TensorSource] = ()
    #: Whether it is stored in chunks that a device could decode.
    has_chunks = False

    @property
    def is_quick_on_device(self) -> bool:
        """Whether a device would decode it faster than the host does."""
        return False

    @property
    def granule(self) -> int:
        """The granularity of reads: reading one byte costs as much as reading this many."""
        return 64 << 10

    @property
    def underlying(self) -> TensorSource:
        """The tensor that is stored for this one: itself, unless it is a view or is computed."""
        return self.inputs[0].underlying if self.inputs else self

    @property
    def origin(self) -> TensorSource:
        """Like `underlying`, but a tensor that is predicted from another of its file gives that."""
        return self.inputs[0].origin if self.inputs else self

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        """Fill `out` with the bytes from `start` on."""
        raise NotImplementedError

    def plan(self, start: int, out: ReadTarget, fetch: Fetch) -> bool:
        """Add steps to `fetch` by which the core does what `read_into` would.

        Returns False if the core cannot. The caller then removes any steps that were added.
        """
        return False

    def plan_on_device(self, start: int, values: DeviceMemory, steps: DecodeSteps) -> None:
        """Add the steps that fill a device's memory with a range."""
        steps.upload(values, self, start)

    def view(self, start: int, size: int, scratch: Scratch) -> memoryview:
        """A range's bytes, which may be the tensor's own memory and must not be changed."""
        out = scratch.take(size)
        self.read_into(start, out, scratch)
        return out

    def extents(self, start: int, size: int) -> Iterable[Extent]:
        """The parts of remote files that reading this range needs. Omitting some is only slow."""
        for each in self.inputs:
            yield from each.extents(
                start * each.nbytes // self.nbytes, size * each.nbytes // self.nbytes
            )

    def mapped(self) -> memoryview | None:
        """All bytes, mapped copy-on-write, if they lie in a file as they would in memory."""
        return None

    @classmethod
    def read_requests(cls, requests: Sequence[ReadRequest[Any]], scratch: Scratch) -> None:
        """Read several ranges of tensors of this class. A format may join neighbours."""
        for tensor, start, out in requests:
            tensor.read_into(start, out, scratch)


T = TypeVar("T", bound=TensorSource)


class ByteRange(NamedTuple, Generic[T]):
    """A range of a tensor's bytes."""

    tensor: T
    start: int
    size: int


class ReadRequest(NamedTuple, Generic[T]):
    """A range of a tensor, and the memory that it is to fill."""

    tensor: T
    start: int
    out: memoryview


def _read_in_core(
    requests: Iterable[ReadRequest[T]], run: Callable[[Fetch], int]
) -> list[ReadRequest[T]]:
    """Have the core do the requests that it can, and return the others.

    `run` carries out a fetch, and returns how many of its steps succeeded.
    """
    rest: list[ReadRequest[T]] = []
    waiting = iter(requests)
    while True:
        fetch, planned, ends = Fetch(), [], [0]
        for request in waiting:
            tensor, start, out = request
            if tensor.plan(start, out, fetch):
                planned.append(request)
                ends.append(len(fetch.steps))
                fetch.nbytes += len(out)
            else:
                fetch.rewind(ends[-1])
                rest.append(request)
            if fetch.is_full:
                break
        done = run(fetch) if fetch.steps else 0
        if done < ends[-1]:
            first_failed = bisect_right(ends, done) - 1
            return [*planned[first_failed:], *rest, *waiting]
        if not fetch.is_full:
            return rest


def read_requests(requests: Iterable[ReadRequest[Any]], scratch: Scratch) -> None:
    """Read ranges of any tensors in this thread, joining neighbours where their format can."""
    rest = _read_in_core(requests, lambda fetch: fetch.run(scratch))
    nbytes, group = 0, []
    for request in rest:
        group.append(request)
        nbytes += len(request.out)
        if nbytes >= TASK_BYTES or request is rest[-1]:
            for cls, alike in groupby(group, lambda each: type(each.tensor)):
                with scratch.borrowed():
                    cls.read_requests(list(alike), scratch)
            nbytes, group = 0, []


def view_ranges(batch: Iterable[ByteRange[Any]], scratch: Scratch) -> list[memoryview]:
    """The `view` of each range. Those that lie in files are read together."""
    views, requests = [], []
    for tensor, start, size in batch:
        if type(tensor).view is not TensorSource.view:
            views.append(tensor.view(start, size, scratch))
            continue
        out = scratch.take(size)
        views.append(out)
        # A tensor that is computed needs room for its inputs, which should stay in the cache.
        for at in range(0, size, MIB):
            requests.append(new_tuple(ReadRequest, (tensor, start + at, out[at : at + MIB])))
    if requests:
        read_requests(requests, scratch)
    return views


def prefetch(ranges: Iterable[ByteRange[Any]]) -> PrefetchPlan:
    """Start downloading the remote ones of these ranges, which are to be read in this order."""
    ranges = ranges if OPEN_SOURCES else ()
    return PrefetchPlan(
        extent for tensor, start, size in ranges for extent in tensor.extents(start, size)
    )


def batch_ranges(
    tensors: Iterable[T],
    size: int,
    *,
    exact: bool = True,
    gathered: int = 0,
    any_order: bool = False,
) -> Iterator[list[ByteRange[T]]]:
    """Cut tensors into ranges, group those into batches, and prefetch the remote ones.

    Args:
        size: Tensors are cut at multiples of this.
        exact: If False, cuts move to the ends of granules, and `any_order` is implied.
        gathered: The greatest size of a batch of several ranges. By default it is `size`.
        any_order: Whether remote tensors may be reordered, so that nothing is downloaded twice.
    """
    batches = split_ranges(tensors, size, exact, gathered or size, any_order)
    if not OPEN_SOURCES:
        return batches
    listed = list(batches)
    prefetch(chain.from_iterable(listed))
    return iter(listed)


def split_ranges(
    tensors: Iterable[T], size: int, exact: bool, gathered: int, any_order: bool = False
) -> Iterator[list[ByteRange[T]]]:
    """Like `batch_ranges`, but nothing is prefetched."""
    if OPEN_SOURCES and (any_order or not exact):
        by_origin: dict[TensorSource, list[T]] = {}
        for tensor in tensors:
            origin = tensor.origin if tensor.granule <= MIB else tensor
            by_origin.setdefault(origin, []).append(tensor)
        tensors = [group[0] for group in by_origin.values() if len(group) == 1]
        for group in by_origin.values():
            if len(group) > 1:
                yield from _interleave(group, size)
    batch: list[ByteRange[T]] = []
    batch_bytes = 0
    for tensor in tensors:
        nbytes = tensor.nbytes
        step = size if exact or nbytes <= size else size + -size % tensor.granule
        start = 0
        while start < nbytes:
            length = step if nbytes - start > step else nbytes - start
            if batch_bytes + length > gathered and batch:
                yield batch
                batch, batch_bytes = [], 0
            batch.append(new_tuple(ByteRange, (tensor, start, length)))
            batch_bytes += length + _RANGE_OVERHEAD
            start += step
    if batch:
        yield batch


def _interleave(tensors: list[T], size: int) -> Iterator[list[ByteRange[T]]]:
    """Batches that go through tensors of one origin side by side, so that it is downloaded once."""
    widest = max(each.nbytes for each in tensors)
    # Whole chunks of the narrowest, which has at least a quarter of the bytes.
    step = size + -size % (4 * MIB)
    for start in range(0, widest, step):
        for tensor in tensors:
            first, end = (at * tensor.nbytes // widest // 64 * 64 for at in (start, start + step))
            end = tensor.nbytes if start + step >= widest else end
            if end > first:
                yield [ByteRange(tensor, first, end - first)]


def join_into_tasks(
    batches: Iterable[list[ByteRange[T]]], threads: int
) -> list[list[ByteRange[T]]]:
    """Join batches into tasks for the threads: long ones first, and short ones at the end.

    Each task costs a wait for the GIL and for the disk's first answer, while the short ones let
    all threads end together. Remote batches are not joined, so that they are read in order.
    """
    waiting, tasks = deque(batches), []
    while waiting:
        share = -(-len(waiting) // (2 * threads))
        count = 1 if OPEN_SOURCES else min(_MAX_BATCHES_PER_TASK, share)
        tasks.append([each for _ in range(count) for each in waiting.popleft()])
    return tasks


def read_whole_in_core(
    targets: Iterable[tuple[T, memoryview]],
    workers: Workers,
    task_bytes: int,
    meanwhile: Callable[[], object] = lambda: None,
) -> list[T]:
    """Have the core read whole tensors into their targets, and return those that it cannot."""
    requests = (new_tuple(ReadRequest, (tensor, 0, out)) for tensor, out in targets if out)
    scratch = Scratch()
    rest = _read_in_core(requests, lambda job: job.share(scratch, workers, task_bytes, meanwhile))
    return [request.tensor for request in rest]


def _allocate_for(tensors: Sequence[TensorSource]) -> list[memoryview]:
    """A buffer for each tensor. Untouched pages cost nothing, so a false size takes no memory."""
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
    """Read distinct tensors on all threads, each into memory of its own.

    In a large job, one thread calls `meanwhile` with the buffers while the others fill them.
    """
    from hptio.tuning import ReadSize, tuned_value  # It reads a file, which a header does not need.

    results: dict[T, memoryview] = {}
    nbytes = sum([tensor.nbytes for tensor in tensors])
    workers.expect(nbytes)
    if mmap:
        mappings = workers.stream(lambda tensor, _: tensor.mapped(), tensors)
        for tensor, mapped in zip(tensors, mappings, strict=True):
            if mapped:
                results[tensor] = mapped
                workers.advance(len(mapped))
        tensors = [tensor for tensor in tensors if tensor not in results]
    with gc_paused():
        buffers = _allocate_for(tensors)
        results.update(zip(tensors, buffers, strict=True))

    uncalled = [meanwhile] if meanwhile else []

    def call_meanwhile_once() -> None:
        if uncalled:
            uncalled.pop()(results)

    def read(batch: list[ByteRange[T]], scratch: Scratch) -> None:
        requests: list[ReadRequest[T]] = []
        for tensor, start, size in batch:
            out = results[tensor]
            out = out if size == len(out) else out[start : start + size]
            requests.append(new_tuple(ReadRequest, (tensor, start, out)))
        read_requests(requests, scratch)
        workers.advance(sum([each.size for each in batch]))

    size = tuned_value(ReadSize(nbytes, workers.threads))
    targets = zip(tensors, buffers, strict=True)
    rest = read_whole_in_core(targets, workers, size, call_meanwhile_once)
    if not rest:
        return results
    batches = join_into_tasks(split_ranges(rest, size, False, size), workers.threads)
    tasks: list[Callable[[Scratch], object]] = [partial(read, batch) for batch in batches]
    if min(len(tasks), workers.threads) > 1:
        tasks.append(lambda _: call_meanwhile_once())
    with closing(prefetch(chain.from_iterable(batches))):
        workers.run(operator.call, tasks)
    return results
