"""The drop-in's writers, which give a file the very header that the library would."""

import ctypes
import io
import os
from collections.abc import Mapping
from typing import Any, TypeAlias

from safetensors import SafetensorError, TensorSpec

from hptio.api.saving import prepare_save
from hptio.checkpoint.tree import is_flat
from hptio.folders.options import SaveOptions
from hptio.folders.save_queue import wait_for_background
from hptio.formats import safetensors as safetensors_format
from hptio.formats.common.writing import check_dtypes, flatten
from hptio.formats.registry import HPT, SAFETENSORS
from hptio.safetensors.compat import as_safetensor_error
from hptio.safetensors.opening import Filename, as_filename
from hptio.storage import platform
from hptio.storage.publish.file import Dest
from hptio.tensor import Tensor
from hptio.tensor.frameworks import framework_of

Metadata: TypeAlias = dict[str, str] | None

# The library stores tensors by dtype in this order, and then by name.
_DTYPE_ORDER = [
    *("U64", "I64", "F64", "C64", "F32", "U32", "I32", "BF16", "F16", "U16", "I16"),
    *("F8_E5M2FNUZ", "F8_E4M3FNUZ", "F8_E8M0", "F8_E4M3", "F8_E5M2", "I8", "U8"),
    *("F6_E3M2", "F6_E2M3", "F4", "BOOL"),
]
_RANKS = {safetensors_format.DTYPES[code]: rank for rank, code in enumerate(_DTYPE_ORDER)}


def _save(tensors: Mapping[str, Any], dest: Dest, metadata: Metadata, format: str) -> None:
    for name, value in tensors.items():
        if not isinstance(name, str):
            raise TypeError(f"a tensor's name must be a str, not {name!r}")
        if not framework_of(type(value)):
            raise TypeError(f"{name!r} must be a tensor, not a {type(value).__name__}")
    if safetensors_format.METADATA_KEY in tensors:
        raise SafetensorError(f"safetensors reserves the name {safetensors_format.METADATA_KEY!r}")
    with as_safetensor_error(OSError):
        # The library does not wait for the disk either.
        options = SaveOptions(format=format, metadata=metadata, durable=False)
        saving = prepare_save(dict(tensors), dest, options)
        content = saving.content
        stored = content.root if is_flat(content.root) else flatten(content.root, "safetensors")
        check_dtypes(stored, _RANKS, "safetensors")
        order = sorted(sorted(stored), key=lambda name: _RANKS[stored[name].dtype])
        content.names_by_offset, entries = order, safetensors_format.lay_out(stored, order)
        content.safetensors_header = safetensors_format.render_header(
            entries, None if metadata is None else content.metadata
        )
        saving.write()


def to_bytes(tensors: Mapping[str, Any], metadata: Metadata) -> bytes:
    _save(tensors, file := io.BytesIO(), metadata, SAFETENSORS.name)
    return file.getvalue()


def to_file(tensors: Mapping[str, Any], filename: Filename, metadata: Metadata) -> None:
    """Save as `.hpt` if that is the suffix, and otherwise as safetensors."""
    name = as_filename(filename)
    if os.path.isdir(name) or name.endswith(platform.SEPARATORS):
        raise SafetensorError(f"{name} is a folder; name a file")
    wait_for_background(name)
    format = HPT if name.lower().endswith(HPT.suffix) else SAFETENSORS
    _save(tensors, name, metadata, format.name)


def _at_address(spec: TensorSpec) -> Tensor:
    """A tensor over the raw memory that a spec points to."""
    dtype, shape = safetensors_format.DTYPES[spec.dtype], tuple(spec.shape)
    if dtype.nbytes(shape) != spec.data_len:
        raise SafetensorError(f"{spec.data_len:,} bytes do not fit {spec.dtype} of shape {shape}")
    data = (ctypes.c_ubyte * spec.data_len).from_address(spec.data_ptr) if spec.data_len else b""
    return Tensor.frombuffer(memoryview(data).cast("B"), dtype, shape)


def serialize_file(
    tensor_dict: dict[str, TensorSpec], filename: Filename, metadata: Metadata = None
) -> None:
    """Save raw memory, as `.hpt` if that is the suffix, and otherwise as safetensors.

    Args:
        tensor_dict: Where each tensor lies. That memory must outlive the call.
        filename: A path or a URL. The file is replaced whole or not at all.
        metadata: Strings by string, kept in the header.

    Raises:
        SafetensorError: If a length does not fit its shape, or the file cannot be written.

    Example:
        >>> from hptio.safetensors import TensorSpec, serialize_file
        >>> w = np.ones(2, np.float32)
        >>> spec = TensorSpec(dtype="float32", shape=[2], data_ptr=w.ctypes.data, data_len=8)
        >>> serialize_file({"w": spec}, "model.hpt")
        >>> hptio.load("model.hpt", framework="numpy")
        {'w': array([1., 1.], dtype=float32)}
    """
    to_file({name: _at_address(spec) for name, spec in tensor_dict.items()}, filename, metadata)
