"""Steps that the ranks of a job take together. A failure on one is raised on all."""

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from hptio.errors import HptioError

T = TypeVar("T")
R = TypeVar("R")


class _Failure(NamedTuple):
    rank: int
    error: Exception


def _sendable(error: Exception) -> Exception:
    """An error that cannot be pickled would leave the other ranks waiting."""
    try:
        return pickle.loads(pickle.dumps(error))  # type: ignore[no-any-return]
    except Exception:
        return HptioError(repr(error))


class Ranks:
    """Those of a process group, by default all. Outside a job, this process is the only one."""

    def __init__(self, group: Any = None) -> None:
        self.group = group
        self._count = dist.get_world_size(group) if dist.is_initialized() else 1
        self._rank = dist.get_rank(group) if dist.is_initialized() else 0
        if self._rank < 0:
            raise ValueError("this rank is not in process_group; call this only on those that are")

    def apart(self) -> "Ranks":
        """The same ranks in a new group, which a thread can use while training uses the old."""
        if self._count == 1:
            return self
        members = dist.get_process_group_ranks(self.group or dist.group.WORLD)
        is_part = len(members) < dist.get_world_size()
        return Ranks(dist.new_group(members, backend="gloo", use_local_synchronization=is_part))

    def scatter(self, own: Callable[[], T], central: Callable[[list[T]], list[R]]) -> R:
        """Each rank calls `own`. From their results, the first makes an answer for each."""
        if self._count == 1:
            return central([own()])[0]
        raised: list[Exception] = []

        def attempt(call: Callable[[], Any]) -> Any:
            try:
                return call()
            except Exception as error:
                raised.append(error)
                return _Failure(self._rank, _sendable(error))

        first = dist.get_global_rank(self.group or dist.group.WORLD, 0)
        offers: Any = None if self._rank else [None] * self._count
        dist.gather_object(attempt(own), offers, first, self.group)
        answers, received = None, [None]
        if offers:
            failures = [each for each in offers if isinstance(each, _Failure)]
            answers = failures[0] if failures else attempt(lambda: central(offers))
            answers = [answers] * self._count if isinstance(answers, _Failure) else answers
        dist.scatter_object_list(received, answers, first, self.group)
        answer: Any = received[0]
        if isinstance(answer, _Failure):
            error = raised.pop() if answer.rank == self._rank else answer.error
            error.add_note(f"This happened on rank {answer.rank}.")
            raise error
        return answer  # type: ignore[no-any-return]

    def agree(self, own: Callable[[], T], central: Callable[[list[T]], R]) -> R:
        """Like `scatter`, with one answer for all."""
        return self.scatter(own, lambda offers: [central(offers)] * len(offers))

    def on_first(self, call: Callable[[], R]) -> R:
        """Only the first rank makes the call, and all get its result."""
        return self.agree(lambda: None, lambda _: call())

    def on_each(self, call: Callable[[], R]) -> R:
        """Each rank makes the call and keeps its result. None returns before all have ended."""
        results: list[R] = []
        self.agree(lambda: results.append(call()), lambda _: None)
        return results.pop()
