"""The functions of `safetensors.torch`, for checkpoints of any format."""

from collections import defaultdict
from collections.abc import Container, Mapping
from typing import Any

import torch
from safetensors import torch as _library
from safetensors.torch import storage_ptr, storage_size

from hptio.safetensors.compat import private_names_of
from hptio.safetensors.opening import Filename, load_bytes, safe_open
from hptio.safetensors.saving import Metadata, to_bytes, to_file

__all__ = [
    "load",
    "load_file",
    "load_model",
    "save",
    "save_file",
    "save_model",
    "storage_ptr",
    "storage_size",
]
__getattr__ = private_names_of(_library)


def load_file(
    filename: Filename, device: str | int = "cpu", *, backend: str = "mmap"
) -> dict[str, torch.Tensor]:
    """Load a checkpoint of any format, in the order of its data.

    Args:
        filename: What `hptio.open` takes by name. `X.hpt` stands in for an absent `X`.
        device: Where the tensors go.
        backend: With "mmap", tensors on the host map a plain safetensors file copy-on-write.
            "pread" always gives memory of their own.

    Raises:
        SafetensorError: If the file is damaged, or not a checkpoint.
        FileNotFoundError: If there is no such file.

    Example:
        >>> from hptio.safetensors.torch import load_file
        >>> hptio.save({"w": np.ones(2, np.float32)}, "model.npz")
        >>> load_file("model.npz")
        {'w': tensor([1., 1.])}
    """
    with safe_open(filename, "pt", device, backend=backend) as file:
        return file.get_tensors()


def load(data: bytes) -> dict[str, torch.Tensor]:
    """Load a checkpoint of any format from memory.

    Args:
        data: The content of a file.

    Raises:
        SafetensorError: If it is damaged, or not a checkpoint.

    Example:
        >>> import torch
        >>> from hptio.safetensors.torch import load, save
        >>> load(save({"w": torch.ones(2)}))
        {'w': tensor([1., 1.])}
    """
    return load_bytes(data, "pt")


def save_file(
    tensors: dict[str, torch.Tensor], filename: Filename, metadata: Metadata = None
) -> None:
    """Save as `.hpt` if that is the suffix, and otherwise as safetensors.

    Args:
        tensors: Dense and contiguous tensors by name.
        filename: A path or a URL. The file is replaced whole or not at all.
        metadata: Strings by string, kept in the header.

    Raises:
        SafetensorError: If safetensors lacks a dtype, or the file cannot be written.
        ValueError: If a value is not a dense, contiguous tensor.
        RuntimeError: If tensors overlap in memory. `save_model` takes those.

    Example:
        >>> import torch
        >>> from hptio.safetensors.torch import save_file
        >>> save_file({"w": torch.ones(2)}, "model.hpt", {"step": "7"})
        >>> hptio.safetensors.safe_open("model.hpt", "pt").metadata()
        {'step': '7'}
    """
    to_file(_checked(tensors), filename, metadata)


def save(tensors: dict[str, torch.Tensor], metadata: Metadata = None) -> bytes:
    """The bytes of a safetensors file.

    Args:
        tensors: Dense and contiguous tensors by name.
        metadata: Strings by string, kept in the header.

    Raises:
        SafetensorError: If safetensors lacks a dtype.
        ValueError: If a value is not a dense, contiguous tensor.
        RuntimeError: If tensors overlap in memory. `save_model` takes those.

    Example:
        >>> import torch
        >>> from hptio.safetensors.torch import save
        >>> save({"w": torch.ones(2)})[8:27]
        b'{"w":{"dtype":"F32"'
    """
    return to_bytes(_checked(tensors), metadata)


def load_model(
    model: torch.nn.Module,
    filename: Filename,
    strict: bool = True,
    device: str | int = "cpu",
    *,
    backend: str = "mmap",
) -> tuple[set[str], list[str]]:
    """Load a model whose file holds only one of each group of tied tensors.

    Args:
        model: What to fill, through its `load_state_dict`.
        filename: As for `load_file`.
        strict: Whether to refuse names that only one side has.
        device: Where the tensors are read to, on their way into the model.
        backend: As for `load_file`.

    Returns:
        The missing names and the unexpected ones. A second name of a tied tensor is unexpected.

    Raises:
        RuntimeError: If the file does not fit the model.
        SafetensorError: If it is damaged, or not a checkpoint.

    Example:
        >>> import torch
        >>> from hptio.safetensors.torch import load_model, save_model
        >>> save_model(torch.nn.Linear(2, 2, bias=False), "model.hpt")
        >>> load_model(torch.nn.Linear(2, 2), "model.hpt", strict=False)
        ({'bias'}, [])
    """
    state = load_file(filename, device, backend=backend)
    covered = _redundant(model.state_dict(), preferred=state)
    unfilled, unused = model.load_state_dict(state, strict=False)
    missing = set(unfilled) - covered.keys()
    unexpected = [*unused, *(name for name in covered if name not in unfilled)]
    if strict and (missing or unexpected):
        lines = [f"Error(s) in loading state_dict for {type(model).__name__}:"]
        for kind, names in (("Missing", missing), ("Unexpected", unexpected)):
            if quoted := ", ".join(f'"{name}"' for name in sorted(names)):
                lines.append(f"{kind} key(s) in state_dict: {quoted}")
        raise RuntimeError("\n    ".join(lines))
    return missing, unexpected


def save_model(
    model: torch.nn.Module, filename: str, metadata: Metadata = None, force_contiguous: bool = True
) -> None:
    """Save a model's state dict with only one of each group of tied tensors.

    Args:
        model: What to save.
        filename: As for `save_file`.
        metadata: Strings by string. The file's also gives the name kept for each name left out.
        force_contiguous: Whether to take tensors that are not contiguous.

    Raises:
        RuntimeError: If tensors overlap, and none of them covers the others' storage.
        SafetensorError: If safetensors lacks a dtype, or the file cannot be written.

    Example:
        >>> import torch
        >>> from hptio.safetensors.torch import save_model
        >>> layer = torch.nn.Linear(2, 2, bias=False)
        >>> save_model(torch.nn.Sequential(layer, layer), "model.hpt")
        >>> hptio.safetensors.safe_open("model.hpt", "pt").metadata()
        {'1.weight': '0.weight'}
    """
    state = model.state_dict()
    if covered := _redundant(state):
        metadata = covered | (metadata or {})
    kept = {name: tensor for name, tensor in state.items() if name not in covered}
    # The writer takes any strides, so no contiguous copy is made.
    to_file(_refuse_meta(kept) if force_contiguous else _checked(kept), filename, metadata)


def _refuse_meta(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    if names := [name for name, tensor in tensors.items() if tensor.is_meta]:
        raise NotImplementedError(f"{names[0]!r} is a meta tensor, and has no data; load it first")
    return tensors


def _checked(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Refuse what the library refuses, since programs catch that to choose another way to save."""
    if not isinstance(tensors, dict):
        raise ValueError(f"expected a dict of tensors by name, found {type(tensors).__name__}")
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise ValueError(f"{name!r} must be a torch.Tensor, not a {type(tensor).__name__}")
        if tensor.layout != torch.strided:
            raise ValueError(f"{name!r} is a sparse tensor; call .to_dense() on it")
    if groups := _overlapping(tensors):
        raise RuntimeError(f"Some tensors share memory: {groups}. Use save_model, or clone them")
    for name, tensor in tensors.items():
        if not tensor.is_contiguous():
            raise ValueError(f"{name!r} is a non contiguous tensor; call .contiguous() on it")
    return _refuse_meta(tensors)


def _span(tensor: Any) -> tuple[int, int]:
    """The addresses at which a tensor starts and ends."""
    start = tensor.data_ptr()
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    elements = 1 + sum((length - 1) * stride for length, stride in axes) if tensor.numel() else 0
    return start, start + elements * tensor.element_size()


def _overlapping(tensors: Mapping[str, Any]) -> list[list[str]]:
    """Sorted groups of names whose tensors share memory. A file can hold only one of each."""
    by_storage = defaultdict(list)
    for name, tensor in tensors.items():
        storage = tensor.untyped_storage()
        if not tensor.is_meta and storage.nbytes():
            by_storage[tensor.device, storage.data_ptr(), storage.nbytes()].append(name)
    groups: list[list[str]] = []
    for names in (names for names in by_storage.values() if len(names) > 1):
        reached = 0
        for start, stop, name in sorted((*_span(tensors[name]), name) for name in names):
            if start >= reached:
                groups.append([])
            groups[-1].append(name)
            reached = max(reached, stop)
    return [sorted(group) for group in groups if len(group) > 1]


def _covers_storage(tensor: Any) -> bool:
    storage = tensor.untyped_storage()
    start, size = storage.data_ptr(), storage.nbytes()
    return bool(tensor.nbytes == size and _span(tensor) == (start, start + size))


def _redundant(tensors: Mapping[str, Any], preferred: Container[str] = ()) -> dict[str, str]:
    """For each name that need not be stored, the name whose tensor covers it."""
    covered: dict[str, str] = {}
    for group in _overlapping(tensors):
        if not (whole := [name for name in group if _covers_storage(tensors[name])]):
            raise RuntimeError(
                f"{group} overlap in memory, and none of them covers their whole storage, so no "
                "one of them can stand for the rest; clone them"
            )
        kept = next((name for name in whole if name in preferred), whole[0])
        covered |= {name: kept for name in group if name != kept}
    return covered
