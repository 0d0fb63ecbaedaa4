"""`Store`, and what it does besides adding."""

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

from hptio.errors import CorruptError, FormatError, HptioError, listing
from hptio.folders import registry
from hptio.packing.originals import write_original
from hptio.packing.transfer import Planned
from hptio.runtime.workers import Workers
from hptio.storage import platform
from hptio.storage.publish.file import blaming, publish
from hptio.storage.publish.locks import opened_with_lock, try_lock
from hptio.storage.publish.temporaries import sweep
from hptio.storage.stored import STORE_LOCK, Stored, real_path
from hptio.store.adding import Adder, rebase
from hptio.store.catalogue import Catalogue, opened_catalogue
from hptio.store.finding import Path, find
from hptio.store.links import LeftError, Link, Links, private_record, replacing, target_of
from hptio.store.objects import DAMAGE, SHOWN_DIGITS, Objects, TrialObjects
from hptio.store.planning import MOST_DEPTH, Planner
from hptio.store.reading import StoredFile
from hptio.store.report import FileReport, Member, Report, Verified

T = TypeVar("T")

_SHORTEST_ID = 6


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

    def __init__(self, root: Path | None = None) -> None:
        platform.require_posix("the store")
        self.root = os.path.realpath(os.path.expanduser(root or _default_root()))
        self._is_chosen = bool(root)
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

    def _is_ours(self) -> bool:
        return not os.path.exists(self._lock) or os.stat(self._lock).st_uid == os.geteuid()

    def _require(self) -> None:
        if not os.path.isdir(self._objects.folder):
            raise FormatError(f"there is no store at {self.root}; name it with --store")

    @contextmanager
    def _locked(self) -> Iterator[Catalogue]:
        """Let in one writer at a time. Readers need no lock."""
        if not self._is_ours():
            raise FormatError(
                f"the store {self.root} belongs to another user, who could not read what you put "
                "there. Run this as that user, or name a store of your own with --store"
            )
        self.create()
        with opened_with_lock(self._lock):
            sweep(self.root)
            with opened_catalogue(self._objects) as catalogue:
                yield catalogue

    @contextmanager
    def _unlocked(self) -> Iterator[Catalogue]:
        """The catalogue, to read. It is a copy while a writer is at work, or the disk is full."""
        with ExitStack() as stack:
            try:
                stack.enter_context(try_lock(self._lock))
                is_copy = not self._is_ours()
                catalogue = stack.enter_context(opened_catalogue(self._objects, is_copy=is_copy))
            except OSError:
                catalogue = stack.enter_context(opened_catalogue(self._objects, is_copy=True))
            yield catalogue

    def _steadily(self, read: Callable[[], T]) -> T:
        """A writer may remove a base while a chain is opened. So what fails is tried in peace."""
        try:
            return read()
        except (HptioError, FileNotFoundError):
            if not os.path.exists(self._lock):
                raise
        with opened_with_lock(self._lock):
            return read()

    def add(
        self,
        *paths: Path,
        exclude: str | Collection[str] = (),
        dry_run: bool = False,
        threads: int | None = None,
        progress: bool = False,
    ) -> Report:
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
        started, device = time.perf_counter(), None if self._is_chosen else _device_of(self.root)
        found = find(paths, self.root, exclude, tidy=not dry_run)
        for path in paths:
            if device not in (None, _device_of(real_path(path))):
                raise FormatError(
                    f"{path} is on another disk than the store {self.root}, which would have to "
                    "hold its weights. Name a store with --store: one on that disk, or this one"
                )
        with ExitStack() as stack:
            copy = None
            if dry_run:
                copy = stack.enter_context(opened_catalogue(TrialObjects(self.root), is_copy=True))

            def locked() -> AbstractContextManager[Catalogue]:
                return nullcontext(copy) if copy else self._locked()

            adder = Adder(found, self._links, locked, device, dry_run)
            for path, alias in found.links.items():
                adder.learn(path, alias)
            with Planned(threads, "Storing" if progress else None) as planned:
                adder.add_files(planned)
            with Workers(threads, "Moving relatives" if progress else None) as workers:
                adder.settle(workers)
            adder.account()
        return Report(adder.reports, time.perf_counter() - started, dry_run)

    def _restore(self, path: str, alias: str, made: dict[str, str], workers: Workers) -> FileReport:
        """`made` has a restored file for each group of hard links."""
        if not (target := target_of(path)):
            raise LeftError("it changed meanwhile")
        root, id = target
        if not os.path.exists(self._objects.path(id)) and root != self.root:
            raise LeftError(f"it is in the store {root}; name that with --store")
        with self._objects.opened(id) as envelope:
            record = self._links.find(id, path) or private_record(path, envelope)

            def stamped(finished: str) -> AbstractContextManager[None]:
                record.stamp.apply(finished)
                return nullcontext()

            with replacing(path, lambda each: target_of(each) == target) as new:
                with suppress(KeyError, OSError):
                    os.link(made[id + record.group], new)
                if not (is_joined := os.path.exists(new)):
                    with blaming(path), publish(new, durable=True, around=stamped) as sink:
                        write_original(envelope, sink, workers)
        if record.group:
            made[id + record.group] = path
        return FileReport(alias, "restored", 0, 0 if is_joined else envelope.original.size, id)

    def restore(
        self,
        *paths: Path,
        exclude: str | Collection[str] = (),
        threads: int | None = None,
        progress: bool = False,
    ) -> Report:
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
        found = find(paths, self.root, exclude, tidy=True)
        links, nbytes = found.links, 0
        for target in filter(None, map(target_of, links if progress else ())):
            with suppress(*DAMAGE):
                nbytes += self._objects.source_bytes(target[1])
        reports, made = [], dict[str, str]()
        failures = [f"any in {path}: {why}" for path, why in found.unlisted.items()]
        with Planned(threads, "Restoring" if progress else None) as workers:
            workers.plan(nbytes)
            for path, alias in links.items():
                try:
                    reports.append(
                        self._steadily(partial(self._restore, path, alias, made, workers))
                    )
                except (LeftError, HptioError, PermissionError, FileNotFoundError) as error:
                    if target_of(path):
                        failures.append(f"{alias}: {getattr(error, 'strerror', None) or error}")
        if failures:
            heading = f"restored {len(reports)} of {len(links)} files. These are still links"
            raise CorruptError(listing(heading, failures))
        return Report(reports, time.perf_counter() - started)

    def _ids(self, catalogue: Catalogue) -> builtins.list[str]:
        """Also those whose objects are missing."""
        return [*dict.fromkeys([*catalogue.ids(), *self._objects.ids(), *self._links.ids()])]

    def _member(self, catalogue: Catalogue, id: str) -> Member:
        sizes, links = catalogue.sizes(id) or (0, 0), self._links
        return Member(id, links.name(id), *sizes, catalogue.bases(id), links.of(id))

    def list(self) -> builtins.list[Member]:
        """Every object: its `id`, `name`, `source_bytes`, `stored_bytes`, `bases` and `links`."""
        with self._unlocked() as catalogue:
            return [self._member(catalogue, id) for id in self._ids(catalogue)]

    def family(self, id: str) -> builtins.list[Member]:
        """As `list`, but only the objects that are joined to this one by bases."""
        with self._unlocked() as catalogue:
            ids, seen = [id], {id}
            for each in ids:
                new = {*catalogue.bases(each), *catalogue.dependents(each)} - seen
                ids += sorted(new)
                seen |= new
            return [self._member(catalogue, each) for each in ids]

    def _doubt_about(self, id: str, links: builtins.list[Link]) -> str | None:
        """Why an object with no link in its place may be needed all the same."""
        if not os.path.exists(self._objects.path(id)):  # As after a removal that was cut short.
            return None
        remedy = "`hptio store add` finds the links in a folder"
        if moved := [link.path for link in links if link.state == "moved"]:
            return f"the link {moved[0]} was moved, or cannot be seen from here. {remedy}"
        if not links:
            return f"its links are not known. {remedy}"
        with suppress(*DAMAGE), closing(StoredFile(Stored(self.root, id), id)) as original:
            for note in registry.notes_on(registry.key_of(original)):
                if not os.path.isfile(note.base) and registry.key_at(note.delta) == note.key:
                    return f"{note.delta} is a delta over it, and {note.base} is gone"
        return None

    def _removable(self, start: str, ids: builtins.list[str], force: bool) -> str:
        """The id that starts so. Raises unless its object may go."""
        matches = [id for id in ids if id.startswith(start)]
        if len(matches) != 1 or len(start) < _SHORTEST_ID:
            raise FormatError(
                f"expected {_SHORTEST_ID} or more digits that start the id of one object in "
                f"{self.root}, found {start!r}; `hptio store list` shows the ids"
            )
        links = self._links.of(id := matches[0])
        if there := [link.path for link in links if link.state == "there"]:
            heading = f"{start} is the only copy of these files. Restore or delete them first"
            raise FormatError(listing(heading, there))
        if not force and (doubt := self._doubt_about(id, links)):
            raise FormatError(
                f"{start} may still be in use, since {doubt}. --force removes it all the same"
            )
        return id

    def remove(
        self, *ids: str, force: bool = False, threads: int | None = None, progress: bool = False
    ) -> Report:
        """Delete objects for good, once those that lie over them have been stored anew.

        Args:
            ids: As `list` gives them, or their first six digits or more.
            force: Whether to go on although a link may have moved, or a delta needs the object.
            threads: How many to use. By default one for each core.
            progress: Whether to draw a bar, if standard error is a terminal.

        Raises:
            FormatError: While a link to one of them remains. Nothing is removed then.
            CorruptError: If an object that stays needs one of them, and cannot be read.
        """
        self._require()
        started, label = time.perf_counter(), "Moving relatives" if progress else None
        reports: dict[str, FileReport] = {}
        with self._locked() as catalogue, Workers(threads, label) as workers:
            catalogue.refresh(always=True)
            known, planner = self._ids(catalogue), Planner(catalogue)
            going = {self._removable(start, known, force) for start in ids}
            staying = {each for id in going for each in catalogue.dependents(id)} - going
            members = {id: self._member(catalogue, id) for id in sorted(going | staying)}
            ranks = {id: catalogue.sketch(id).rank(members[id].source_bytes) for id in staying}
            for id in sorted(staying, key=lambda id: (ranks[id], id)):
                bases = Planner(catalogue).best_bases(id, without=going)
                rebase(catalogue, id, bases, workers, must_gain=False)
                bases = builtins.list(map(self._links.name, catalogue.bases(id)))
                after = self._member(catalogue, id).stored_bytes
                reports[id] = FileReport(
                    members[id].name, "rebased", members[id].stored_bytes, after, id, bases
                )
            # A kill must leave no object without its base.
            for id in sorted(going, key=planner.depth, reverse=True):
                with suppress(FileNotFoundError):
                    os.unlink(self._objects.path(id))
                platform.sync_folder(self._objects.folder)
                catalogue.forget(id)
                self._links.forget(id)
                reports[id] = FileReport(
                    members[id].name, "removed", members[id].stored_bytes, 0, id
                )
        return Report([*reports.values()], time.perf_counter() - started)

    def verify(self, *, threads: int | None = None, progress: bool = False) -> Verified:
        """Decode every object from the disk, and compare it with its SHA-256.

        Args:
            threads: How many to use. By default one for each core.
            progress: Whether to draw a bar, if standard error is a terminal.

        Returns:
            The number of `objects` and their originals' `nbytes`.

        Raises:
            CorruptError: Naming each damaged or missing object, and every model that it costs.
        """
        self._require()
        started, members = time.perf_counter(), {member.id: member for member in self.list()}
        nbytes, errors = sum(each.source_bytes for each in members.values()), dict[str, object]()
        with Planned(threads, "Verifying" if progress else None) as workers:
            workers.plan(nbytes)
            for id in members:
                try:
                    self._steadily(partial(self._objects.check, id, workers))
                except DAMAGE as error:
                    # One that is gone, and that nothing asks for, has been removed.
                    states = {link.state for link in self._links.of(id)} - {"gone"}
                    if states or os.path.exists(self._objects.path(id)):
                        errors[id] = error
        lost = {base for id in errors for base in members[id].bases if base in members}
        errors |= {id: "it is missing" for id in lost if not os.path.exists(self._objects.path(id))}
        if errors:
            raise CorruptError(_losses(members, errors))
        return Verified(len(members), nbytes, time.perf_counter() - started)


def _losses(members: dict[str, Member], errors: dict[str, object]) -> str:
    """Say which objects are at fault, and which models each of them costs."""
    causes = {id: {id} for id in errors}
    for _ in range(MOST_DEPTH):
        for id in errors:
            below = [causes[base] for base in members[id].bases if base in errors]
            causes[id] = set[str]().union(*below) or {id}
    parts = []
    for cause in (id for id in errors if id in causes[id]):
        lost = [members[id] for id in errors if cause in causes[id]]
        names = [
            f"{each.id[:SHOWN_DIGITS]}  {name}"
            for each in lost
            for name in [link.alias for link in each.links] or ["(no link is known)"]
        ]
        parts.append(
            listing(
                f"the object {cause[:SHOWN_DIGITS]} is damaged ({errors[cause]}). It costs", names
            )
        )
    remedy = (
        "Add a good copy of the damaged object's own file, or put the object back from a backup"
    )
    return "\n".join([*parts, remedy])
