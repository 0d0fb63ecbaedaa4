"""The formats, and how one is chosen: by content for reading, by name or suffix for writing."""

import importlib
import os
from collections.abc import Callable
from typing import Any, NamedTuple, Never

from hptio.checkpoint import Checkpoint
from hptio.compress import Compress
from hptio.compress.settings import LEVELS, Inherited
from hptio.errors import FormatError
from hptio.formats.common.bounds import check_writable
from hptio.formats.common.content import Content
from hptio.formats.hpt import reader as hpt_reader
from hptio.formats.hpt import writer as hpt_writer
from hptio.formats.safetensors import reader as safetensors_reader
from hptio.formats.safetensors import writer as safetensors_writer
from hptio.runtime.workers import Workers
from hptio.storage.publish.file import Dest, Sink
from hptio.storage.source import Source

HEAD_BYTES = 512


class Format(NamedTuple):
    name: str
    suffix: str
    recognises: Callable[[Source, bytes], bool]
    read: Callable[[Source, bool], Checkpoint]
    writer: Callable[[Content, Sink, Workers], bytes | None]
    #: The algorithms that it can be written with. The first is the default.
    algos: tuple[str, ...] = ("none",)
    other_suffixes: tuple[str, ...] = ()

    @property
    def suffixes(self) -> tuple[str, ...]:
        return self.suffix, *self.other_suffixes

    @property
    def keeps_ties(self) -> bool:
        return self in (HPT, TORCH)

    def write(self, content: Content, sink: Sink, workers: Workers) -> bytes:
        """Returns the trailer that stands for the whole file, in a format that has one."""
        check_writable(content.root, keeps_ties=self.keeps_ties)
        return self.writer(content, sink, workers) or b""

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


def _late(module: str, function: str) -> Callable[..., Any]:
    """A function whose module is imported at the first call, to keep `import hptio` short."""
    return lambda *args: getattr(importlib.import_module(f"hptio.formats.{module}"), function)(
        *args
    )


def _starts_with(*magics: bytes) -> Callable[[Source, bytes], bool]:
    return lambda source, head: head.startswith(magics)


_is_zip = _starts_with(b"PK\3\4", b"PK\5\6")
# torch's magic number, as the binary and the text protocols of pickle spell it.
_LEGACY_MAGICS = (b"\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19", b"L119547037146038801333356")


def _is_torch(source: Source, head: bytes) -> bool:
    """After npz: torch's reader explains any other zip archive."""
    return _is_zip(source, head) or any(magic in head[:32] for magic in _LEGACY_MAGICS)


def _is_npz(source: Source, head: bytes) -> bool:
    return _is_zip(source, head) and bool(_late("npy.reader", "holds_arrays")(source))


def _is_ftz(source: Source, head: bytes) -> bool:
    # A value without tensors is bare JSON, which only the name tells from a config.json.
    bare = source.name.lower().endswith(".ftz") and head.startswith((b"{", b"["))
    return bare or head.startswith(b"FASTTENSOR")


def _refuse_gguf(*arguments: object) -> Never:
    raise FormatError(f"hptio reads GGUF but does not write it; it writes {', '.join(FORMATS)}")


HPT = Format("hpt", ".hpt", hpt_reader.recognises, hpt_reader.read, hpt_writer.write, tuple(LEVELS))
SAFETENSORS = Format(
    "safetensors",
    ".safetensors",
    safetensors_reader.recognises,
    safetensors_reader.read,
    safetensors_writer.write,
)
TORCH = Format(
    "torch",
    ".pt",
    _is_torch,
    _late("torch.reader", "read"),
    _late("torch.writer", "write"),
    other_suffixes=(".pth", ".bin", ".ckpt"),
)
NPZ = Format(
    "npz",
    ".npz",
    _is_npz,
    _late("npy.reader", "read_npz"),
    _late("npy.writer", "write_npz"),
    ("none", "deflate"),
)
NPY = Format(
    "npy",
    ".npy",
    _starts_with(b"\x93NUMPY"),
    _late("npy.reader", "read_npy"),
    _late("npy.writer", "write_npy"),
)
FTZ = Format(
    "ftz",
    ".ftz",
    _is_ftz,
    _late("ftz.reader", "read"),
    _late("ftz.writer", "write"),
    ("none", "gzip", "deflate", "zlib"),
)
GGUF = Format("gguf", ".gguf", _starts_with(b"GGUF"), _late("gguf.reader", "read"), _refuse_gguf)
DEQUANTISED_GGUF = GGUF._replace(read=_late("gguf.reader", "read_dequantised"))

#: Those that can be written, by name.
FORMATS = {format.name: format for format in (HPT, SAFETENSORS, TORCH, NPZ, NPY, FTZ)}
#: In the order that they are tried. A GGUF file with 123 tensors starts like safetensors.
READABLE = (HPT, GGUF, SAFETENSORS, NPY, NPZ, TORCH, FTZ)

_MISTAKES = {
    b"version https://git-lfs": "a Git LFS pointer, not the weights; run `git lfs pull`",
    b"<": "an HTML or XML page, not weights; check the address of the download and your access",
}


def detect(source: Source, head: bytes) -> Format:
    for format in READABLE:
        if format.recognises(source, head):
            return format
    if not head:
        raise FormatError(f"{source.name} is empty; download or copy it again")
    start = head.decode("utf-8-sig", "ignore").encode().lstrip().lower()
    for prefix, what in _MISTAKES.items():
        if start.startswith(prefix):
            raise FormatError(f"{source.name} is {what}")
    names = ", ".join(format.name for format in READABLE)
    raise FormatError(
        f"{source.name} is no checkpoint: expected one of {names}, found {head[:16]!r}"
    )


def choose(dest: Dest, name: str | None) -> Format:
    if name is None:
        path = dest if isinstance(dest, str | os.PathLike) else str(getattr(dest, "name", ""))
        suffix = os.path.splitext(path)[1].lower()
        name = next((format for format in READABLE if suffix in format.suffixes), HPT).name
    if name.lower() == GGUF.name:
        _refuse_gguf()
    if name.lower() not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(FORMATS)}, not {name!r}")
    return FORMATS[name.lower()]
