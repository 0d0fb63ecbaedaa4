"""Writers of the formats that hptio only reads. Each takes arrays by name, and a path.

Where the maker is too heavy for CI, the writer follows it, and `fixtures/makers` has its own files.
"""

import gzip
import io
import json
import pickle
import struct
import tarfile
import tempfile
import warnings
import zipfile
from pathlib import Path

import gguf
import h5py
import msgpack
import numpy as np
import onnx
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import zstandard

from tests.support.tensors import each, to_torch, torch_bytes


def module_of(arrays):
    root = torch.nn.Module()
    for name, array in arrays.items():
        *parents, last = name.split(".")
        module = root
        for parent in parents:
            if not hasattr(module, parent):
                module.add_module(parent, torch.nn.Module())
            module = getattr(module, parent)
        module._buffers[last] = to_torch(array)  # Some names are also those of methods.
    return root


def whole_module(arrays, path):
    torch.save(module_of(arrays), path)


def script_bytes(module):
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        is_scripted = isinstance(module, torch.jit.ScriptModule)
        torch.jit.save(module if is_scripted else torch.jit.script(module), file)
    return file.getvalue()


def torchscript(arrays, path):
    path.write_bytes(script_bytes(module_of(arrays)))


def tar_bytes(members, **options):
    """Without the padding to 10 KiB, so that no truncation is harmless."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", **options) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
        end = archive.offset + tarfile.BLOCKSIZE
    return file.getvalue()[:end]


def first_torch_members(tree, tensors):
    """No torch since 2017 writes this, and `torch.load` still reads it."""

    def pickled(*values):
        return b"".join(pickle.dumps(value, 2) for value in values)

    storages, views = pickled(len(tensors)), pickled(len(tensors))
    for number, tensor in enumerate(tensors):
        cls = getattr(torch, tensor.type().removeprefix("torch.").replace("Tensor", "Storage"))
        storage = tensor.untyped_storage()
        data = torch.empty(0, dtype=torch.uint8).set_(storage).numpy().tobytes()
        length = struct.pack("<q", len(data) // tensor.element_size())
        storages += pickled((2 * number, "cpu", cls)) + length + data
        numbers = *tensor.shape, *tensor.stride(), tensor.storage_offset()
        views += pickled((2 * number + 1, 2 * number, torch.FloatTensor))
        views += struct.pack(f"<i4x{len(numbers)}q", tensor.ndim, *numbers)
    keys = {id(tensor): str(2 * number + 1) for number, tensor in enumerate(tensors)}
    pickler = pickle.Pickler(file := io.BytesIO(), 2)
    pickler.persistent_id = lambda value: keys.get(id(value))
    pickler.dump(tree)
    return {
        "sys_info": pickled({"protocol_version": 1000, "little_endian": True}),
        "pickle": file.getvalue(),
        "tensors": views,
        "storages": storages + pickled([]),
    }


def first_torch(arrays, path):
    state = each(to_torch, arrays)
    path.write_bytes(tar_bytes(first_torch_members(state, list(state.values()))))


def pickle_of(protocol, convert=lambda array: array):
    def write(arrays, path):
        with open(path, "wb") as file:
            pickle.dump(each(convert, arrays), file, protocol)

    return write


def object_npy(arrays, path):
    with open(path, "wb") as file:
        np.save(file, arrays)


def nemo(arrays, path):
    weights = torch_bytes(each(to_torch, arrays))
    path.write_bytes(tar_bytes({"./model_config.yaml": b"a: 1", "./model_weights.ckpt": weights}))


def flax_bytes(tree):
    def extension(array):
        return msgpack.ExtType(1, msgpack.packb((array.shape, array.dtype.name, array.tobytes())))

    return msgpack.packb(tree, default=extension)


def flax(arrays, path):
    path.write_bytes(flax_bytes(arrays))


def gzipped(arrays, path):
    path.write_bytes(gzip.compress(torch_bytes(each(to_torch, arrays)), 1, mtime=0))


def in_zstd(arrays, path):
    data = safetensors.torch.save(each(to_torch, arrays))
    path.write_bytes(zstandard.ZstdCompressor(1, write_checksum=True).compress(data))


def hdf5(arrays, path, **options):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, **(options if array.size > 1 else {}))


def chunked_hdf5(arrays, path):
    hdf5(arrays, path, compression="gzip", compression_opts=1, shuffle=True)


def keras(arrays, path):
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(path, "w") as archive:
        hdf5(arrays, weights := Path(folder, "model.weights.h5"))
        archive.writestr(zipfile.ZipInfo("metadata.json"), json.dumps({"keras_version": "3"}))
        archive.writestr(zipfile.ZipInfo(weights.name), weights.read_bytes())


def onnx_model(initialisers, nodes=(), **options):
    graph = onnx.helper.make_graph(nodes, "graph", [], [], initialisers, **options)
    return onnx.helper.make_model(graph)


def _initialisers(arrays):
    return [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()]


def inline_onnx(arrays, path):
    path.write_bytes(onnx_model(_initialisers(arrays)).SerializeToString())


def external_onnx(arrays, folder):
    folder.mkdir()
    options = {"save_as_external_data": True, "location": "model.onnx_data", "size_threshold": 1}
    onnx.save(onnx_model(_initialisers(arrays)), folder / "model.onnx", **options)


def split_gguf(arrays, folder):
    folder.mkdir()
    writer = gguf.GGUFWriter(folder / "m.gguf", "llama", split_max_tensors=-(-len(arrays) // 3))
    for name, array in arrays.items():
        if array.dtype.name == "bfloat16":
            writer.add_tensor(
                name, array.view(np.float16), raw_dtype=gguf.GGMLQuantizationType.BF16
            )
        else:
            writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def distcp(arrays, folder):
    with warnings.catch_warnings(action="ignore"):
        writer = dcp.FileSystemWriter(folder, thread_count=2, sync_files=False)
        dcp.save(each(to_torch, arrays), storage_writer=writer, no_dist=True)


def zero_of(stage, ranks=3):
    def partitions(flat):
        share = -(-len(flat) // ranks)
        padded = torch.cat([flat, flat.new_zeros(share * ranks - len(flat))])
        return [part.clone() for part in padded.reshape(ranks, share)]

    def write(arrays, folder):
        folder.mkdir()
        flats = [to_torch(array).reshape(-1) for array in arrays.values()]
        if stage == 3:
            key, first = "fp32_flat_groups", "zero_pp_rank_0_"
            parts = [torch.cat(own) for own in zip(*map(partitions, flats), strict=True)]
        else:
            key, first, parts = "single_partition_of_fp32_groups", "", partitions(torch.cat(flats))
        for rank, part in enumerate(parts):
            optimizer = {"zero_stage": stage, "partition_count": ranks, key: [part]}
            state = {"optimizer_state_dict": optimizer, "ds_version": "0"}
            torch.save(state, folder / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
        shapes = {name: torch.Size(array.shape) for name, array in arrays.items()}
        model = {"module": {}, "param_shapes": [shapes], "buffer_names": [], "shared_params": {}}
        torch.save(model | {"ds_version": "0"}, folder / f"{first}mp_rank_00_model_states.pt")

    return write
