"""Reading DeepSpeed's ZeRO checkpoints as whole weights. Each rank saves a flat partition."""

import math
import re
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import accumulate
from typing import Any

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.computed import CastTensor
from hptio.checkpoint.dependencies import Dependencies
from hptio.checkpoint.ranges import ByteRange
from hptio.checkpoint.stored import check_shape
from hptio.errors import CorruptError, FormatError
from hptio.folders.choosing import ReadFile
from hptio.formats.common.reading import Omissions, ReadOptions, errors_as_damage
from hptio.formats.common.tree_limits import check_tree
from hptio.formats.torch.reader import read_torch_tree
from hptio.runtime.memory import Scratch
from hptio.storage.folder import Folder
from hptio.storage.prefetch import Extent
from hptio.storage.source import Source
from hptio.tensor.dtype import DType, Shape


class _Concatenated(StoredTensor):
    """A tensor made of ranges of others, end to end. What they hold beyond its shape is padding."""

    __slots__ = ("_ranges", "_starts")

    def __init__(
        self, ranges: Iterable[ByteRange[StoredTensor]], dtype: DType, shape: Shape
    ) -> None:
        self._ranges = list(ranges)
        self._starts = [0, *accumulate(each.size for each in self._ranges)]
        self.dtype, self.shape, self.framework = dtype, shape, "torch"
        self.nbytes = dtype.nbytes(shape)
        if self._starts[-1] < self.nbytes or {each.tensor.dtype for each in self._ranges} - {dtype}:
            raise ValueError("the parts of a tensor are too short, or differ in dtype")

    @classmethod
    def flat(cls, tensors: Sequence[StoredTensor]) -> "_Concatenated":
        """Whole tensors end to end, as one with a single axis."""
        ranges = [ByteRange(tensor, 0, tensor.nbytes) for tensor in tensors]
        dtype = tensors[0].dtype
        return cls(ranges, dtype, (sum(each.size for each in ranges) * 8 // dtype.bits,))

    def elements(self, first: int, count: int) -> Iterator[ByteRange[StoredTensor]]:
        """The ranges of the underlying tensors that hold `count` elements from `first` on."""
        start, size = self.dtype.nbytes((first,)), self.dtype.nbytes((count,))
        if type(first) is not int or not 0 <= start <= start + size <= self.nbytes:
            raise ValueError("a tensor needs more elements than its parts have")
        return self._within(start, size)

    def _within(self, start: int, size: int) -> Iterator[ByteRange[StoredTensor]]:
        end = start + size
        while start < end:
            number = bisect_right(self._starts, start) - 1
            tensor, offset, _ = self._ranges[number]
            size = min(end, self._starts[number + 1]) - start
            yield ByteRange(tensor, offset + start - self._starts[number], size)
            start += size

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        for tensor, offset, size in self._within(start, len(out)):
            tensor.read_into(offset, out[:size], scratch)
            out = out[size:]

    def extents(self, start: int, size: int) -> Iterable[Extent]:
        for tensor, offset, length in self._within(start, size):
            yield from tensor.extents(offset, length)


_STATES = re.compile(r".*_(model|optim)_states\.pt(\.hpt)?")
_OPTIMIZER = re.compile(r"(?:bf16_)?zero_pp_rank_([0-9]+)_?mp_rank_00_optim_states\.pt(\.hpt)?")
_MODEL = re.compile(r"(?:zero_pp_rank_([0-9]+)_?)?mp_rank_00_model_states\.pt(\.hpt)?")
_STAGE_3, _STAGE_2 = "fp32_flat_groups", "single_partition_of_fp32_groups"
_NAME_THE_FOLDER = "name the folder, which gives whole weights"


def _shapes(group: dict[str, Any], where: str) -> Iterator[tuple[str, Shape, int]]:
    """The name, the shape and the element count of each parameter in a group."""
    for name, shape in group.items():
        check_shape(shape := tuple(shape), where)
        yield name, shape, math.prod(shape)


def _stage_2(groups: list[Any], optimizers: list[Any], where: str) -> dict[str, StoredTensor]:
    """The weights of stages 1 and 2, where each group is one flat buffer, cut among the ranks."""
    tensors: dict[str, StoredTensor] = {}
    paddings = optimizers[0].get("param_alignment_paddings") or [[0] * len(g) for g in groups]
    partitions = zip(*(each[_STAGE_2] for each in optimizers), strict=True)
    for group, padding, parts in zip(groups, paddings, partitions, strict=True):
        flat, offset, unit = _Concatenated.flat(parts), 0, 2 * len(optimizers)
        for (name, shape, count), gap in zip(_shapes(group, where), padding, strict=True):
            tensors[name] = _Concatenated(flat.elements(offset, count), flat.dtype, shape)
            offset += count + gap
        if -(-offset // unit) != -(-flat.shape[0] // unit):
            raise ValueError(f"the parameters take {offset:,} of {flat.shape[0]:,} elements")
    return tensors


def _stage_3(groups: list[Any], optimizers: list[Any], where: str) -> dict[str, StoredTensor]:
    """The weights of stage 3, where each is padded and cut, and a rank's parts lie end to end."""
    tensors: dict[str, StoredTensor] = {}
    ranks, offset = [_Concatenated.flat(each[_STAGE_3]) for each in optimizers], 0
    for group in groups:
        for name, shape, count in _shapes(group, where):
            share = -(-count // len(ranks))
            ranges = (each for rank in ranks for each in rank.elements(offset, share))
            tensors[name] = _Concatenated(ranges, ranks[0].dtype, shape)
            offset += share
    if any(rank.shape[0] != offset for rank in ranks):
        raise ValueError(f"the parameters take {offset:,} of {ranks[0].shape[0]:,} elements")
    return tensors


def _is_placeholder(tensor: Any) -> bool:
    return isinstance(tensor, StoredTensor) and tensor.shape == (0,)


def _weights(models: list[Any], optimizers: list[Any], where: str) -> tuple[Any, Omissions]:
    """The state dict from the ranks' model and optimizer states, and what it has to leave out."""
    model, module, is_stage_3 = models[0], models[0]["module"], _STAGE_3 in optimizers[0]
    state: OrderedDict[str, Any] = OrderedDict()
    buffer_names = set(map(str, model.get("buffer_names", ())))
    for name, buffer in module.items():
        if name not in buffer_names:
            continue
        is_cast = buffer.dtype.kind == "float" and buffer.dtype != DType.float32
        state[name] = CastTensor(buffer, DType.float32, name, "overflow") if is_cast else buffer
    for name, shape, count in _shapes(model.get("frozen_param_shapes") or {}, where):
        run = _Concatenated.flat([each["frozen_param_fragments"][name] for each in models])
        state[name] = _Concatenated(run.elements(0, count), run.dtype, shape)
    groups = model["param_shapes"]
    groups = [groups] if isinstance(groups, dict) else groups
    state.update((_stage_3 if is_stage_3 else _stage_2)(groups, optimizers, where))
    for name, original in dict(model.get("shared_params") or {}).items():
        if original in state:
            state[name] = state[original]
    omissions = Omissions()
    for name, value in module.items():
        if name not in state and is_stage_3 and _is_placeholder(value):
            omissions.add((name,), "a placeholder, whose values no rank saved", weights=True)
        elif name not in state:
            state[name] = value
    return state, omissions


def _by_rank(pattern: re.Pattern[str], names: list[str]) -> dict[int, str]:
    return {int(found[1] or 0): name for name in names if (found := pattern.fullmatch(name))}


def read_zero(folder: Folder, names: list[str], options: ReadOptions, read: ReadFile) -> Checkpoint:
    """Read the files of all data-parallel ranks as one state dict."""
    where = f"the ZeRO checkpoint in {folder.name or '.'}"
    files = {"model": _by_rank(_MODEL, names), "optim": _by_rank(_OPTIMIZER, names)}
    known = {name for kind in files.values() for name in kind.values()}
    if others := [name for name in names if _STATES.fullmatch(name) and name not in known]:
        raise FormatError(
            f"{where} also has {others[0]!r}. hptio joins data-parallel ranks, but not those of "
            "tensors, pipelines or experts; use DeepSpeed's ds_to_universal.py"
        )
    with ExitStack() as opened, errors_as_damage(where, "its description of the parameters"):
        sources: list[Source] = []

        def root(kind: str, rank: int) -> Any:
            if rank not in files[kind]:
                raise CorruptError(f"{where} lacks the {kind}_states.pt of rank {rank}; copy it")
            name = files[kind][rank]
            source = folder.open(name)
            sources.append(source)
            opened.callback(source.close)
            if name.endswith(".pt"):  # Whatever else it holds is not wanted, and not reported.
                return read_torch_tree(source, options).root
            return opened.enter_context(read(source)).root

        optimizers = [root("optim", 0)["optimizer_state_dict"]]
        counts = optimizers[0]["partition_count"]
        ranks = range(1, max(counts) if isinstance(counts, list) else counts)
        optimizers += [root("optim", rank)["optimizer_state_dict"] for rank in ranks]
        if len(files["optim"]) != len(optimizers):
            raise CorruptError(f"{where} has files of more ranks than its {len(optimizers)}")
        models = [root("model", 0)]
        if _STAGE_3 in optimizers[0] and models[0].get("frozen_param_shapes"):
            models += [root("model", rank) for rank in ranks]
        state, omissions = _weights(models, optimizers, where)
        check_tree(state, where)
        checkpoint = Checkpoint(
            state,
            format="zero",
            name=folder.name,
            stored_bytes=sum(source.size for source in sources),
            flat=True,
            dependencies=Dependencies(sources),
            close=opened.pop_all().close,
        )
        return omissions.attach_to(checkpoint)


def note_zero_part(checkpoint: Checkpoint) -> None:
    """Mark what is incomplete in one file of a ZeRO checkpoint that was opened by itself."""
    root = checkpoint.root
    module, optimizer = root.get("module"), root.get("optimizer_state_dict")
    for name, tensor in module.items() if isinstance(module, dict) else ():
        if _is_placeholder(tensor) and "param_shapes" in root:
            why = f"a placeholder of DeepSpeed ZeRO stage 3; {_NAME_THE_FOLDER}"
            checkpoint.omitted["module", name] = why
    counts = optimizer.get("partition_count", 1) if isinstance(optimizer, dict) else 1
    if any(count != 1 for count in (counts if isinstance(counts, list) else [counts])):
        why = f"this is one rank's partition of DeepSpeed ZeRO; {_NAME_THE_FOLDER}"
        checkpoint.omitted["optimizer_state_dict", "<other ranks>"] = why
