"""Which torch tensors overlap in memory. A safetensors file can hold only one of each group."""

from collections import defaultdict
from collections.abc import Container, Mapping
from typing import Any


def _span(tensor: Any) -> tuple[int, int]:
    start = tensor.data_ptr()
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    elements = 1 + sum((length - 1) * stride for length, stride in axes) if tensor.numel() else 0
    return start, start + elements * tensor.element_size()


def overlapping(tensors: Mapping[str, Any]) -> list[list[str]]:
    """Groups of two or more names, each sorted."""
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


def _is_whole(tensor: Any) -> bool:
    storage = tensor.untyped_storage()
    start, size = storage.data_ptr(), storage.nbytes()
    return bool(tensor.nbytes == size and _span(tensor) == (start, start + size))


def redundant(tensors: Mapping[str, Any], preferred: Container[str] = ()) -> dict[str, str]:
    """For each name that need not be stored, the name whose tensor covers it."""
    covered: dict[str, str] = {}
    for group in overlapping(tensors):
        if not (whole := [name for name in group if _is_whole(tensors[name])]):
            raise RuntimeError(
                f"{group} overlap in memory, and none of them covers their whole storage, so no "
                "one of them can stand for the rest; clone them"
            )
        kept = next((name for name in whole if name in preferred), whole[0])
        covered |= {name: kept for name in group if name != kept}
    return covered
