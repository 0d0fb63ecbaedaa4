"""Choosing how many threads a load or a save uses.

A job's tuned number is looked up by its size, and by the compression of its largest tensor.
"""

from collections.abc import Mapping, Sequence
from operator import attrgetter

from hptio.checkpoint import StoredTensor
from hptio.compress.settings import Settings
from hptio.runtime.machine import usable_cpus
from hptio.runtime.workers import Workers
from hptio.tuning import TUNED_VALUES, LoadThreads, SaveThreads, tuned_value

_nbytes = attrgetter("nbytes")
# With smaller tensors the time goes on Python, and threads would only wait for the GIL.
_LEAST_MEAN_BYTES = 1024


def _limit_if_tiny(workers: Workers, tensors: Sequence[StoredTensor]) -> int:
    """Use one thread if the tensors are tiny. Returns the job's size in bytes."""
    nbytes: int = sum(map(_nbytes, tensors))
    if nbytes < _LEAST_MEAN_BYTES * len(tensors):
        workers.at_most(1)
    return nbytes


def limit_load_threads(workers: Workers, tensors: Sequence[StoredTensor]) -> None:
    """Lower the number of threads to what suits a load of these tensors."""
    nbytes = _limit_if_tiny(workers, tensors)
    if TUNED_VALUES and tensors:
        meta = max(tensors, key=_nbytes).meta
        workers.at_most(tuned_value(LoadThreads(nbytes, meta.algo, meta.level, usable_cpus())))


def limit_save_threads(workers: Workers, settings: Mapping[StoredTensor, Settings]) -> None:
    """Lower the number of threads to what suits a save with these settings."""
    tensors = list(settings)
    nbytes = _limit_if_tiny(workers, tensors)
    if TUNED_VALUES and tensors:
        algo, level, _ = settings[max(tensors, key=_nbytes)]
        workers.at_most(tuned_value(SaveThreads(nbytes, algo, level, usable_cpus())))
