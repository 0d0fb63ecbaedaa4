"""The number of threads for a job. In tuning, its largest tensor stands for its compression."""

from collections.abc import Mapping, Sequence
from operator import attrgetter

from hptio.checkpoint import StoredTensor
from hptio.compress.settings import Settings
from hptio.runtime.machine import usable_cpus
from hptio.runtime.workers import Workers
from hptio.tuning import TUNED_VALUES, LoadThreads, SaveThreads, tuned_value

_nbytes = attrgetter("nbytes")
# With smaller tensors the time goes on Python, and threads would only wait for its lock.
_LEAST_MEAN_BYTES = 1024


def _fit_to_sizes(workers: Workers, tensors: Sequence[StoredTensor]) -> int:
    """Returns the job's size in bytes."""
    nbytes: int = sum(map(_nbytes, tensors))
    if nbytes < _LEAST_MEAN_BYTES * len(tensors):
        workers.at_most(1)
    return nbytes


def fit_to_load(workers: Workers, tensors: Sequence[StoredTensor]) -> None:
    nbytes = _fit_to_sizes(workers, tensors)
    if TUNED_VALUES and tensors:
        meta = max(tensors, key=_nbytes).meta
        workers.at_most(tuned_value(LoadThreads(nbytes, meta.algo, meta.level, usable_cpus())))


def fit_to_save(workers: Workers, settings: Mapping[StoredTensor, Settings]) -> None:
    tensors = list(settings)
    nbytes = _fit_to_sizes(workers, tensors)
    if TUNED_VALUES and tensors:
        algo, level, _ = settings[max(tensors, key=_nbytes)]
        workers.at_most(tuned_value(SaveThreads(nbytes, algo, level, usable_cpus())))
