"""Runs `pack` or `unpack` over a tree: where it lies, or as a copy."""

import errno
import os
import posixpath
import re
import time
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from itertools import groupby

from hptio.errors import FormatError, HptioError, listing, warn
from hptio.folders.guard import check_replaceable
from hptio.folders.manifest import Digest, home_of, weights_folders
from hptio.folders.names import parse
from hptio.folders.opening import open_checkpoint
from hptio.folders.options import LoadOptions
from hptio.folders.packed import original_name
from hptio.folders.transaction import Transaction
from hptio.formats.registry import HPT
from hptio.packing.copying import Copier, indexes_last
from hptio.packing.links import relinked
from hptio.packing.origin import entry_in
from hptio.packing.report import Report
from hptio.packing.rewriting import Rewriter
from hptio.packing.survey import Survey
from hptio.runtime.workers import Workers
from hptio.storage import platform
from hptio.storage.access import is_write_protected, version_of
from hptio.storage.digests import file_sha256
from hptio.storage.folder import FileIn, LocalFolder, RemoteFolder
from hptio.storage.listing import Link, Listing
from hptio.storage.publish import temporaries
from hptio.storage.publish.journal import settle_from_above
from hptio.storage.publish.locks import folder_lock
from hptio.storage.source import address_of, open_path

_HUB_CACHE = re.compile(r"/(models|datasets|spaces)--[^/]+/(snapshots|blobs)/")
# In place, small files are committed together, so that a manifest is not written again for each.
_BATCH_BYTES = 64 << 20


class Planned(Workers):
    """One bar for all files, whose total is known before the first."""

    def plan(self, nbytes: int) -> None:
        super().expect(nbytes)

    def expect(self, nbytes: int) -> None:
        pass


def _transaction(job: Rewriter, inside: str = "") -> Transaction:
    return Transaction(
        job.target.at(inside),
        replace=job.options.force,
        replaces_models=job.is_folder and not job.in_place,
        any_format=True,
        writes_manifests=job.is_folder,
    )


def _by_file(job: Rewriter, paths: Iterable[str]) -> list[list[str]]:
    """The paths, with the hard links to one file together."""
    if not job.is_local:
        return [[path] for path in paths]
    groups: dict[Hashable, list[str]] = defaultdict(list)
    for path in paths:
        status = os.lstat(job.tree.path(path))
        groups[address_of(status) if status.st_nlink > 1 else path].append(path)
    return list(groups.values())


def _refuse_clashes(tree: Listing, names: dict[str, str]) -> None:
    origins = {folder: folder for folder in tree.folders}
    for path, new in names.items():
        if (other := origins.setdefault(new, path)) != path:
            raise FormatError(
                f"{tree.path(path)} and {tree.path(other)} would both become {new!r}; move one away"
            )


def _refuse_hub_cache(root: str, paths: Iterable[str]) -> None:
    real = platform.resolve(root)
    if any(_HUB_CACHE.search(platform.slashed(platform.join(real, each))) for each in paths):
        raise FormatError(
            f"{root} is or holds a Hub cache, whose files other programs rely on; name a "
            "destination outside it"
        )


def _are_two_forms(job: Rewriter, path: str, new: str) -> bool:
    """Whether the entry that has a file's or a link's new name stands for the same original."""
    tree = job.tree
    if path in tree.links:
        return new in tree.links and tree.links[new].text == job.rename(tree.links[path].text)
    packed, plain = (path, new) if path in job.survey.packed else (new, path)
    if os.path.islink(tree.path(new)) or not os.path.isfile(tree.path(new)):
        return False
    found = Survey(LocalFolder(job.root), [packed], ()).packed.get(packed)
    return found is not None and found.digest.sha256 == file_sha256(open_path, tree.path(plain))


def _check_in_place(job: Rewriter) -> set[str]:
    """Raise if a file is in the way. Returns those that only repeat what they are in the way of."""
    tree = job.tree
    names = job.renamed | {path: new for path, (new, _) in _links(job).items()}
    _refuse_clashes(tree, names)
    taken = {p: new for p, new in names.items() if new != p and os.path.lexists(tree.path(new))}
    repeats = {new for path, new in taken.items() if _are_two_forms(job, path, new)}
    if others := [new for new in taken.values() if new not in repeats]:
        if not job.options.force:
            why = "it lies beside another form that differs; remove the stale one"
            raise FileExistsError(errno.EEXIST, why, tree.path(others[0]))
        check_replaceable(LocalFolder(job.root), others)
    return repeats


def _links(job: Rewriter) -> dict[str, tuple[str, Link]]:
    return relinked(job.tree, job.renamed, job.rename, resuming=job.in_place)


def _batches(job: Rewriter) -> Iterator[tuple[str, list[list[str]]]]:
    """The files that change together, each time with the deepest folder that holds them."""

    def home(paths: list[str]) -> str:
        return posixpath.commonpath([os.path.dirname(path) for path in paths])

    sizes = {path: job.raw_bytes(path) for path in job.renamed}
    for inside, together in groupby(sorted(_by_file(job, job.renamed), key=home), home):
        batch, nbytes = list[list[str]](), 0
        for paths in together:
            if nbytes >= _BATCH_BYTES:
                yield inside, batch
                batch, nbytes = [], 0
            batch.append(paths)
            nbytes += sizes[paths[0]]
        yield inside, batch


def _replace(change: Transaction, inside: str, path: str, new: str, repeats: set[str]) -> None:
    for old in {path, new} if new in repeats else {path}:
        change.repack(posixpath.relpath(old, inside or "."), posixpath.relpath(new, inside or "."))


def _finish_in_place(job: Rewriter, others: list[str], repeats: set[str]) -> None:
    """Rename the links to files that have changed their names, and complete the manifests."""
    tree, entries, links = job.tree, job.manifest_entries(others), _links(job)
    homes = weights_folders([*tree.files, *job.renamed.values()]).union(job.survey.homes)
    by_home: dict[str, list[str]] = {inside: [] for inside in job.survey.outdated}
    for path in {*entries, *links}:
        inside = os.path.dirname(path) if path in links else home_of(path, homes)
        by_home.setdefault(inside, []).append(path)
    for inside, paths in by_home.items():
        # A folder may have gone meanwhile, and one that is read-only has had nothing packed.
        if not platform.may_write(tree.path(inside)):
            continue
        with _transaction(job, inside) as change:
            change.lock()
            relative = partial(posixpath.relpath, start=inside or ".")
            change.digests |= dict.fromkeys(map(relative, job.survey.outdated.get(inside, ())))
            for path in paths:
                if path in links:
                    new, link = links[path]
                    change.add_entry(relative(new), partial(platform.symlink, link.text))
                    _replace(change, inside, path, new, repeats)
                elif version_of(tree.path(path)) == tree.versions.get(path):
                    change.digests[relative(path)] = entries[path]


def _change_in_place(job: Rewriter) -> None:
    tree, is_real = job.tree, not job.options.dry_run
    _refuse_hub_cache(job.root, [*tree.files, *tree.links])
    for paths in _by_file(job, job.renamed):
        if why := job.why_left(paths):
            job.leave(paths, why)
    repeats = _check_in_place(job)
    for folder in tree.folders if is_real else ():
        temporaries.sweep(tree.path(folder))
    for inside, batch in _batches(job):
        with _transaction(job, inside) as change:
            if is_real:
                change.lock()
            # Another command may have had its turn in this subfolder meanwhile.
            for paths in (paths for paths in batch if os.path.lexists(tree.path(paths[0]))):
                for path in paths if job.rewrite_all_names(paths, change, inside) else ():
                    _replace(change, inside, path, job.renamed[path], repeats)
    written = {*job.renamed, *job.renamed.values()}
    others = [p for p in tree.files if p not in written and os.path.lexists(tree.path(p))]
    for path in others:
        job.report_kept(path)
        if is_real and job.is_hashed(path):
            job.found[path] = Digest(file_sha256(open_path, tree.path(path)))
        job.workers.advance(job.raw_bytes(path))
    if is_real:
        _finish_in_place(job, others, repeats)


def _check_upload(job: Rewriter, names: Iterable[str]) -> None:
    """Refuse what a store cannot hold, or cannot replace in one step."""
    for path in job.tree.links:
        raise FormatError(
            f"{job.tree.path(path)} is a link, which {job.root} cannot hold; "
            "remove it, or copy its file there"
        )
    # An index must come back as it was, so the shards cannot take new names as a save's do.
    for inside, name in map(posixpath.split, names if job.options.force else ()):
        if (file := parse(name)) and file.kind == "index" and job.target.at(inside).has(name):
            raise FormatError(
                f"{job.target.at(inside).name} holds a model in shards, which a load could mix "
                "with the new ones; remove it first, or write elsewhere"
            )


def _check_copy(job: Rewriter, change: Transaction) -> list[str]:
    """Raise if the copy cannot be made. Returns the files there that would hide packed ones."""
    tree, there = job.tree, platform.join(job.root, job.chosen or "")
    for path in tree.special:
        raise FormatError(
            f"{tree.path(path)} is a pipe, a socket, a device or a store; move it away"
        )
    if not job.options.force:
        job.survey.require_whole()
    sources = {entry for path in tree.files for entry in job.origin.entries(path)}

    def is_other_file(path: str) -> bool:
        return entry_in(job.target, path) not in sources and job.target.has(path)

    # A glob that matches two files makes the second the destination.
    if job.chosen and is_other_file(job.chosen):
        is_packed, was_packed = (each.endswith(HPT.suffix) for each in (there, tree.files[0]))
        if (
            not job.options.force
            or is_packed == was_packed
            or is_packed != (job.action == "packed")
        ):
            why = "it would be the destination. This command takes one source: run it for each file"
            raise FileExistsError(errno.EEXIST, why, there)
    names = {path: job.chosen or job.renamed.get(path, path) for path in (*tree.files, *tree.links)}
    names |= {path: new for path, (new, _) in _links(job).items()}
    _refuse_clashes(tree, names)
    if isinstance(job.target, RemoteFolder):
        _check_upload(job, names.values())
    for new in names.values():
        if entry_in(job.target, new) in sources:
            raise FormatError(f"this would replace {new!r} in {job.root}, which is its own source")
    # Git's objects are write-protected, and a copy that repeats one loses nothing.
    for path in tree.files if job.options.force and isinstance(job.target, LocalFolder) else ():
        pairs = (job.target, new := names[path]), (job.origin.folder, path)
        digests = (file_sha256(folder.open, name) for folder, name in pairs)
        if is_write_protected(platform.join(job.root, new)) and len(set(digests)) == 1:
            change.repack(new, new)
    plain = set(map(original_name, job.renamed.values())).difference(names.values())
    stale = [
        p for p in plain if (parse(os.path.basename(p)) or not job.chosen) and is_other_file(p)
    ]
    change.check(names.values(), stale)
    return stale


def _copy(job: Rewriter, change: Transaction) -> list[str]:
    """Returns the deltas that are copied together with their bases."""
    tree, stale = job.tree, _check_copy(job, change)
    for paths in _by_file(job, job.renamed):
        job.rewrite_all_names(paths, change)
    for path in (others := [path for path in tree.files if path not in job.renamed]):
        job.report_kept(path)
    if job.options.dry_run:
        return []
    copier = Copier(job.origin.folder, job.workers, keeps_tree=job.is_folder)
    for first, *more in _by_file(job, indexes_last(others)):
        with job.new_file(change, job.chosen or first, job.origin.stamp(first)) as sink:
            if digest := copier.copy(first, sink, job.is_hashed(first)):
                job.found |= dict.fromkeys((first, *more), digest)
        for path in more:
            change.add_entry(path, partial(os.link, change.staged(first)))
    links = {path: (path, link) for path, link in tree.links.items()} | _links(job)
    for new, link in links.values():
        change.add_entry(new, partial(platform.symlink, link.portable_text))
    for path in tree.folders:
        change.add_folder(path, (stamp := job.origin.stamp(path)) and stamp.for_copy())
    for path in stale:
        change.remove(path)
    change.digests |= job.manifest_entries(others)
    # Weights that are copied as they are must belong to the config that is copied too.
    change.depends_on(job.versions(path for path in others if parse(os.path.basename(path))))
    return copier.deltas


def transfer(job: Rewriter) -> Report:
    started, options = time.perf_counter(), job.options
    with ExitStack() as stack:
        if job.in_place and not options.dry_run:
            _refuse_hub_cache(job.root, [""])
            stack.enter_context(folder_lock(job.root))
            settle_from_above(job.root)
        job.list_files()
        workers = Planned(options.threads, job.activity if options.progress else None)
        job.workers = stack.enter_context(workers)
        workers.plan(sum(map(job.raw_bytes, job.tree.files)))
        if job.in_place:
            _change_in_place(job)
        else:
            with _transaction(job) as change:
                deltas = _copy(job, change)
            for path in deltas:  # Opening one notes its new base.
                with suppress(HptioError, OSError):
                    open_checkpoint(FileIn(job.target, path), LoadOptions()).close()
    if changed := job.survey.changed(job.found, job.survey.expected):
        warn(listing("these files are not as they were when the folder was packed", changed))
    files = sorted(job.reports, key=lambda each: each.path)
    before, after = sum(f.source_bytes for f in files), sum(f.stored_bytes for f in files)
    return Report(files, before, after, time.perf_counter() - started, options.dry_run)
