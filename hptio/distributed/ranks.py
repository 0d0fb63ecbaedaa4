"""Collective calls for the ranks of a job. An error on one rank is raised on all."""

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from hptio.errors import HptioError

T = TypeVar("T")
R = TypeVar("R")


class _RankFailure(NamedTuple):
    """What a rank sends in place of its result, if its call has raised."""

    rank: int
    error: Exception


def _picklable(error: Exception) -> Exception:
    """Give an error that can be sent. One that cannot would leave the other ranks waiting."""
    try:
        return pickle.loads(pickle.dumps(error))  # type: ignore[no-any-return]
    except Exception:
        return HptioError(repr(error))


class Ranks:
    """The ranks of a process group, by default all. Outside a job, this is the only one."""

    def __init__(self, group: Any = None) -> None:
        self.group = group
        self._count = dist.get_world_size(group) if dist.is_initialized() else 1
        self._rank = dist.get_rank(group) if dist.is_initialized() else 0
        if self._rank < 0:
            raise ValueError("this rank is not in process_group; call this only on its members")

    def in_new_group(self) -> "Ranks":
        """Give the same ranks in a new group, for a thread to use while training uses the old."""
        if self._count == 1:
            return self
        members = dist.get_process_group_ranks(self.group or dist.group.WORLD)
        is_part = len(members) < dist.get_world_size()
        return Ranks(dist.new_group(members, backend="gloo", use_local_synchronization=is_part))

    def scatter(self, local: Callable[[], T], combine: Callable[[list[T]], list[R]]) -> R:
        """Call `local` on each rank, and on the first `combine` the results into one for each."""
        if self._count == 1:
            return combine([local()])[0]
        raised: list[Exception] = []

        def attempt(call: Callable[[], Any]) -> Any:
            try:
                return call()
            except Exception as error:
                raised.append(error)
                return _RankFailure(self._rank, _picklable(error))

        first = dist.get_global_rank(self.group or dist.group.WORLD, 0)
        results: Any = None if self._rank else [None] * self._count
        dist.gather_object(attempt(local), results, first, self.group)
        answers, received = None, [None]
        if results:
            failures = [each for each in results if isinstance(each, _RankFailure)]
            answers = failures[0] if failures else attempt(lambda: combine(results))
            if isinstance(answers, _RankFailure):
                answers = [answers] * self._count
        dist.scatter_object_list(received, answers, first, self.group)
        answer: Any = received[0]
        if isinstance(answer, _RankFailure):
            error = raised.pop() if answer.rank == self._rank else answer.error
            error.add_note(f"This happened on rank {answer.rank}.")
            raise error
        return answer  # type: ignore[no-any-return]

    def agree(self, local: Callable[[], T], combine: Callable[[list[T]], R]) -> R:
        """Like `scatter`, with one answer for all."""
        return self.scatter(local, lambda results: [combine(results)] * len(results))

    def on_first(self, call: Callable[[], R]) -> R:
        """Make the call on the first rank, and give its result to all."""
        return self.agree(lambda: None, lambda _: call())

    def on_each(self, call: Callable[[], R]) -> R:
        """Make the call on each rank, which keeps its result. Return once all have ended."""
        results: list[R] = []
        self.agree(lambda: results.append(call()), lambda _: None)
        return results.pop()
