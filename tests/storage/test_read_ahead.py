"""Tensors that are made of others fetch from afar in few requests, and each byte once."""

import threading
from dataclasses import dataclass
from typing import Annotated
from unittest import mock

import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import hptio
from hptio import Map
from hptio.storage.prefetch import OPEN_SOURCES
from hptio.storage.remote import Backend
from tests.folders.test_ranks_format import write_folder
from tests.support import assert_same, weights

ARRAY = weights((1536, 1024))


@pytest.fixture
def fetched():
    """The size of each request."""
    sizes, original = [], MemoryFileSystem.cat_file

    def cat_file(*arguments, **options):
        data = original(*arguments, **options)
        sizes.append(len(data))
        return data

    with mock.patch.object(MemoryFileSystem, "cat_file", cat_file):
        yield sizes


def large(sizes):
    return [size for size in sizes if size > 200_000]


@pytest.mark.parametrize("cuts", [[[768, 768], [1024]], [[1536], [512, 512]]])
def test_ranks(tmp_path, fetched, cuts):
    write_folder(tmp_path / "ranks", {"w": ARRAY}, {"w": cuts})
    MemoryFileSystem().put(str(tmp_path / "ranks"), f"/{tmp_path.name}", recursive=True)
    hptio.convert(f"memory://{tmp_path.name}", tmp_path / "whole.npz")
    assert_same(np.load(tmp_path / "whole.npz")["w"], ARRAY)
    assert len(large(fetched)) == 2 and sum(fetched) < 1.1 * ARRAY.nbytes


def test_shards_are_opened_together_and_all_closed_after_a_failure(monkeypatch):
    tree, url = {name: np.full(4, ord(name)) for name in "abc"}, "memory://together/"
    hptio.save(tree, url, max_shard_size=1)
    together, open_file, sources = threading.Barrier(3, timeout=60), Backend.open, []

    def open_together(store, path):
        if "-of-" in path:
            together.wait()
        sources.append(source := open_file(store, path))
        return source

    monkeypatch.setattr(Backend, "open", open_together)
    assert_same(hptio.load(url), tree)
    MemoryFileSystem().rm(f"{url}*-00001-of-*")
    with pytest.raises(hptio.CorruptError, match="missing"):
        hptio.open(url)
    for thread in threading.enumerate():
        if thread.name == "hptio-request":
            thread.join()
    assert len(sources) == 4 + 3 and not set(sources) & set(OPEN_SOURCES)


def test_selections(fetched):
    @dataclass
    class Net(hptio.FromSafeTensors):
        a: Annotated[np.ndarray, Map("w", select=np.s_[:512])]
        b: Annotated[np.ndarray, Map("w", select=np.s_[512:1024])]
        c: Annotated[np.ndarray, Map("w", select=np.s_[1024:], transpose=True)]

    hptio.save({"w": ARRAY}, "memory://selections/x.safetensors")
    fetched.clear()
    net = Net.from_safetensors("memory://selections/x.safetensors")
    assert_same(net, Net(ARRAY[:512], ARRAY[512:1024], ARRAY[1024:].T))
    assert len(large(fetched)) == 1 and sum(fetched) < 1.1 * ARRAY.nbytes
