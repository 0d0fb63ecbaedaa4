"""The formats, and how one is chosen: by content for reading, by name or suffix for writing."""

import os
from collections.abc import Callable
from typing import NamedTuple

from hptio.checkpoint import Checkpoint
from hptio.compress import Compress
from hptio.compress.settings import Inherited
from hptio.errors import FormatError
from hptio.formats.content import Content
from hptio.formats.hpt import reader as hpt_reader
from hptio.formats.hpt import writer as hpt_writer
from hptio.formats.safetensors import reader as safetensors_reader
from hptio.formats.safetensors import writer as safetensors_writer
from hptio.runtime.workers import Workers
from hptio.storage.sink import Dest, Sink
from hptio.storage.source import Source

HEAD_BYTES = 512


class Format(NamedTuple):
    name: str
    suffix: str
    recognises: Callable[[Source, bytes], bool]
    read: Callable[[Source, bool], Checkpoint]
    write: Callable[[Content, Sink, Workers], None]
    compresses: bool = False

    def outermost(
        self, compress: Compress | str | None, level: int | None = None, endian: str | None = None
    ) -> Inherited:
        """What a call's `compress=` hands down to the tensors."""
        inherited = Inherited("auto" if self.compresses else "none").then(compress)
        if level is not None or endian is not None:
            inherited = inherited.then(Compress(inherited.algo, level=level, endian=endian))
        if not self.compresses and (inherited.algo != "none" or inherited.endian == "big"):
            raise FormatError(
                f"{self.name} is always uncompressed and little-endian; leave the compression "
                "settings out, or save as .hpt"
            )
        return inherited


HPT = Format(
    "hpt", ".hpt", hpt_reader.recognises, hpt_reader.read, hpt_writer.write, compresses=True
)
SAFETENSORS = Format(
    "safetensors",
    ".safetensors",
    safetensors_reader.recognises,
    safetensors_reader.read,
    safetensors_writer.write,
)
FORMATS = {format.name: format for format in (HPT, SAFETENSORS)}

# Writing .hpt under another format's suffix would mislead whoever opens the file next.
_FOREIGN_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".npz", ".npy", ".gguf", ".ftz")

_MISTAKES = {
    b"version https://git-lfs": "a Git LFS pointer, not the weights; run `git lfs pull`",
    b"<": "an HTML or XML page, not weights; check the address of the download and your access",
    b"pk\x03\x04": "a zip archive, as torch.save writes; hptio reads hpt and safetensors",
}


def detect(source: Source, head: bytes) -> Format:
    for format in FORMATS.values():
        if format.recognises(source, head):
            return format
    if not head:
        raise FormatError(f"{source.name} is empty; download or copy it again")
    start = head.decode("utf-8-sig", "ignore").encode().lstrip().lower()
    for prefix, what in _MISTAKES.items():
        if start.startswith(prefix):
            raise FormatError(f"{source.name} is {what}")
    raise FormatError(
        f"{source.name} is no checkpoint: expected {' or '.join(FORMATS)}, found {head[:16]!r}"
    )


def choose(dest: Dest, name: str | None) -> Format:
    if name is not None:
        if name.lower() not in FORMATS:
            raise ValueError(f"format must be one of {', '.join(FORMATS)}, not {name!r}")
        return FORMATS[name.lower()]
    path = dest if isinstance(dest, str | os.PathLike) else str(getattr(dest, "name", ""))
    suffix = os.path.splitext(path)[1].lower()
    if suffix in _FOREIGN_SUFFIXES:
        raise FormatError(
            f"hptio writes {' and '.join(FORMATS)}, not {suffix} files; "
            "change the suffix, or name the format"
        )
    return next((format for format in FORMATS.values() if format.suffix == suffix), HPT)
