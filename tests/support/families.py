"""Small models that are related as real ones are, and a store to put them in."""

import gguf
import numpy as np
import pytest

import hptio
from hptio.store.objects import Objects
from hptio.tensor import DType
from tests.support import weights

BFLOAT16 = DType.bfloat16.numpy


@pytest.fixture
def store(tmp_path):
    return hptio.Store(tmp_path / "store")


def model(seed=0, count=4, shape=(64, 256)):
    return {f"w{n}": weights(shape, "bfloat16", seed=100 * seed + n) for n in range(count)}


def tuned(base, seed, by=0.03):
    noise = (by * weights(w.shape, seed=(seed, n, 1)) for n, w in enumerate(base.values()))
    return {name: (w + next(noise)).astype(w.dtype) for name, w in base.items()}


def write(path, tensors, kind=None, **options):
    """Save by the suffix. `kind` is the type of a GGUF file's tensors, which get other names."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if kind is None:
        hptio.save(tensors, path, durable=False, **options)
        return path
    writer, kind = gguf.GGUFWriter(path, "test"), gguf.GGMLQuantizationType[kind]
    for name, values in tensors.items():
        half = values.astype(np.float16).astype(np.float32)
        writer.add_tensor(f"blk.{name}", gguf.quantize(half, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def bases_by_name(store):
    """For the file name of each object, those of its bases."""
    names = {member.id: member.name.rpartition("/")[2] for member in store.list()}
    return {names[each.id]: sorted(names[id] for id in each.bases) for each in store.list()}


def depths(store):
    """Of each object, by what its file says. A circle raises `RecursionError`."""
    objects = Objects(store.root)

    def depth(id):
        return max((1 + depth(base) for base in objects.info(id).bases), default=0)

    return [depth(id) for id in objects.ids()]
