"""Each format as its own library writes and reads it. Nothing here calls hptio's formats."""

import io
import json
import math
import zlib
from collections.abc import Callable
from typing import NamedTuple

import gguf
import numpy as np
import safetensors.torch
import torch

import hptio
from hptio import DType
from tests.support import NUMERIC, writers
from tests.support.tensors import each, from_torch, to_torch, torch_bytes

__all__ = ["each", "from_torch", "to_torch", "torch_bytes"]

FTZ_DTYPES = {
    **{f"{dtype.kind[0]}{dtype.bits}": dtype for dtype in NUMERIC if "int" in dtype.kind},
    **{"f16": DType.float16, "f32": DType.float32, "f64": DType.float64, "bf16": DType.bfloat16},
    **{"bool": DType.bool, "c32": DType.complex64, "c64": DType.complex128},
}
WINDOW_BITS = {"Gzip": 31, "Zlib": 15, "Deflate": -15}


def write_gguf(tensors, path, fields=lambda writer: None, **options):
    """A tensor is an array, or its blocks and their type."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    fields(writer)
    for name, tensor in tensors.items():
        array, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        if array.dtype.name == "bfloat16":
            array, kind = array.view(np.float16), gguf.GGMLQuantizationType.BF16
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def ftz_bytes(document, chunks=b""):
    text = document if isinstance(document, str) else json.dumps(document)
    return b"FASTTENSOR%20d" % (30 + len(chunks)) + chunks + text.encode()


def ftz_record(shape, dtype, indices, algo="NoCompression", **fields):
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    record = {"begin": 0, "name": "", "shape": shape, "strides": strides, "size": math.prod(shape)}
    record |= {"dtype": dtype, "compress_algo": algo, "endian": "Native", "indices": indices}
    return record | fields


def write_ftz(arrays, path):
    names = {dtype: name for name, dtype in FTZ_DTYPES.items()}
    document, chunks = {}, b""
    for name, array in arrays.items():
        chunk = zlib.compress(array.tobytes(), 1)
        indices = [[0, 30 + len(chunks), len(chunk), array.nbytes]]
        document[name] = ftz_record(array.shape, names[DType(array.dtype)], indices, "Zlib")
        chunks += chunk
    path.write_bytes(ftz_bytes(document, chunks))


def read_as_hpt_would(data):
    """Hpt's readers are Rust. This one demands all that any version of them does."""

    def tensor(record):
        if "indices" not in record:
            return record
        saver = "compress_algo" in record
        own = {"name", "compress_algo", "sizeof"} if saver else {"compression_algo", "phantom"}
        assert own | {"begin", "shape", "strides", "size", "dtype", "endian"} <= record.keys()
        shape, dtype = record["shape"], FTZ_DTYPES[record["dtype"].replace("size", "64")].numpy
        assert shape and record["size"] == math.prod(shape) and record["endian"] != "Big"
        assert record["strides"] == [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        algo, raw = record["compress_algo" if saver else "compression_algo"], b""
        for first_row, offset, stored, size in record["indices"]:
            chunk = data[offset : offset + stored]
            chunk = zlib.decompress(chunk, WINDOW_BITS[algo]) if algo in WINDOW_BITS else chunk
            assert len(chunk) == size and first_row * shape[-1] * dtype.itemsize == len(raw)
            raw += chunk
        if saver:
            assert record["sizeof"] == dtype.itemsize
            assert len({size for *_, size in record["indices"][:-1]}) <= 1
        return np.frombuffer(raw, dtype).reshape(() if "hptio_scalar" in record else shape)

    def no_constant(name):
        raise AssertionError(f"{name} is not JSON")

    return json.loads(data[int(data[10:30]) :], object_hook=tensor, parse_constant=no_constant)


def _save_numpy(save):
    def write(arrays, path):
        with open(path, "wb") as file:
            save(file, **arrays)

    return write


class Library(NamedTuple):
    dtypes: set
    write: Callable
    #: None for what hptio does not write.
    read: Callable | None = None
    #: Whether it writes a folder.
    is_folder: bool = False
    #: Whether a name may have any characters.
    any_name: bool = True


ALL = set(NUMERIC)
NUMPY = {dtype for dtype in ALL if dtype != "bfloat16" and "float8" not in dtype}
LEGACY = {dtype for dtype in NUMPY if dtype.kind != "uint"} | {DType.uint8, DType.bfloat16}
LIBRARIES = {
    "hpt": Library(
        ALL,
        lambda arrays, path: hptio.save(arrays, path, format="hpt", durable=False),
        lambda path: hptio.load(path, framework="numpy"),
    ),
    "safetensors": Library(
        {dtype for dtype in ALL if dtype.safetensors},
        lambda arrays, path: safetensors.torch.save_file(each(to_torch, arrays), path),
        lambda path: each(from_torch, safetensors.torch.load_file(path)),
    ),
    "torch": Library(
        ALL,
        lambda arrays, path: torch.save(each(to_torch, arrays), path),
        lambda path: each(from_torch, torch.load(path, weights_only=True, mmap=True)),
    ),
    "legacy torch": Library(
        LEGACY,
        lambda arrays, path: torch.save(
            each(to_torch, arrays), path, _use_new_zipfile_serialization=False
        ),
    ),
    "npz": Library(
        NUMPY, _save_numpy(np.savez), lambda path: dict(np.load(io.BytesIO(path.read_bytes())))
    ),
    "deflated npz": Library(NUMPY, _save_numpy(np.savez_compressed)),
    "ftz": Library(
        set(FTZ_DTYPES.values()), write_ftz, lambda path: read_as_hpt_would(path.read_bytes())
    ),
    "gguf": Library(
        {dtype for dtype in ALL if dtype.kind in ("int", "float") and "float8" not in dtype},
        write_gguf,
    ),
}
LIBRARIES |= {
    "module in torch": Library(ALL, writers.whole_module),
    "first torch": Library(LEGACY - {DType.complex64, DType.complex128}, writers.first_torch),
    "torchscript": Library(LEGACY, writers.torchscript, any_name=False),
    "protocol 2 pickle": Library(ALL, writers.pickle_of(2)),
    "protocol 5 pickle": Library(ALL, writers.pickle_of(5)),
    "tensors in pickle": Library(ALL, writers.pickle_of(4, to_torch)),
    "object npy": Library(ALL, writers.object_npy),
    "nemo": Library(ALL, writers.nemo),
    "flax": Library(ALL, writers.flax),
    "torch+gzip": Library(ALL, writers.gzipped),
    "safetensors+zstd": Library(LIBRARIES["safetensors"].dtypes, writers.in_zstd),
    "hdf5": Library(NUMPY, writers.hdf5, any_name=False),
    "chunked hdf5": Library(NUMPY, writers.chunked_hdf5, any_name=False),
    "keras": Library(NUMPY, writers.keras, any_name=False),
    "onnx": Library(ALL, writers.inline_onnx),
    "external onnx": Library(ALL, writers.external_onnx, is_folder=True),
    "split gguf": Library(LIBRARIES["gguf"].dtypes, writers.split_gguf, is_folder=True),
    "distcp": Library(ALL, writers.distcp, is_folder=True),
    "stage 2 zero": Library({DType.float32}, writers.zero_of(2), is_folder=True),
    "stage 3 zero": Library({DType.float32}, writers.zero_of(3), is_folder=True),
}
