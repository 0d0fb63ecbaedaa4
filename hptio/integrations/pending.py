"""The background work of a training run: saves, and what must wait until they have succeeded."""

import logging
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from hptio.training.outcomes import Outcome


def _raise_first_failure(futures: list[Future[None]]) -> None:
    """Wait for all. The first failure stands for the others, which count as seen."""
    for failure in [future.exception() for future in futures]:
        if failure is not None:
            raise failure


class Pending:
    """A copy in another process, forked or pickled, has nothing to wait for."""

    def __init__(self) -> None:
        self._by_process: dict[int, list[Future[None]]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Pending, ()

    def __bool__(self) -> bool:
        return not all(future.done() for future in self._futures)

    @property
    def _futures(self) -> list[Future[None]]:
        return self._by_process.setdefault(os.getpid(), [])

    def add(self, future: Future[None]) -> None:
        self._futures.append(future)

    def then(
        self, job: Callable[[], object], cleanup: AbstractContextManager[Any] | None = None
    ) -> None:
        """Run `job` if all before it succeeds. In any case, exit `cleanup` afterwards."""
        before, outcome = list(self._futures), Outcome()

        def work() -> None:
            with cleanup or nullcontext():
                _raise_first_failure(before)
                try:
                    job()
                except Exception as error:
                    # Nobody may wait for it until hours of training later.
                    logging.getLogger("hptio").error("a checkpoint was not finished: %r", error)
                    raise

        def run() -> None:
            try:
                work()
            except BaseException as error:
                outcome.set_exception(error)
            else:
                outcome.set_result(None)

        pool = ThreadPoolExecutor(1, "hptio-checkpoint")
        pool.submit(run)
        self.add(outcome)
        pool.shutdown(wait=False)

    def wait(self) -> None:
        """Raises the first failure, once."""
        wait(self._futures)  # If this is interrupted, all is still pending.
        _raise_first_failure(self._by_process.pop(os.getpid()))
