"""The formats, and how one is chosen: by content for reading, by name or suffix for writing."""

import importlib
import os
import re
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from hptio.checkpoint import Checkpoint
from hptio.compress import Compress
from hptio.compress.settings import LEVELS, Inherited
from hptio.errors import FormatError, warn
from hptio.formats.common.bounds import check_writable
from hptio.formats.common.content import Content
from hptio.formats.common.options import ReadOptions
from hptio.runtime.workers import Workers
from hptio.storage.publish.file import Dest, Sink
from hptio.storage.source import Source

HEAD_BYTES = 512


@cache
def _module(format: str, part: str) -> Any:
    """Imported when first needed, which keeps start-up short."""
    return importlib.import_module(f"hptio.formats.{format}.{part}")


def with_warnings(checkpoint: Checkpoint) -> Checkpoint:
    """Warn of what its reader passed over. Where warnings are errors, the checkpoint is closed."""
    try:
        for notice in checkpoint.notices:
            warn(notice)
    except BaseException:
        checkpoint.close()
        raise
    return checkpoint


class Format(NamedTuple):
    """The package of this name has `reader.recognises`, `reader.read` and `writer.write`."""

    name: str
    #: The first is the one that new files get.
    suffixes: tuple[str, ...]
    #: The algorithms that it can be written with, if any. The first is the default.
    algos: tuple[str, ...] = ("none",)
    keeps_ties: bool = False

    @property
    def suffix(self) -> str:
        return self.suffixes[0]

    @property
    def holds_metadata(self) -> bool:
        return self in (HPT, SAFETENSORS)

    def recognises(self, source: Source, head: bytes) -> bool:
        return bool(_module(self.name, "reader").recognises(source, head))

    def parse(self, source: Source, options: ReadOptions) -> Checkpoint:
        """Read the file's index. What is passed over is only listed in the result's `notices`."""
        if source.has_checksums:  # A zip archive's own would halve the speed, and add nothing.
            options = replace(options, verify=False)
        checkpoint: Checkpoint = _module(self.name, "reader").read(source, options)
        checkpoint.has_checksums |= source.has_checksums
        return checkpoint

    def read(self, source: Source, options: ReadOptions) -> Checkpoint:
        return with_warnings(self.parse(source, options))

    def write(self, content: Content, sink: Sink, workers: Workers) -> bytes:
        """Returns the trailer that stands for the whole file, in a format that has one."""
        check_writable(content.root, keeps_ties=self.keeps_ties)
        return _module(self.name, "writer").write(content, sink, workers) or b""

    def outermost(
        self, compress: Compress | str | None, level: int | None = None, endian: str | None = None
    ) -> Inherited:
        """What a call's `compress=` hands down to the tensors."""
        inherited = Inherited(self.algos[0]).then(compress)
        if level is not None or endian is not None:
            inherited = inherited.then(Compress(inherited.algo, level=level, endian=endian))
        if inherited.algo not in self.algos or (inherited.endian == "big" and self is not HPT):
            raise FormatError(
                f"{self.name} is written {' or '.join(['uncompressed', *self.algos[1:]])}, and "
                "little-endian; change the compression settings, or save as .hpt"
            )
        return inherited


#: In the order that they are tried. A compressed stream can show the magic of its content, a GGUF
#: file with 123 tensors starts like safetensors, and those from `pickle` on have little magic.
READABLE = (
    Format("gzip", (".gz",), algos=()),
    Format("zstd", (".zst",), algos=()),
    HPT := Format("hpt", (".hpt",), tuple(LEVELS), keeps_ties=True),
    GGUF := Format("gguf", (".gguf",), algos=()),
    SAFETENSORS := Format("safetensors", (".safetensors",)),
    Format("npy", (".npy",)),
    Format("npz", (".npz",), ("none", "deflate")),
    Format("torchscript", (".torchscript", ".jit", ".ptl"), algos=()),
    Format("keras", (".keras",), algos=()),
    Format("nemo", (".nemo",), algos=()),
    TORCH := Format("torch", (".pt", ".pth", ".bin", ".ckpt"), keeps_ties=True),
    Format("ftz", (".ftz",), ("none", "gzip", "deflate", "zlib")),
    Format("hdf5", (".h5", ".hdf5"), algos=()),
    Format("pickle", (".pkl", ".pickle", ".pdparams"), algos=()),
    Format("flax", (".msgpack",), algos=()),
    ONNX := Format("onnx", (".onnx",), algos=()),
)
#: Those that can be written, by name.
FORMATS = {format.name: format for format in READABLE if format.algos}
#: The files that count as a folder's model, which a new model replaces.
SUFFIXES = tuple(s for each in READABLE if each.algos or each is GGUF for s in each.suffixes)
#: As torch's ImageNet example names its files.
TORCH_TAR = (".pth.tar", ".pt.tar")
KERAS_SHARD = re.compile(r"(?P<stem>.*)_(?P<number>[0-9]{5})\.weights\.h5(\.hpt)?")
#: Exports and archives. A folder gives one only if it has nothing else, and no save removes one.
OTHER_SUFFIXES = tuple(s for each in READABLE for s in each.suffixes if s not in SUFFIXES)
OTHER_SUFFIXES += TORCH_TAR
_UNREAD_SUFFIXES = (
    *(".tflite", ".pb", ".pte", ".pt2", ".ort", ".engine", ".mlmodel", ".ggml", ".distcp", ".mat"),
    *(".joblib", ".json", ".tar", ".tgz", ".zip", ".xz", ".bz2"),
)


def detect(source: Source, head: bytes) -> Format:
    for format in READABLE:
        if format.recognises(source, head):
            return format
    if not head:
        raise FormatError(f"{source.name} is empty; download or copy it again")
    if error := importlib.import_module("hptio.formats.unread").named(source, head):
        raise error
    names = ", ".join(format.name for format in READABLE)
    raise FormatError(
        f"{source.name} is no checkpoint: expected one of {names}, found {head[:16]!r}"
    )


def _suffix(dest: Dest) -> str:
    path = dest if isinstance(dest, str | os.PathLike) else str(getattr(dest, "name", ""))
    return os.path.splitext(path)[1].lower()


def refuse_foreign_suffix(dest: Dest) -> None:
    """Refuse a suffix that promises a format which is not written, unless a format was named."""
    if (suffix := _suffix(dest)) in OTHER_SUFFIXES + _UNREAD_SUFFIXES:
        raise FormatError(
            f"hptio does not write the format that the suffix {suffix} stands for. Change the "
            'suffix, or name a format, as with format="hpt" (--format hpt). It writes '
            + ", ".join(FORMATS)
        )


def choose(dest: Dest, name: str | None) -> Format:
    if name is None:
        suffix = _suffix(dest)
        name = next(
            (each for each in (*FORMATS.values(), GGUF) if suffix in each.suffixes), HPT
        ).name
    if name.lower() == GGUF.name:
        raise FormatError(f"hptio reads GGUF but does not write it; it writes {', '.join(FORMATS)}")
    if name.lower() not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(FORMATS)}, not {name!r}")
    return FORMATS[name.lower()]
