"""The formats, and how one is chosen: by content for reading, by name or suffix for writing."""

import importlib
import os
from functools import cache
from typing import Any, NamedTuple

from hptio.checkpoint import Checkpoint
from hptio.compress import Compress
from hptio.compress.settings import LEVELS, Inherited
from hptio.errors import FormatError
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

    def recognises(self, source: Source, head: bytes) -> bool:
        return bool(_module(self.name, "reader").recognises(source, head))

    def read(self, source: Source, options: ReadOptions) -> Checkpoint:
        checkpoint: Checkpoint = _module(self.name, "reader").read(source, options)
        return checkpoint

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


#: In the order that they are tried. A GGUF file with 123 tensors starts like safetensors.
READABLE = (
    HPT := Format("hpt", (".hpt",), tuple(LEVELS), keeps_ties=True),
    GGUF := Format("gguf", (".gguf",), algos=()),
    SAFETENSORS := Format("safetensors", (".safetensors",)),
    Format("npy", (".npy",)),
    Format("npz", (".npz",), ("none", "deflate")),
    TORCH := Format("torch", (".pt", ".pth", ".bin", ".ckpt"), keeps_ties=True),
    Format("ftz", (".ftz",), ("none", "gzip", "deflate", "zlib")),
)
#: Those that can be written, by name.
FORMATS = {format.name: format for format in READABLE if format.algos}
SUFFIXES = tuple(suffix for format in READABLE for suffix in format.suffixes)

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
        raise FormatError(f"hptio reads GGUF but does not write it; it writes {', '.join(FORMATS)}")
    if name.lower() not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(FORMATS)}, not {name!r}")
    return FORMATS[name.lower()]
