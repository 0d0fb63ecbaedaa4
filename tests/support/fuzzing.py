"""What must hold of any file at all: it reads, or raises one of our errors, in little memory."""

import tracemalloc
import warnings
from contextlib import suppress
from unittest import mock

import hptio
from hptio import HptioError
from hptio.cli import display
from hptio.commands.info import summarise
from hptio.formats.common import survey
from tests.support import MIB, saved


def surveying_everything():
    return mock.patch.object(survey, "SHORT_BYTES", 0)


def _slice_each(checkpoint):
    for tensor in checkpoint.values():
        if tensor.dtype.kind != "packed":
            tensor.framework = "numpy"
            assert tensor[...].shape == tensor.meta.shape
            tensor[(slice(None, None, -2),) * min(len(tensor.shape), 2)]


def _use(data):
    has_passed = False
    with surveying_everything(), suppress(HptioError), hptio.open(data):
        has_passed = True
    with hptio.open(data) as checkpoint:
        assert has_passed, "the survey refuses what the reader takes"
        size = len(data) if isinstance(data, bytes) else checkpoint.stored_bytes
        # No codec of ours shrinks a chunk further, and only views can add to that.
        assert sum(t.nbytes for t in set(checkpoint.values())) < 128 * MIB + 2**17 * size
        yield display.info(summarise(data), 80)
        for step in (
            lambda: hptio.load(data),
            lambda: hptio.load(data, verify=False),
            lambda: hptio.verify(data, threads=1),
            lambda: _slice_each(checkpoint),
        ):
            try:
                step()
            except HptioError as error:
                yield str(error)
        copy = saved(checkpoint, compress="none", threads=1)
    try:
        assert len(hptio.open(copy)) == len(checkpoint)
    except HptioError as error:
        raise AssertionError("what was written does not open") from error


def survives(data):
    """Whatever is said about the file must be safe to print, too."""
    texts = []
    tracemalloc.start()
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                texts.extend(_use(data))
            except HptioError as error:
                texts.append(str(error))
        assert tracemalloc.get_traced_memory()[1] < 64 * MIB
    finally:
        tracemalloc.stop()
    texts += [str(warning.message) for warning in caught]
    assert all(line.isprintable() for text in texts for line in text.split("\n")), texts
