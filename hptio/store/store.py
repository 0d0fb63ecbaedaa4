"""`Store`: adding, restoring, listing, removing and verifying."""

import builtins
import os
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import (
    AbstractContextManager,
    ExitStack,
    closing,
    contextmanager,
    nullcontext,
    suppress,
)
from functools import partial
from typing import TypeVar

from hptio.errors import CorruptError, FormatError, HptioError, format_list
from hptio.folders import delta_notes
from hptio.packing.originals import SkipFileError, write_original
from hptio.packing.rewriting import FixedTotalWorkers
from hptio.runtime.workers import Workers
from hptio.storage import platform
from hptio.storage.publish.file import errors_with_path, publish
from hptio.storage.publish.locks import opened_with_lock, try_lock
from hptio.storage.publish.temporaries import sweep
from hptio.storage.stored import STORE_LOCK, StoreAddress, real_path
from hptio.store.adding import Adder, rebase
from hptio.store.catalogue import Catalogue, open_catalogue
from hptio.store.links import (
    CHANGED,
    Links,
    LinkStatus,
    owner_only_record,
    replace_if_unchanged,
    target_of,
)
from hptio.store.objects import OBJECT_ERRORS, SHORT_ID_LENGTH, DryRunObjects, Objects
from hptio.store.planning import MAX_DEPTH, Planner
from hptio.store.reading import StoredFile
from hptio.store.report import FileOutcome, Member, StoreReport, VerifiedStore
from hptio.store.scanning import StrPath, scan_paths

T = TypeVar("T")

_MIN_ID_LENGTH = 6


def _default_root() -> str:
    from platformdirs import user_data_dir

    return os.environ.get("HPTIO_STORE") or os.path.join(user_data_dir("hptio", False), "store")


def _device_of(path: str) -> int:
    """The disk that a path is on, or would be on."""
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    return os.lstat(path).st_dev


class Store:
    """Keeps weights files small, each over its relatives, and leaves links where they were.

    hptio reads a link as it read the file. So does every other program while `hptio store mount`
    runs. Several processes may use one store at once.

    Args:
        root: The store's folder. By default `$HPTIO_STORE`, or else one in the user's data folder.

    Example:
        >>> hptio.save({"w": np.ones(9)}, "model/", format="safetensors")
        >>> store = hptio.Store("store")
        >>> [file.action for file in store.add("model").files]
        ['stored']
        >>> [file.action for file in store.restore("model").files]
        ['restored']
    """

    def __init__(self, root: StrPath | None = None) -> None:
        platform.require_posix("the store")
        self.root = os.path.realpath(os.path.expanduser(root or _default_root()))
        self._is_root_given = bool(root)
        self._objects, self._links = Objects(self.root), Links(self.root)
        self._lock = os.path.join(self.root, STORE_LOCK)

    def __repr__(self) -> str:
        return f"Store({self.root!r})"

    def create(self) -> None:
        """Make the store's folders, if they are not there yet. Only their owner may enter them."""
        os.makedirs(self.root, 0o700, exist_ok=True)
        if missing := {"objects", "links", "view", STORE_LOCK} - set(os.listdir(self.root)):
            for name in missing - {STORE_LOCK}:
                with suppress(FileExistsError):
                    os.mkdir(os.path.join(self.root, name), 0o700)
            os.close(os.open(self._lock, os.O_CREAT | os.O_WRONLY, 0o600))
            for folder in (self.root, os.path.dirname(self.root)):
                platform.sync_folder(folder)

    def _is_owner(self) -> bool:
        return not os.path.exists(self._lock) or os.stat(self._lock).st_uid == os.geteuid()

    def _require_store(self) -> None:
        if not os.path.isdir(self._objects.folder):
            raise FormatError(f"there is no store at {self.root}; name it with --store")

    @contextmanager
    def _locked(self) -> Iterator[Catalogue]:
        """Take the writers' lock, and give the catalogue. Readers need no lock."""
        if not self._is_owner():
            raise FormatError(
                f"the store {self.root} belongs to another user, who could not read what you put "
                "there. Run this as that user, or name a store of your own with --store"
            )
        self.create()
        with opened_with_lock(self._lock):
            sweep(self.root)
            with open_catalogue(self._objects) as catalogue:
                yield catalogue

    @contextmanager
    def _read_only_catalogue(self) -> Iterator[Catalogue]:
        """Give the catalogue without waiting: a copy, if a writer has it or the disk is full."""
        with ExitStack() as stack:
            try:
                stack.enter_context(try_lock(self._lock))
                in_memory = not self._is_owner()
                catalogue = stack.enter_context(open_catalogue(self._objects, in_memory=in_memory))
            except OSError:
                catalogue = stack.enter_context(open_catalogue(self._objects, in_memory=True))
            yield catalogue

    def _retry_under_lock(self, read: Callable[[], T]) -> T:
        """Call `read`, and if it fails again under the lock: a writer may have removed a base."""
        try:
            return read()
        except (HptioError, FileNotFoundError):
            if not os.path.exists(self._lock):
                raise
        with opened_with_lock(self._lock):
            return read()

    def add(
        self,
        *paths: StrPath,
        exclude: str | Collection[str] = (),
        dry_run: bool = False,
        threads: int | None = None,
        progress: bool = False,
    ) -> StoreReport:
        """Take in each weights file under the paths, and leave a link in its place.

        A file goes only once its object is on the disk and has decoded to the file's SHA-256. After
        a kill or a full disk, the same call finishes the job.

        Args:
            paths: Files and folders. A file is known by its content, whatever its name.
            exclude: Globs for the last parts of a path, such as `"*.ckpt"` or `"runs/today"`.
            dry_run: Whether only to work out the sizes, and change nothing.
            threads: How many to use. By default one for each core.
            progress: Whether to draw a bar, if standard error is a terminal.

        Returns:
            `source_bytes` and `stored_bytes`, and in `files` the same for each file, with its
            `action`, its `bases`, or `why` it was left.

        Raises:
            FormatError: For a path on another disk than the store, unless `root` was given.
        """
        started = time.perf_counter()
        device = None if self._is_root_given else _device_of(self.root)
        scanned = scan_paths(paths, self.root, exclude, recover=not dry_run)
        for path in paths:
            if device not in (None, _device_of(real_path(path))):
                raise FormatError(
                    f"{path} is on another disk than the store {self.root}, which would have to "
                    "hold its weights. Name a store with --store: one on that disk, or this one"
                )
        with ExitStack() as stack:
            copy = None
            if dry_run:
                copy = stack.enter_context(open_catalogue(DryRunObjects(self.root), in_memory=True))

            def locked() -> AbstractContextManager[Catalogue]:
                return nullcontext(copy) if copy else self._locked()

            reports = Adder(scanned, self._links, locked, device, dry_run).run(threads, progress)
        return StoreReport(reports, time.perf_counter() - started, dry_run)

    def _restore_file(
        self, path: str, alias: str, restored: dict[str, str], workers: Workers
    ) -> FileOutcome:
        """Replace one link by its file. `restored` has a path for each group of hard links."""
        if not (target := target_of(path)):
            raise SkipFileError(CHANGED)
        root, id = target
        if not os.path.exists(self._objects.path(id)) and root != self.root:
            raise SkipFileError(f"it is in the store {root}; name that with --store")
        with self._objects.open_envelope(id) as envelope:
            record = self._links.find(id, path) or owner_only_record(path, envelope)

            def stamped(finished: str) -> AbstractContextManager[None]:
                record.stamp.apply(finished)
                return nullcontext()

            with replace_if_unchanged(path, lambda each: target_of(each) == target) as new:
                with suppress(KeyError, OSError):
                    os.link(restored[id + record.group], new)
                is_hard_link = os.path.exists(new)
                if not is_hard_link:
                    with errors_with_path(path), publish(new, durable=True, around=stamped) as sink:
                        write_original(envelope, sink, workers)
        if record.group:
            restored[id + record.group] = path
        return FileOutcome(alias, "restored", 0, 0 if is_hard_link else envelope.original.size, id)

    def restore(
        self,
        *paths: StrPath,
        exclude: str | Collection[str] = (),
        threads: int | None = None,
        progress: bool = False,
    ) -> StoreReport:
        """Put the real files back for the links under the paths, each with its own access and time.

        The objects stay until they are removed. A file that cannot be restored keeps its link, and
        the others are restored all the same.

        Args:
            paths: Links and folders.
            exclude: As for `add`.
            threads: How many to use. By default one for each core.
            progress: Whether to draw a bar, if standard error is a terminal.

        Raises:
            CorruptError: At the end, naming each file that could not be restored.
        """
        started = time.perf_counter()
        scanned = scan_paths(paths, self.root, exclude, recover=True)
        links, nbytes = scanned.links, 0
        if progress:
            for _, id in filter(None, map(target_of, links)):
                with suppress(*OBJECT_ERRORS):
                    nbytes += self._objects.source_bytes(id)
        reports, restored = [], dict[str, str]()
        failures = [f"any in {path}: {why}" for path, why in scanned.unlistable.items()]
        with FixedTotalWorkers(threads, "Restoring" if progress else None, nbytes) as workers:
            for path, alias in links.items():
                restore = partial(self._restore_file, path, alias, restored, workers)
                try:
                    reports.append(self._retry_under_lock(restore))
                except (SkipFileError, HptioError, PermissionError, FileNotFoundError) as error:
                    if target_of(path):
                        failures.append(f"{alias}: {getattr(error, 'strerror', None) or error}")
        if failures:
            heading = f"restored {len(reports)} of {len(links)} files. These are still links"
            raise CorruptError(format_list(heading, failures))
        return StoreReport(reports, time.perf_counter() - started)

    def _ids(self, catalogue: Catalogue) -> builtins.list[str]:
        """The ids of all objects, also of those whose files are missing."""
        return [*dict.fromkeys([*catalogue.ids(), *self._objects.ids(), *self._links.ids()])]

    def _member(self, catalogue: Catalogue, id: str) -> Member:
        sizes, links = catalogue.sizes(id) or (0, 0), self._links
        return Member(id, links.name(id), *sizes, catalogue.bases(id), links.of(id))

    def list(self) -> builtins.list[Member]:
        """Every object: its `id`, `name`, `source_bytes`, `stored_bytes`, `bases` and `links`."""
        with self._read_only_catalogue() as catalogue:
            return [self._member(catalogue, id) for id in self._ids(catalogue)]

    def family(self, id: str) -> builtins.list[Member]:
        """As `list`, but only the objects that are joined to this one by bases."""
        with self._read_only_catalogue() as catalogue:
            ids, seen = [id], {id}
            for each in ids:
                new = {*catalogue.bases(each), *catalogue.dependents(each)} - seen
                ids += sorted(new)
                seen |= new
            return [self._member(catalogue, each) for each in ids]

    def _reason_to_keep(self, id: str, links: builtins.list[LinkStatus]) -> str | None:
        """Why an object may still be needed, although none of its links is in its place."""
        if not os.path.exists(self._objects.path(id)):  # As after a removal that was cut short.
            return None
        remedy = "`hptio store add` finds the links in a folder"
        if moved := [link.path for link in links if link.state == "moved"]:
            return f"the link {moved[0]} was moved, or cannot be seen from here. {remedy}"
        if not links:
            return f"its links are not known. {remedy}"
        with (
            suppress(*OBJECT_ERRORS),
            closing(StoredFile(StoreAddress(self.root, id), id)) as original,
        ):
            for note in delta_notes.notes_on(delta_notes.key_of(original)):
                if not os.path.isfile(note.base) and delta_notes.key_at(note.delta) == note.key:
                    return f"{note.delta} is a delta over it, and {note.base} is gone"
        return None

    def _id_to_remove(self, start: str, ids: builtins.list[str], force: bool) -> str:
        """The full id for the `start` of one. Raises unless its object may be removed."""
        matches = [id for id in ids if id.startswith(start)]
        if len(matches) != 1 or len(start) < _MIN_ID_LENGTH:
            raise FormatError(
                f"expected {_MIN_ID_LENGTH} or more digits that start the id of one object in "
                f"{self.root}, found {start!r}; `hptio store list` shows the ids"
            )
        id = matches[0]
        links = self._links.of(id)
        if there := [link.path for link in links if link.state == "there"]:
            heading = f"{start} is the only copy of these files. Restore or delete them first"
            raise FormatError(format_list(heading, there))
        if not force and (reason := self._reason_to_keep(id, links)):
            raise FormatError(
                f"{start} may still be in use, since {reason}. --force removes it all the same"
            )
        return id

    def remove(
        self, *ids: str, force: bool = False, threads: int | None = None, progress: bool = False
    ) -> StoreReport:
        """Delete objects for good, once those that lie over them have been rebased.

        Args:
            ids: As `list` gives them, or their first six digits or more.
            force: Whether to go on although a link may have moved, or a delta needs the object.
            threads: How many to use. By default one for each core.
            progress: Whether to draw a bar, if standard error is a terminal.

        Raises:
            FormatError: While a link to one of them remains. Nothing is removed then.
            CorruptError: If an object that stays needs one of them, and cannot be read.
        """
        self._require_store()
        started, label = time.perf_counter(), "Moving relatives" if progress else None
        reports = []
        with self._locked() as catalogue, Workers(threads, label) as workers:
            catalogue.refresh(always=True)
            known = self._ids(catalogue)
            removed = {self._id_to_remove(start, known, force) for start in ids}
            dependents = {each for id in removed for each in catalogue.dependents(id)} - removed
            before = {id: self._member(catalogue, id) for id in removed | dependents}
            order = {
                id: catalogue.sketch(id).sort_key(before[id].source_bytes) for id in dependents
            }
            for id in sorted(dependents, key=lambda id: (order[id], id)):
                bases = Planner(catalogue).best_bases(id, without=removed)
                rebase(catalogue, id, bases, workers, may_grow=True)
                old, new = before[id], self._member(catalogue, id)
                names = [self._links.name(base) for base in new.bases]
                sizes = old.stored_bytes, new.stored_bytes
                reports.append(FileOutcome(old.name, "rebased", *sizes, id, names))
            # The deepest go first, so that a kill leaves no object without its base.
            for id in sorted(removed, key=Planner(catalogue).depth, reverse=True):
                with suppress(FileNotFoundError):
                    os.unlink(self._objects.path(id))
                platform.sync_folder(self._objects.folder)
                catalogue.forget(id)
                self._links.forget(id)
                reports.append(
                    FileOutcome(before[id].name, "removed", before[id].stored_bytes, 0, id)
                )
        return StoreReport(reports, time.perf_counter() - started)

    def verify(self, *, threads: int | None = None, progress: bool = False) -> VerifiedStore:
        """Decode every object from the disk, and compare it with its SHA-256.

        Args:
            threads: How many to use. By default one for each core.
            progress: Whether to draw a bar, if standard error is a terminal.

        Returns:
            The number of `objects` and their originals' `nbytes`.

        Raises:
            CorruptError: Naming each damaged or missing object, and every model that it costs.
        """
        self._require_store()
        started, members = time.perf_counter(), {member.id: member for member in self.list()}
        nbytes, errors = sum(each.source_bytes for each in members.values()), dict[str, object]()
        with FixedTotalWorkers(threads, "Verifying" if progress else None, nbytes) as workers:
            for id in members:
                try:
                    self._retry_under_lock(partial(self._objects.check, id, workers))
                except OBJECT_ERRORS as error:
                    # One that is gone, and that nothing asks for, has been removed.
                    states = {link.state for link in self._links.of(id)} - {"gone"}
                    if states or os.path.exists(self._objects.path(id)):
                        errors[id] = error
        for base in {base for id in errors for base in members[id].bases if base in members}:
            if not os.path.exists(self._objects.path(base)):
                errors[base] = "it is missing"
        if errors:
            raise CorruptError(_damage_message(members, errors))
        return VerifiedStore(len(members), nbytes, time.perf_counter() - started)


def _damage_message(members: dict[str, Member], errors: dict[str, object]) -> str:
    """Say which objects are damaged themselves, and which models are lost with each."""
    causes = {id: {id} for id in errors}
    for _ in range(MAX_DEPTH):
        for id in errors:
            in_bases = [causes[base] for base in members[id].bases if base in errors]
            causes[id] = set[str]().union(*in_bases) or {id}
    paragraphs = []
    for cause in (id for id in errors if id in causes[id]):
        lines = []
        for id in (id for id in errors if cause in causes[id]):
            aliases = [link.alias for link in members[id].links] or ["(no link is known)"]
            lines += [f"{id[:SHORT_ID_LENGTH]}  {alias}" for alias in aliases]
        heading = f"the object {cause[:SHORT_ID_LENGTH]} is damaged ({errors[cause]})"
        paragraphs.append(format_list(f"{heading}. These models cannot be read", lines))
    remedy = "Add a good copy of the damaged object's own file, or restore the object from a backup"
    return "\n".join([*paragraphs, remedy])
