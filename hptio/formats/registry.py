"""The list of formats, and how one is chosen: by content to read, by name or suffix to write.

To add a format, write the module `formats/NAME.py` and add a line to `READABLE`. The module has:

- `recognises(source, head) -> bool`, where `head` is the first `HEAD_BYTES` of the file;
- `read(source, options) -> Checkpoint`;
- `write(content, sink, workers)`, unless its line says `algos=()`.

A large format is a package instead, with these functions in its modules `reader` and `writer`.
"""

import importlib
import os
import re
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from hptio.checkpoint import Checkpoint
from hptio.compress import Compress
from hptio.compress.settings import LEVELS, InheritedSettings
from hptio.errors import FormatError, warn
from hptio.formats.common.reading import ReadOptions
from hptio.formats.common.tree_limits import check_writable
from hptio.formats.common.writing import Content
from hptio.runtime import limits
from hptio.runtime.workers import Workers
from hptio.storage.publish.file import Dest
from hptio.storage.publish.sinks import Sink
from hptio.storage.source import FileSource, Source

#: How much of the start of a file is read to recognise its format.
HEAD_BYTES = 512


@cache
def _module(name: str, part: str) -> Any:
    """Import a format's module when first needed, or the `part` of it if it is a package."""
    module = importlib.import_module(f"hptio.formats.{name}")
    is_package = hasattr(module, "__path__")
    return importlib.import_module(f"{module.__name__}.{part}") if is_package else module


def warn_of_notices(checkpoint: Checkpoint) -> Checkpoint:
    """Warn of what the reader skipped, and return the checkpoint.

    If warnings are set to raise, the checkpoint is closed.
    """
    try:
        for notice in checkpoint.notices:
            warn(notice)
    except BaseException:
        checkpoint.close()
        raise
    return checkpoint


class Format(NamedTuple):
    """A file format. Its methods call the functions of its module."""

    name: str
    #: The first is the one that new files get.
    suffixes: tuple[str, ...]
    #: The compression algorithms that it is written with, the default first. Empty if read-only.
    algos: tuple[str, ...] = ("none",)
    #: Whether a tensor that has several names is stored only once.
    keeps_ties: bool = False
    #: Its module under `hptio.formats`, if that differs from its name.
    module: str = ""

    @property
    def suffix(self) -> str:
        return self.suffixes[0]

    @property
    def holds_metadata(self) -> bool:
        return self in (HPT, SAFETENSORS)

    def recognises(self, source: Source, head: bytes) -> bool:
        return bool(_module(self.module or self.name, "reader").recognises(source, head))

    def parse(self, source: Source, options: ReadOptions) -> Checkpoint:
        """Read the file's index. What is skipped is only listed in the result's `notices`."""
        if source.has_checksums:  # Checking a zip's CRCs as well would halve the speed.
            options = replace(options, verify=False)
        checkpoint: Checkpoint = _module(self.module or self.name, "reader").read(source, options)
        checkpoint.has_checksums |= source.has_checksums
        return checkpoint

    def read(self, source: Source, options: ReadOptions) -> Checkpoint:
        """Read the file's index, and warn of what is skipped."""
        return warn_of_notices(self.parse(source, options))

    def write(self, content: Content, sink: Sink, workers: Workers) -> bytes:
        """Write a file. Return its trailer, which identifies it, or b"" if the format has none."""
        check_writable(content.root, keeps_ties=self.keeps_ties)
        return _module(self.module or self.name, "writer").write(content, sink, workers) or b""

    def default_compression(
        self, compress: Compress | str | None, level: int | None = None, endian: str | None = None
    ) -> InheritedSettings:
        """Turn a call's `compress=` into the settings that its tensors inherit.

        Raises:
            FormatError: If this format cannot be written with them.
        """
        inherited = InheritedSettings(self.algos[0]).overridden_by(compress)
        if level is not None or endian is not None:
            inherited = inherited.overridden_by(
                Compress(inherited.algo, level=level, endian=endian)
            )
        if inherited.algo not in self.algos or (inherited.endian == "big" and self is not HPT):
            raise FormatError(
                f"{self.name} is written {' or '.join(['uncompressed', *self.algos[1:]])}, and "
                "little-endian; change the compression settings, or save as .hpt"
            )
        return inherited


#: Every format, in the order that they are tried. The order matters: a compressed stream can show
#: the magic of its content, a GGUF file with 123 tensors starts like safetensors, and the formats
#: from `pickle` on have no real magic number.
READABLE = (
    Format("gzip", (".gz",), algos=(), module="containers.gzip"),
    Format("zstd", (".zst",), algos=(), module="containers.zstd"),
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
#: The formats that can be written, by name.
WRITABLE = {format.name: format for format in READABLE if format.algos}
#: The suffixes of the files that count as a folder's model, which a new model replaces.
SUFFIXES = tuple(s for each in READABLE if each.algos or each is GGUF for s in each.suffixes)
#: torch files, as torch's ImageNet example names them.
TORCH_TAR = (".pth.tar", ".pt.tar")
#: The name of one shard of a Keras model.
KERAS_SHARD = re.compile(r"(?P<stem>.*)_(?P<number>[0-9]{5})\.weights\.h5(\.hpt)?")
#: Those of exports and archives. A folder loads one only as a last resort. No save removes one.
OTHER_SUFFIXES = tuple(s for each in READABLE for s in each.suffixes if s not in SUFFIXES)
OTHER_SUFFIXES += TORCH_TAR
# These stand for formats that hptio neither reads nor writes.
_UNREAD_SUFFIXES = (
    *(".tflite", ".pb", ".pte", ".pt2", ".ort", ".engine", ".mlmodel", ".ggml", ".distcp", ".mat"),
    *(".joblib", ".json", ".tar", ".tgz", ".zip", ".xz", ".bz2"),
)


_EXPORT = "; export its weights with the library that wrote it"
_UNPACK = "; unpack it first"
# Formats that hptio does not read, by a pattern for their first bytes.
_UNSUPPORTED = {
    rb"....TFL3": f"a TensorFlow Lite (LiteRT) model{_EXPORT}",
    rb"....ET\d\d": f"an ExecuTorch program{_EXPORT}",
    rb"....PTMF": f"a PyTorch Mobile flatbuffer{_EXPORT}",
    rb"....ORTM": "an ONNX Runtime model; use the .onnx file that it was made from",
    rb"lmgg|fmgg|tjgg|algg": "a GGML, GGMF, GGJT or GGLA file, which came before GGUF; convert it "
    "to GGUF with llama.cpp",
    rb"ptrt|ftrt": f"a TensorRT engine{_EXPORT}",
    rb"7767517\s": "the graph of an ncnn model",
    rb"\x12\x01\0\0\0\0\0\0": f"an MXNet parameter file{_EXPORT}",
    rb"\xba\x16\x4f\x2f": f"a fastText model{_EXPORT}",
    rb"MATLAB 5\.0": "a MATLAB 5 file; read it with scipy.io.loadmat",
    rb"\x08\x01\x12[\x80-\xff]{1,4}[\1-\x7f]\x0a[\x80-\xff]*.[\x0a\x12]": "a TensorFlow SavedModel"
    f"{_EXPORT}",
    rb"ZN[\0-\x09]": "a ZipNN file; decompress it with zipnn",
    rb"\|TZR\|": f"a tensorizer file{_EXPORT}",
    rb"\xfd7zXZ\0": f"compressed with xz{_UNPACK}",
    rb"BZh[1-9]": f"compressed with bzip2{_UNPACK}",
    rb"\x04\x22\x4d\x18": f"compressed with LZ4{_UNPACK}",
    rb"\x78[\x01\x5e\x9c\xda]": f"a zlib stream, as joblib compresses{_UNPACK}",
    rb"7z\xbc\xaf\x27\x1c": f"a 7-Zip archive{_UNPACK}",
    rb"Rar!\x1a\x07": f"a RAR archive{_UNPACK}",
    rb"PAR1": "a Parquet table, not weights",
    rb"ARROW1": "an Arrow table, not weights",
    rb"SQLite format 3\0": "an SQLite database, not weights",
    rb"\x0c\xdb\x3a\x2a": "a part of an OCDBT store, as Orbax writes; name its folder",
}
# Text files that are often downloaded in place of weights, by how they start.
_WRONG_DOWNLOADS = {
    b"version https://git-lfs": "a Git LFS pointer, not the weights; run `git lfs pull`",
    b"<": "an HTML or XML page, not weights; check the address of the download and your access",
}
_TENSORFLOW_INDEX_END = bytes.fromhex("57fb808b247547db")


def _unsupported_format_error(source: Source, head: bytes) -> FormatError | None:
    """Make an error that says what the file is, if a few of its bytes tell."""
    for start, what in _UNSUPPORTED.items():
        if re.match(start, head, re.DOTALL):
            return FormatError(f"{source.name} is {what}")
    text = head.decode("utf-8-sig", "ignore").encode().lstrip().lower()
    for prefix, what in _WRONG_DOWNLOADS.items():
        if text.startswith(prefix):
            return FormatError(f"{source.name} is {what}")
    if source.read(max(0, source.size - 8), 8) == _TENSORFLOW_INDEX_END:
        return FormatError(f"{source.name} is the index of a TensorFlow checkpoint{_EXPORT}")
    return None


def detect_format(source: Source, head: bytes) -> Format:
    """Find the format of a file whose first bytes are `head`, or raise `FormatError`."""
    for format in READABLE:
        if format.recognises(source, head):
            return format
    if not head:
        raise FormatError(f"{source.name} is empty; download or copy it again")
    if error := _unsupported_format_error(source, head):
        raise error
    names = ", ".join(format.name for format in READABLE)
    raise FormatError(
        f"{source.name} is no checkpoint: expected one of {names}, found {head[:16]!r}"
    )


def read_decompressed(
    source: Source, compression: str, parts: Iterable[bytes], options: ReadOptions
) -> Checkpoint:
    """Read the checkpoint inside a gzip or zstd stream, whose decompressed bytes are `parts`.

    They go to a temporary file first, because readers need random access.
    """
    import tempfile

    with ExitStack() as opened:
        opened.callback(source.close)
        spool = opened.enter_context(tempfile.TemporaryFile())
        free = limits.FREE_DECOMPRESSION * source.size
        for part in parts:
            limits.DECOMPRESSED_BYTES.check(spool.tell() + len(part) - free, source.name)
            spool.write(part)
        spool.flush()
        inner = FileSource(spool, source.name)
        format = detect_format(inner, inner.read(0, HEAD_BYTES))
        if format.name in ("gzip", "zstd"):
            raise FormatError(f"{source.name} is compressed twice; decompress it once first")
        checkpoint = format.parse(inner, options)
        opened.callback(checkpoint.on_close)
        checkpoint.format += f"+{compression}"
        checkpoint.stored_bytes = source.size
        checkpoint.on_close = opened.pop_all().close
    return checkpoint


def _suffix(dest: Dest) -> str:
    path = dest if isinstance(dest, str | os.PathLike) else str(getattr(dest, "name", ""))
    return os.path.splitext(path)[1].lower()


def refuse_foreign_suffix(dest: Dest) -> None:
    """Refuse a destination whose suffix stands for a format that hptio does not write."""
    if (suffix := _suffix(dest)) in OTHER_SUFFIXES + _UNREAD_SUFFIXES:
        raise FormatError(
            f"hptio does not write the format that the suffix {suffix} stands for. Change the "
            'suffix, or name a format, as with format="hpt" (--format hpt). It writes '
            + ", ".join(WRITABLE)
        )


def choose_format(dest: Dest, name: str | None) -> Format:
    """Give the format to write: the one named, or else that of the suffix, or else `.hpt`."""
    if name is None:
        suffix = _suffix(dest)
        matching = (each for each in (*WRITABLE.values(), GGUF) if suffix in each.suffixes)
        name = next(matching, HPT).name
    if name.lower() == GGUF.name:
        raise FormatError(
            f"hptio reads GGUF but does not write it; it writes {', '.join(WRITABLE)}"
        )
    if name.lower() not in WRITABLE:
        raise ValueError(f"format must be one of {', '.join(WRITABLE)}, not {name!r}")
    return WRITABLE[name.lower()]
