"""`hptio mount`: a read-only view of a folder as it would be unpacked.

`UnpackedView` decides what is shown, `BlockCache` decodes it as it is read, and `serve` answers
FUSE. The store's mount uses the last two as well.
"""

import ctypes
import errno
import os
import posixpath
import shutil
import stat
import sys
import threading
import weakref
from bisect import bisect_right
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import numpy as np

from hptio.checkpoint.ranges import MIB
from hptio.checkpoint.tree import is_flat
from hptio.errors import CorruptError, FormatError, HptioError, warn
from hptio.folders.choosing import check_duplicates
from hptio.folders.index import ShardIndex
from hptio.folders.inventory import Component, take_inventory
from hptio.folders.names import is_config, parse_name, unpacked
from hptio.folders.opening import open_checkpoint, read_in
from hptio.folders.options import CommonOptions, LoadOptions
from hptio.folders.packed import original_name, packed_name
from hptio.formats.common.writing import Content
from hptio.formats.registry import HPT, SAFETENSORS
from hptio.formats.safetensors import virtual_file
from hptio.packing.inputs import FileBases, LocalInput, input_at, renamed_links
from hptio.packing.originals import open_envelope
from hptio.packing.packed_files import PackedFiles
from hptio.packing.unpack import files_to_unpack, original_mode
from hptio.runtime.lazy import require
from hptio.runtime.machine import usable_cpus
from hptio.runtime.memory import Scratch
from hptio.runtime.terminal import printable
from hptio.runtime.workers import run_into_future
from hptio.storage import hub, platform
from hptio.storage.folder import LocalFolder
from hptio.storage.listing import Link
from hptio.storage.source import BytesSource, Source
from hptio.storage.stored import status_of
from hptio.storage.urls import as_path, is_url, redacted

T = TypeVar("T")

# One type of array stands for every buffer, since ctypes makes a class for each length.
_MAX_READ_BYTES = 1 << 30
# A block is smaller than this and one chunk, which together fill two huge pages.
_BLOCK_BYTES = 3 * MIB
_MAX_BLOCKS, _MAX_READ_AHEAD = 24, 8
# A config up to this size is held in memory.
_MAX_CONFIG_BYTES = 1 << 20


class MountEntry(NamedTuple):
    """A file, a folder or a link in a mount."""

    #: With the bits that say which of those it is.
    mode: int
    mtime: int
    size: int
    #: A file's bytes or why they cannot be read, or a link's text.
    content: Source | HptioError | str | None = None


class MountedFiles(Protocol):
    """What a mount shows. Paths are relative, and the top is the empty one."""

    #: For how many seconds the kernel may take an entry for unchanged. Its bytes never change.
    cache_seconds: int

    def entry(self, path: str) -> MountEntry:
        """The status of a path. Raises `FileNotFoundError`."""

    def list_folder(self, path: str) -> dict[str, int]:
        """The entries of a folder, each with the bits that say what kind it is."""

    def source(self, path: str) -> Source:
        """The bytes of a file that is open."""

    def open(self, path: str) -> None:
        """Note that a program opens a file."""

    def release(self, path: str) -> Source | None:
        """Note that a program closes a file. Returns its source, if that is no longer needed."""


def _safetensors_name(path: str) -> str:
    """The path of an .hpt file, shard or index, with `.safetensors` for its `.hpt`."""
    folder, name = posixpath.split(path)
    before, suffix, after = name.rpartition(HPT.suffix)
    return posixpath.join(folder, before + SAFETENSORS.suffix + after) if suffix else path


class UnpackedView:
    """The `MountedFiles` of a packed folder: originals, and .hpt models as safetensors.

    They are fixed and opened at the start.
    """

    cache_seconds = 86_400

    def __init__(self, src: str, options: CommonOptions, stack: ExitStack) -> None:
        """The files stay open until `stack` closes."""
        self._input, self._options, self._stack = LocalInput(src), options, stack
        tree, packed = self._input.list(follows_outer_links=True, keeps_links=True)
        self._tree, self._bases = tree, FileBases(src, tree, options)
        self._existing = {*tree.files, *tree.folders, *tree.links}
        self.entries = {path: self._entry(path, None) for path in tree.folders or [""]}
        as_originals = self._add_originals(packed)
        as_safetensors = self._add_hpt_models(self._existing - tree.links.keys() - as_originals)
        for path in set(tree.files) - as_originals - as_safetensors:
            self.entries[path] = self._plain_file(path, packed_name(path) in packed.readable)

        new_links: dict[str, tuple[str, Link]] = {}
        for paths, rename in (as_originals, original_name), (as_safetensors, _safetensors_name):
            new_links |= renamed_links(tree, {path: rename(path) for path in paths}, rename)
        for path, link in tree.links.items():
            path, link = new_links.get(path, (path, link))
            entry = MountEntry(stat.S_IFLNK | 0o777, 0, len(link.text), link.text)
            self.entries.setdefault(path, entry)

        self._folders: dict[str, dict[str, int]] = defaultdict(dict)
        for path in sorted(self.entries.keys() - {""}):
            folder, name = posixpath.split(path)
            self._folders[folder][name] = self.entries[path].mode

    def entry(self, path: str) -> MountEntry:
        if path not in self.entries:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        return self.entries[path]

    def list_folder(self, path: str) -> dict[str, int]:
        return self._folders.get(path, {})

    def source(self, path: str) -> Source:
        content = self.entries[path].content
        if not isinstance(content, Source):
            raise HptioError(str(content))
        return content

    def open(self, path: str) -> None:
        pass

    def release(self, path: str) -> None:
        pass

    def _entry(self, path: str, content: Source | HptioError | None) -> MountEntry:
        """An entry with the mode and the time of a real one."""
        status = status_of(self._tree.path(path) or ".")
        size = content.size if isinstance(content, Source) else status.st_size
        return MountEntry(status.st_mode, status.st_mtime_ns, size, content)

    def _add_originals(self, packed: PackedFiles) -> set[str]:
        """Show packed files as their originals, unless those exist. Returns the packed files."""
        errors: dict[str, HptioError] = {
            path: CorruptError(why) for path, why in packed.lost().items() if path in self._existing
        }
        for path, error in packed.damaged.items():
            if not packed.was_copied(path) and (unpacked(path) != path or not self._tree.folders):
                errors[path] = error
        paths = {*files_to_unpack(packed), *errors}
        paths = {path for path in paths if original_name(path) not in self._existing}
        for path in paths:
            if path in errors:
                warn(f"reading {original_name(path)} will fail: {errors[path]}")
                self.entries[original_name(path)] = self._entry(path, errors[path])
            else:
                self.entries[original_name(path)] = self._original(path)
        return paths

    def _original(self, path: str) -> MountEntry:
        base, storage_options = self._bases.of(path), self._options.storage_options
        opened = open_envelope(self._input.locate(path), base, storage_options)
        envelope = self._stack.enter_context(opened)
        mode = stat.S_IFREG | original_mode(envelope.mode, os.stat(self._tree.path(path)).st_mode)
        return MountEntry(mode, envelope.mtime, envelope.original.size, envelope.original)

    def _plain_file(self, path: str, has_packed_form: bool) -> MountEntry:
        """A file as it is. If its packed form lies beside it, the two must agree."""
        folder, name = LocalFolder(os.path.dirname(self._tree.path(path))), os.path.basename(path)
        if has_packed_form:
            try:
                read = partial(read_in, folder, LoadOptions())
                check_duplicates(folder, [(name, packed_name(name))], read)
            except HptioError as error:
                warn(f"reading {path} will fail: {error}")
                return self._entry(path, error)
        source = self._stack.enter_context(closing(folder.open(name)))
        # Editors overwrite a config in place, which would change it under its readers.
        if is_config(name) and source.size <= _MAX_CONFIG_BYTES:
            source = BytesSource(source.read(0, source.size))
        return self._entry(path, source)

    def _add_hpt_models(self, available: set[str]) -> set[str]:
        """Show as safetensors the .hpt models among the `available` files. Returns their files."""
        src = self._input.src
        models = take_inventory(src, None).components
        if not self._tree.folders:
            models = [Component(src, name, files=[name]) for name in self._tree.files]
        converted: set[str] = set()
        for model in models:
            file = parse_name(posixpath.basename(model.path))
            if not (file and file.suffix == HPT.suffix and available.issuperset(model.files)):
                continue
            new_paths = map(_safetensors_name, model.files)
            if any(path in self.entries or path in self._existing for path in new_paths):
                continue
            try:
                sources = self._as_safetensors(model, has_usual_name=file.model.is_usual)
            except HptioError as error:
                warn(f"{model.path} is shown as it is: {error}")
                continue
            for path, source in sources.items():
                self.entries[_safetensors_name(path)] = self._entry(path, source)
            converted |= sources.keys()
        return converted

    def _as_safetensors(self, model: Component, has_usual_name: bool) -> dict[str, Source]:
        """The safetensors form of each file of a model. Empty if it is to be shown as it is."""
        base, storage_options = self._bases.of(model.path), self._options.storage_options
        options = LoadOptions(base=base, storage_options=storage_options)
        sources: dict[str, Source] = {}
        for path in model.files:
            checkpoint = self._stack.enter_context(open_checkpoint(self._tree.path(path), options))
            if checkpoint.envelope or not (has_usual_name or is_flat(checkpoint.root)):
                return {}  # Such as a training state, of which safetensors holds only a part.
            if path.endswith(HPT.suffix):
                header = checkpoint.safetensors_header
                content = Content(checkpoint.root, checkpoint.metadata, safetensors_header=header)
                sources[path] = virtual_file(content, checkpoint.name)
            else:
                checkpoint.close()  # Opening the index has shown that the shards belong together.
                index = ShardIndex.at(LocalFolder(self._tree.root), path)._replace(trailers={})
                sources[path] = BytesSource(index.renamed(_safetensors_name).encode())
        return sources


class EncodedFile(Protocol):
    """A file whose bytes have to be decoded, such as the original of a packed file."""

    def cuts(self, step: int) -> list[int]:
        """Offsets about `step` apart, from 0 to the size, at which decoding can start."""

    def fill(self, offset: int, out: memoryview, scratch: Scratch) -> None:
        """Decode the bytes from `offset` on into `out`."""


class _DecodedBlock:
    """Decoded bytes. Their memory returns to `free`: fresh pages cost more than decoding."""

    def __init__(self, size: int, free: list[Scratch]) -> None:
        try:
            self.scratch = free.pop()
        except IndexError:
            self.scratch = Scratch()
        self.scratch.clear()
        self.bytes = self.scratch.take(_BLOCK_BYTES + MIB)[:size]
        self.filled: Future[None] = Future()
        self.unread = size
        weakref.finalize(self, free.append, self.scratch)


class _ReadState:
    """Where a file's blocks start, and which of them was read last."""

    def __init__(self, file: EncodedFile) -> None:
        self.cuts = file.cuts(_BLOCK_BYTES)
        self.last = -3  # So far back that a first read starts no read-ahead.


class BlockCache:
    """The blocks that were used last, and those that are being decoded ahead of a reader."""

    def __init__(self, threads: int | None) -> None:
        threads = min(threads or usable_cpus(), _MAX_READ_AHEAD)
        self._pool = ThreadPoolExecutor(threads, "hptio")
        self._ahead = min(threads + 1, _MAX_READ_AHEAD)
        self._blocks: OrderedDict[tuple[EncodedFile, int], _DecodedBlock] = OrderedDict()
        self._files = weakref.WeakKeyDictionary[EncodedFile, _ReadState]()
        self._free: list[Scratch] = []
        self._lock = threading.Lock()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def forget(self, file: object) -> None:
        """Drop the blocks of a file that has been closed."""
        with self._lock:
            for key in [key for key in self._blocks if key[0] is file]:
                del self._blocks[key]

    def read_into(self, file: EncodedFile, offset: int, out: memoryview) -> None:
        """Fill `out`, which must end within the file."""
        with self._lock:
            state = self._files.get(file) or self._files.setdefault(file, _ReadState(file))
        while out:
            number = bisect_right(state.cuts, offset) - 1
            block = self._block(file, state, number)
            part = block.bytes[offset - state.cuts[number] :][: len(out)]
            np.copyto(np.asarray(out[: len(part)]), np.asarray(part))  # It releases the GIL.
            offset, out = offset + len(part), out[len(part) :]
            with self._lock:
                block.unread -= len(part)
                if block.unread <= 0:  # The kernel keeps what it has read.
                    self._blocks.pop((file, number), None)

    def _add(self, file: EncodedFile, cuts: list[int], number: int) -> Callable[[], None]:
        """Make room for a block. Returns the call that decodes it."""
        block = self._blocks[file, number] = _DecodedBlock(
            cuts[number + 1] - cuts[number], self._free
        )
        if len(self._blocks) > _MAX_BLOCKS:
            self._blocks.popitem(last=False)
        return lambda: run_into_future(
            block.filled, lambda: file.fill(cuts[number], block.bytes, block.scratch)
        )

    def _block(self, file: EncodedFile, state: _ReadState, number: int) -> _DecodedBlock:
        """Wait for a block, and start on the next ones if the file is read in order."""
        key, cuts = (file, number), state.cuts
        with self._lock:
            decode = None if key in self._blocks else self._add(file, cuts, number)
            self._blocks.move_to_end(key)
            block = self._blocks[key]
            if 0 < number - state.last <= 2:
                for later in range(number + 1, min(number + 1 + self._ahead, len(cuts) - 1)):
                    if (file, later) not in self._blocks:
                        self._pool.submit(self._add(file, cuts, later))
            state.last = number
        if decode:
            decode()
        if block.filled.exception():  # Try again next time: a remote base may come back.
            with self._lock:
                self._blocks.pop(key, None)
        block.filled.result()
        return block


def require_fuse() -> Any:
    """Import mfusepy, or raise with what this machine lacks for mounting."""
    platform.require_posix("mounting")
    advice = "mounting needs FUSE: install fuse3 (apt install fuse3), or macFUSE on macOS"
    try:
        library = require("mfusepy", "mount")
    except OSError as error:
        raise OSError(errno.ENOSYS, advice) from error
    if sys.platform == "linux":
        if not (shutil.which("fusermount3") or shutil.which("fusermount")):
            raise OSError(errno.ENOSYS, advice)
        if not os.access("/dev/fuse", os.R_OK | os.W_OK):
            why = "cannot be opened: run `modprobe fuse`, or give a container `--device /dev/fuse`"
            raise OSError(errno.ENODEV, why, "/dev/fuse")
    return library


class _Operations:
    """The FUSE operations, with the names and arguments that mfusepy calls them by."""

    use_ns = True

    def __init__(
        self,
        files: MountedFiles,
        cache: BlockCache,
        say: Callable[[str], None],
        on_start: Callable[[], None],
    ):
        self._files, self._cache, self._say, self._on_start = files, cache, say, on_start
        self._owner = {"st_uid": os.getuid(), "st_gid": os.getgid()}
        self._reported: set[str] = set()
        self.has_started = False

    def _io_error(self, error: Exception) -> OSError:
        """Print an error once, and turn it into EIO, which is all that a program gets."""
        if (message := f"error: {printable(str(error))}") not in self._reported:
            self._reported.add(message)
            self._say(message)
        return OSError(errno.EIO, os.strerror(errno.EIO))

    def _call(self, method: Callable[[str], T], path: str) -> T:
        try:
            return method(path[1:])
        except (FileNotFoundError, PermissionError):
            raise
        except Exception as error:
            raise self._io_error(error) from None

    def init(self, path: str) -> None:
        self.has_started = True
        self._on_start()

    def getattr(self, path: str, fh: int | None = None) -> dict[str, int]:
        mode, mtime, size, _ = self._call(self._files.entry, path)
        times = dict.fromkeys(("st_atime", "st_mtime", "st_ctime"), mtime)
        sizes = {"st_size": size, "st_blocks": -(-size // 512), "st_blksize": 1 << 20}
        return {"st_mode": mode, "st_nlink": 1, **self._owner, **times, **sizes}

    def readdir(self, path: str, fh: int) -> list[tuple[str, int, int]]:
        modes = {".": stat.S_IFDIR, "..": stat.S_IFDIR} | self._call(self._files.list_folder, path)
        return [(name, mode, 0) for name, mode in modes.items()]

    def readlink(self, path: str) -> str:
        return str(self._call(self._files.entry, path).content)

    def open(self, path: str, flags: int) -> int:
        self._call(self._files.open, path)
        return 0

    def release(self, path: str, fh: int) -> None:
        if source := self._files.release(path[1:]):
            self._cache.forget(source)
            source.close()

    def read(self, path: str, offset: int, out: memoryview) -> int:
        """Read straight into libfuse's buffer, which mfusepy's own `read` would copy into."""
        try:
            source = self._files.source(path[1:])
            out = out[: max(0, source.size - offset)]
            if hasattr(source, "cuts"):
                self._cache.read_into(cast(EncodedFile, source), offset, out)
                return len(out)
            source.read_into(offset, out)
            if (descriptor := source.descriptor) is not None:
                now, entry = os.fstat(descriptor), self._files.entry(path[1:])
                if (now.st_mtime_ns, now.st_size) != (entry.mtime, entry.size):
                    raise HptioError(f"{source.name} has changed; mount the folder again")
            return len(out)
        except Exception as error:
            raise self._io_error(error) from None


def serve(
    files: MountedFiles,
    folder: str,
    say: Callable[[str], None],
    *,
    threads: int | None = None,
    allow_other: bool = False,
    on_start: Callable[[], None] = lambda: None,
) -> None:
    """Mount the files on an empty folder. Returns at SIGINT, SIGTERM or an unmount."""
    if os.listdir(folder):
        raise OSError(errno.ENOTEMPTY, "the mount would hide its files", folder)

    class Server(require_fuse().FUSE):  # type: ignore[misc]
        def read(self, path: bytes, buffer: Any, size: int, offset: int, info: Any) -> int:
            address = ctypes.addressof(buffer.contents)
            out = memoryview((ctypes.c_ubyte * _MAX_READ_BYTES).from_address(address)).cast("B")
            return operations.read(path.decode(self.encoding, self.errors), offset, out[:size])

    def start() -> None:
        on_start()
        say(f"Mounted on {folder}. Ctrl-C unmounts it.")

    with closing(BlockCache(threads)) as cache:
        operations = _Operations(files, cache, say, start)
        try:
            Server(
                operations,
                os.path.realpath(folder),
                foreground=True,
                fsname="hptio",
                ro=True,
                default_permissions=True,
                allow_other=allow_other,
                auto_unmount=sys.platform == "linux",
                kernel_cache=True,
                attr_timeout=files.cache_seconds,
                entry_timeout=files.cache_seconds,
            )
        except RuntimeError:  # libfuse reports a signal in this way too.
            if not operations.has_started:
                raise OSError(errno.EIO, "FUSE could not mount it", folder) from None


def mount(
    src: str, folder: str, options: CommonOptions, say: Callable[[str], None], allow_other: bool
) -> None:
    """Serve a file or a tree as it would be unpacked."""
    require_fuse()
    path = as_path(src)
    if is_url(path) and not hub.is_repo_url(path):
        raise FormatError(f"{redacted(path)} is not local; name a path or hf://org/name")
    path = input_at(path, options.storage_options).src
    point, real = os.path.realpath(folder), os.path.realpath(path)
    if os.path.commonpath([point, real]) == point:
        raise FormatError(f"mounting on {folder} would hide {src} itself; name another folder")
    with ExitStack() as stack:
        view = UnpackedView(path, options, stack)
        if not os.path.lexists(folder):
            os.makedirs(folder)
            stack.callback(os.rmdir, point)
        serve(view, folder, say, threads=options.threads, allow_other=allow_other)
