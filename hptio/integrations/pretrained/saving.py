"""`save_pretrained`: lets a library save a model, and packs its weights straight from memory."""

import ctypes
import errno
import json
import os
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import safetensors

from hptio.checkpoint import StoredTensor
from hptio.compress import Compress
from hptio.folders.options import SaveOptions
from hptio.formats import safetensors as safetensors_format
from hptio.formats.common.raw import RawTensor
from hptio.formats.common.writing import Content
from hptio.formats.registry import SAFETENSORS
from hptio.formats.safetensors import virtual_file
from hptio.integrations.pretrained.intercept import SERIALIZE_FILE
from hptio.integrations.pretrained.sources import hub_url
from hptio.packing.saving import packed_folder
from hptio.storage import platform
from hptio.storage.folder import LocalFolder, StorageOptions, WritableFolder
from hptio.storage.locating import writable_folder
from hptio.storage.publish.folder import staging_folder
from hptio.storage.publish.temporaries import work_folder
from hptio.storage.source import BytesSource, Source
from hptio.storage.stored import is_file
from hptio.storage.urls import writable_path

# Each would have the library use weights on the disk, which it has not written.
_REFUSED_KEYWORDS = ("push_to_hub", "distributed_checkpoint", "use_flashpack")
#: PEFT adds to the model card that it finds in the folder.
_MODEL_CARD = "README.md"


def tensor_from_spec(spec: Any) -> StoredTensor:
    """Wrap the memory of safetensors' `TensorSpec`, which is valid only during its call."""
    memory = (ctypes.c_ubyte * spec.data_len).from_address(spec.data_ptr) if spec.data_len else b""
    dtype = safetensors_format.DTYPES[spec.dtype]
    return RawTensor(BytesSource(memoryview(memory)), 0, dtype, tuple(spec.shape), spec.data_len)


def _stock_header(tensors: Mapping[str, StoredTensor], metadata: dict[str, str] | None) -> bytes:
    """Give the header that safetensors would write. It is asked for its order of tensors."""
    empty = {
        name: safetensors.TensorSpec(
            dtype=str(tensor.dtype.torch).removeprefix("torch."), shape=[0], data_ptr=8, data_len=0
        )
        for name, tensor in tensors.items()
    }
    fields = json.loads(
        safetensors.serialize(empty, metadata=metadata)[safetensors_format.LENGTH.size :]
    )
    position = 0
    for name in filter(tensors.__contains__, fields):
        start, position = position, position + tensors[name].nbytes
        fields[name].update(shape=tensors[name].shape, data_offsets=(start, position))
    text = json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode()
    return text + b" " * (-len(text) % 8)


def virtual_safetensors(
    tensors: dict[str, StoredTensor], metadata: dict[str, str] | None, name: str
) -> Source:
    """Give the bytes that safetensors would write, without a copy of the tensors."""
    layout = _stock_header(tensors, metadata)
    return virtual_file(Content(tensors, dict(metadata or {}), safetensors_header=layout), name)


def _new_file_mode(folder: str) -> int:
    """Give the permissions of a new file, from those of a new folder."""
    return os.stat(folder).st_mode & 0o666


def _work_folder(dest: WritableFolder, stack: ExitStack) -> str:
    """Make a folder for the library to write in, with the name of `dest` and on its disk."""
    if isinstance(dest, LocalFolder):
        parent = stack.enter_context(staging_folder(dest.name, durable=False))
    else:
        parent = stack.enter_context(work_folder())
    work = os.path.join(parent, os.path.basename(os.path.abspath(dest.name)) or "model")
    os.mkdir(work)
    with suppress(FileNotFoundError), closing(dest.open(_MODEL_CARD)) as source:
        Path(work, _MODEL_CARD).write_bytes(source.read(0, source.size))
    return work


def save_pretrained(
    obj: Any,
    dest: str | os.PathLike[str],
    *,
    base: Any = None,
    compress: Compress | str | None = None,
    storage_options: StorageOptions = None,
    **kwargs: Any,
) -> None:
    """Write what `obj.save_pretrained(dest, **kwargs)` writes, as `pack` would leave it.

    The weights go from memory into `.hpt` files, and `unpack` gives the library's own files. Each
    model replaces the earlier weights of its name in `dest`, packed or plain, at one stroke.

    Args:
        obj: A model or a pipeline of transformers, diffusers, sentence-transformers or PEFT.
        dest: A folder, or its URL in an object store.
        base: A folder or a name on the Hub. Each model is stored as a delta over its counterpart.
        compress: An algorithm's name, or a `Compress`.
        storage_options: For the file system of a URL.
        **kwargs: For the library, such as `max_shard_size` or `variant`.

    Raises:
        ValueError: For `push_to_hub`, `distributed_checkpoint` and `use_flashpack`.
        FormatError: If it would replace the base of a delta, or `dest` holds a `model.hpt`.

    Example:
        >>> import os
        >>> from transformers import AutoModel, GPT2Config
        >>> hptio.save_pretrained(AutoModel.from_config(GPT2Config(n_layer=1, n_embd=12)), "model")
        >>> sorted(os.listdir("model"))
        ['.hptio.json', 'config.json', 'model.safetensors.hpt']
    """
    if not hasattr(obj, "save_pretrained") or isinstance(obj, type):
        raise TypeError(f"expected a model that has save_pretrained, found a {type(obj).__name__}")
    for keyword in filter(kwargs.get, _REFUSED_KEYWORDS):
        raise ValueError(f"{keyword}=True cannot be used with hptio.save_pretrained")
    path = writable_path(dest)
    folder = writable_folder(path, storage_options)
    if is_file(path):
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), path)
    base = None if base is None else hub_url(base)
    options = SaveOptions(base=base, compress=compress, storage_options=storage_options)
    with packed_folder(folder, options) as packed, ExitStack() as stack:
        work = _work_folder(folder, stack)

        def serialize_file(tensor_dict: Any, filename: Any, metadata: Any = None) -> None:
            tensors = {name: tensor_from_spec(spec) for name, spec in tensor_dict.items()}
            name = platform.slashed(os.path.relpath(filename, work))
            packed.pack(
                name,
                virtual_safetensors(tensors, metadata, name),
                SAFETENSORS,
                _new_file_mode(work),
            )

        with SERIALIZE_FILE.redirect(work, serialize_file):
            obj.save_pretrained(work, **kwargs)
        packed.add_tree(work)
