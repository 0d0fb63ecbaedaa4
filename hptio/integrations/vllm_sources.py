"""From the way that vLLM names weights to open checkpoints."""

import errno
import os
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote

from hptio.folders.opening import open_checkpoint
from hptio.folders.options import LoadOptions
from hptio.formats.registry import HPT
from hptio.formats.safetensors import header
from hptio.safetensors.reader import Reader
from hptio.storage.folder import folder_at


def _matches(name: str, pattern: str) -> bool:
    path = PurePosixPath(name)
    return len(path.parts) == len(PurePosixPath(pattern).parts) and path.match(pattern)


class Weights:
    """A local folder, or a model on the Hub."""

    def __init__(
        self,
        model: str,
        revision: str | None,
        hub: dict[str, Any],
        *,
        subfolder: str | None = None,
        base: str | None = None,
    ) -> None:
        if not os.path.exists(model):
            model = f"hf://{model}" + (f"@{quote(revision, safe='')}" if revision else "")
        self._folder = posixpath.join(model, subfolder or "")
        self._options = LoadOptions(base=base, storage_options={"hf": hub})

    def _names(self, patterns: Sequence[str] | None) -> list[str]:
        """Within the folder. The empty name is the folder's own choice."""
        if not (folder := folder_at(self._folder, self._options.storage_options)):
            raise NotADirectoryError(errno.ENOTDIR, "expected a model's folder", self._folder)
        if patterns is None:
            return [""]
        names = {name.removesuffix(HPT.suffix) for name in folder.walk()}
        for pattern in patterns:
            if found := sorted(name for name in names if _matches(name, pattern)):
                return found
        raise FileNotFoundError(errno.ENOENT, f"no file matches {list(patterns)}", self._folder)

    def readers(self, patterns: Sequence[str] | None = None) -> list[Reader]:
        """Of the folder's model, or of the files that match the first pattern to match any."""
        as_torch = LoadOptions(framework="torch")
        return [
            Reader(open_checkpoint(self._folder + name, self._options), as_torch)
            for name in self._names(patterns)
        ]

    @contextmanager
    def headers(self, patterns: Sequence[str] | None = None) -> Iterator[str]:
        """A temporary folder whose safetensors file has names, dtypes and shapes, but no data."""
        entries = {
            name: header.Entry(0, 0, tensor.dtype, tensor.shape)
            for reader in self.readers(patterns)
            for name, tensor in reader.tensors.items()
        }
        text = header.render(entries, None)
        with TemporaryDirectory() as folder:
            Path(folder, "model.safetensors").write_bytes(header.LENGTH.pack(len(text)) + text)
            yield folder
