"""Runs `pack` or `unpack` over a tree: in place, or into a copy."""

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

from hptio.errors import FormatError, HptioError, format_list, warn
from hptio.folders.guard import check_replaceable
from hptio.folders.names import parse_name
from hptio.folders.opening import open_checkpoint
from hptio.folders.options import LoadOptions
from hptio.folders.packed import Digest, manifest_folder_of, original_name, weights_folders
from hptio.folders.transaction import Transaction
from hptio.formats.registry import HPT
from hptio.packing.copying import Copier, indexes_last
from hptio.packing.inputs import entry_key
from hptio.packing.packed_files import PackedFiles
from hptio.packing.rewriting import FixedTotalWorkers, Report, Rewriter
from hptio.storage import platform
from hptio.storage.access import is_write_protected, version_of
from hptio.storage.folder import FileIn, LocalFolder, RemoteFolder
from hptio.storage.listing import Listing
from hptio.storage.publish import temporaries
from hptio.storage.publish.folder import finish_enclosing_commits
from hptio.storage.publish.locks import folder_lock
from hptio.storage.source import address_of, file_sha256, open_path

_HUB_CACHE = re.compile(r"/(models|datasets|spaces)--[^/]+/(snapshots|blobs)/")
# In place, small files are committed together, so that a manifest is not written again for each.
_BATCH_BYTES = 64 << 20


def transfer(job: Rewriter) -> Report:
    """Rewrite the files that the job chooses, and keep or copy the others."""
    started, options = time.perf_counter(), job.options
    with ExitStack() as stack:
        if job.in_place and not options.dry_run:
            _refuse_hub_cache(job.target.name, [""])
            stack.enter_context(folder_lock(job.target.name))
            finish_enclosing_commits(job.target.name)
        job.list_files()
        label = job.progress_label if options.progress else None
        total_bytes = sum(map(job.original_bytes, job.tree.files))
        job.workers = stack.enter_context(FixedTotalWorkers(options.threads, label, total_bytes))
        if job.in_place:
            _rewrite_in_place(job)
        else:
            with _transaction(job) as change:
                deltas = _write_copy(job, change)
            for path in deltas:  # Opening a delta registers its new base as needed.
                with suppress(HptioError, OSError):
                    open_checkpoint(FileIn(job.target, path), LoadOptions()).close()
    if changes := job.packed.changes(job.other_digests, job.packed.expected):
        warn(format_list("these files are not as they were when the folder was packed", changes))
    files = sorted(job.reports, key=lambda each: each.path)
    before, after = sum(f.source_bytes for f in files), sum(f.stored_bytes for f in files)
    return Report(files, before, after, time.perf_counter() - started, options.dry_run)


def _transaction(job: Rewriter, subfolder: str = "") -> Transaction:
    return Transaction(
        job.target.at(subfolder),
        replace=job.options.force,
        replaces_models=job.is_folder and not job.in_place,
        any_format=True,
        writes_manifests=job.is_folder,
    )


def _group_hard_links(job: Rewriter, paths: Iterable[str]) -> list[list[str]]:
    """For each file, a list of its paths."""
    if not job.is_local:
        return [[path] for path in paths]
    groups: dict[Hashable, list[str]] = defaultdict(list)
    for path in paths:
        status = os.lstat(job.tree.path(path))
        groups[address_of(status) if status.st_nlink > 1 else path].append(path)
    return list(groups.values())


def _refuse_clashes(tree: Listing, new_paths: dict[str, str]) -> None:
    """Raise if two entries would get the same path."""
    old_paths = {folder: folder for folder in tree.folders}
    for path, new in new_paths.items():
        if (other := old_paths.setdefault(new, path)) != path:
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


def _rewrite_in_place(job: Rewriter) -> None:
    """Replace the files a batch at a time, so that little extra space is needed."""
    tree, dry_run = job.tree, job.options.dry_run
    _refuse_hub_cache(job.target.name, [*tree.files, *tree.links])
    for hard_links in _group_hard_links(job, job.new_paths):
        if why := job.reason_to_skip(hard_links):
            job.skip(hard_links, why)
    duplicates = _check_new_paths_are_free(job)
    if not dry_run:
        for folder in tree.folders:
            temporaries.sweep(tree.path(folder))
    for subfolder, batch in _batches(job):
        with _transaction(job, subfolder) as change:
            if not dry_run:
                change.lock()
            for hard_links in batch:
                # Another command may have changed this subfolder before the lock was taken.
                still_exists = os.path.lexists(tree.path(hard_links[0]))
                if still_exists and job.stage(hard_links, change, subfolder):
                    for path in hard_links:
                        _replace(change, subfolder, path, job.new_paths[path], duplicates)
    rewritten = {*job.new_paths, *job.new_paths.values()}
    others = [p for p in tree.files if p not in rewritten and os.path.lexists(tree.path(p))]
    for path in others:
        job.report_unchanged(path)
        if not dry_run and job.needs_digest(path):
            job.other_digests[path] = Digest(file_sha256(open_path, tree.path(path)))
        job.workers.advance(job.original_bytes(path))
    if not dry_run:
        _update_links_and_manifests(job, others, duplicates)


def _is_same_original(job: Rewriter, path: str, new: str) -> bool:
    """Whether the entry that is at `new` already is the other form of the one at `path`."""
    tree = job.tree
    if path in tree.links:
        return new in tree.links and tree.links[new].text == job.rename(tree.links[path].text)
    if os.path.islink(tree.path(new)) or not os.path.isfile(tree.path(new)):
        return False
    packed, plain = (path, new) if path in job.packed.readable else (new, path)
    file = PackedFiles(job.target, [packed]).readable.get(packed)
    return file is not None and file.digest.sha256 == file_sha256(open_path, tree.path(plain))


def _check_new_paths_are_free(job: Rewriter) -> set[str]:
    """Raise if another file is in the way. Returns those that hold the same, and so may go."""
    tree = job.tree
    new_paths = job.new_paths | {path: new for path, (new, _) in job.new_links().items()}
    _refuse_clashes(tree, new_paths)
    taken = {p: new for p, new in new_paths.items() if new != p and os.path.lexists(tree.path(new))}
    duplicates = {new for path, new in taken.items() if _is_same_original(job, path, new)}
    if different := [new for new in taken.values() if new not in duplicates]:
        if not job.options.force:
            why = "the packed and the unpacked file both exist, and differ; remove the stale one"
            raise FileExistsError(errno.EEXIST, why, tree.path(different[0]))
        check_replaceable(LocalFolder(job.target.name), different)
    return duplicates


def _batches(job: Rewriter) -> Iterator[tuple[str, list[list[str]]]]:
    """Each subfolder with some of its files, as groups of hard links, to commit together."""

    def common_folder(hard_links: list[str]) -> str:
        return posixpath.commonpath([os.path.dirname(path) for path in hard_links])

    sizes = {path: job.original_bytes(path) for path in job.new_paths}
    files = sorted(_group_hard_links(job, job.new_paths), key=common_folder)
    for subfolder, in_subfolder in groupby(files, common_folder):
        batch, nbytes = list[list[str]](), 0
        for hard_links in in_subfolder:
            if nbytes >= _BATCH_BYTES:
                yield subfolder, batch
                batch, nbytes = [], 0
            batch.append(hard_links)
            nbytes += sizes[hard_links[0]]
        yield subfolder, batch


def _replace(
    change: Transaction, subfolder: str, path: str, new: str, duplicates: set[str]
) -> None:
    """Tell the transaction that `new` takes over from `path`, and from a duplicate at `new`."""
    relative = partial(posixpath.relpath, start=subfolder or ".")
    for old in {path, new} if new in duplicates else {path}:
        change.repack(relative(old), relative(new))


def _update_links_and_manifests(job: Rewriter, others: list[str], duplicates: set[str]) -> None:
    """Rename the links to the rewritten files, and enter the `others` in the manifests."""
    tree, digests, links = job.tree, job.manifest_changes(others), job.new_links()
    owners = weights_folders([*tree.files, *job.new_paths.values()])
    owners = owners.union(job.packed.manifest_folders)
    by_folder: dict[str, list[str]] = {subfolder: [] for subfolder in job.packed.outdated}
    for path in {*digests, *links}:
        subfolder = os.path.dirname(path) if path in links else manifest_folder_of(path, owners)
        by_folder.setdefault(subfolder, []).append(path)
    for subfolder, paths in by_folder.items():
        # A folder may have gone meanwhile, and one that is read-only has had nothing packed.
        if not platform.may_write(tree.path(subfolder)):
            continue
        with _transaction(job, subfolder) as change:
            change.lock()
            relative = partial(posixpath.relpath, start=subfolder or ".")
            change.digests |= dict.fromkeys(map(relative, job.packed.outdated.get(subfolder, ())))
            for path in paths:
                if path in links:
                    new, link = links[path]
                    change.add_entry(relative(new), partial(platform.symlink, link.text))
                    _replace(change, subfolder, path, new, duplicates)
                elif version_of(tree.path(path)) == tree.versions.get(path):
                    change.digests[relative(path)] = digests[path]


def _write_copy(job: Rewriter, change: Transaction) -> list[str]:
    """Stage the whole result in one transaction. Returns the deltas copied with their bases."""
    tree, stale = job.tree, _check_destination(job, change)
    for hard_links in _group_hard_links(job, job.new_paths):
        job.stage(hard_links, change)
    others = [path for path in tree.files if path not in job.new_paths]
    for path in others:
        job.report_unchanged(path)
    if job.options.dry_run:
        return []
    copier = Copier(job.input.folder, job.workers, copies_whole_tree=job.is_folder)
    for first, *more in _group_hard_links(job, indexes_last(others)):
        with job.new_file(change, job.dest_name or first, job.input.stamp(first)) as sink:
            if digest := copier.copy(first, sink, job.needs_digest(first)):
                job.other_digests |= dict.fromkeys((first, *more), digest)
        for path in more:
            change.add_entry(path, partial(os.link, change.staged(first)))
    links = {path: (path, link) for path, link in tree.links.items()} | job.new_links()
    for new, link in links.values():
        change.add_entry(new, partial(platform.symlink, link.portable_text))
    for path in tree.folders:
        stamp = job.input.stamp(path)
        change.add_folder(path, stamp and stamp.for_copy())
    for path in stale:
        change.remove(path)
    change.digests |= job.manifest_changes(others)
    # Weights that are copied as they are must belong to the config that is copied too.
    change.depends_on(job.versions(path for path in others if parse_name(os.path.basename(path))))
    return copier.deltas


def _check_destination(job: Rewriter, change: Transaction) -> list[str]:
    """Raise if the copy cannot be made. Returns stale originals that would hide packed files."""
    tree, force, root = job.tree, job.options.force, job.target.name
    if tree.special:
        special = tree.path(tree.special[0])
        raise FormatError(f"{special} is a pipe, a socket, a device or a store; move it away")
    if not force:
        job.packed.refuse_lost()
    inputs = {key for path in tree.files for key in job.input.entry_keys(path)}

    def is_other_file(path: str) -> bool:
        return entry_key(job.target, path) not in inputs and job.target.has(path)

    if job.dest_name and is_other_file(job.dest_name):
        _refuse_second_source(job, platform.join(root, job.dest_name))
    new_paths = {p: job.dest_name or job.new_paths.get(p, p) for p in (*tree.files, *tree.links)}
    new_paths |= {path: new for path, (new, _) in job.new_links().items()}
    _refuse_clashes(tree, new_paths)
    if isinstance(job.target, RemoteFolder):
        _check_upload(job, new_paths.values())
    for new in new_paths.values():
        if entry_key(job.target, new) in inputs:
            raise FormatError(f"this would replace {new!r} in {root}, which is its own source")
    if force and isinstance(job.target, LocalFolder):
        for path in tree.files:
            if _is_protected_duplicate(job, path, new_paths[path]):
                change.repack(new_paths[path], new_paths[path])
    stale = []
    for path in set(map(original_name, job.new_paths.values())).difference(new_paths.values()):
        if (parse_name(os.path.basename(path)) or not job.dest_name) and is_other_file(path):
            stale.append(path)
    change.check(new_paths.values(), stale)
    return stale


def _refuse_second_source(job: Rewriter, existing: str) -> None:
    """Raise unless the existing destination is surely meant as one.

    A shell's glob that matches two files makes the second the destination.
    """
    is_packed, input_is_packed = (
        existing.endswith(HPT.suffix),
        job.tree.files[0].endswith(HPT.suffix),
    )
    looks_like_result = is_packed == (job.action == "packed") and is_packed != input_is_packed
    if not (job.options.force and looks_like_result):
        why = "it would be the destination. This command takes one source: run it for each file"
        raise FileExistsError(errno.EEXIST, why, existing)


def _is_protected_duplicate(job: Rewriter, path: str, new: str) -> bool:
    """Whether a write-protected file, such as a Git object, would be replaced by the same bytes."""
    if not is_write_protected(platform.join(job.target.name, new)):
        return False
    return file_sha256(job.target.open, new) == file_sha256(job.input.folder.open, path)


def _check_upload(job: Rewriter, new_paths: Iterable[str]) -> None:
    """Refuse what a remote folder cannot hold, or cannot replace in one step."""
    if job.tree.links:
        link = job.tree.path(next(iter(job.tree.links)))
        raise FormatError(
            f"{link} is a link, which {job.target.name} cannot hold; "
            "remove it, or copy its file there"
        )
    if not job.options.force:
        return
    # An index must come back as it was, so the shards cannot take new names as a save's do.
    for subfolder, name in map(posixpath.split, new_paths):
        file = parse_name(name)
        if file and file.kind == "index" and job.target.at(subfolder).has(name):
            raise FormatError(
                f"{job.target.at(subfolder).name} holds a model in shards, which a load could mix "
                "with the new ones; remove it first, or write elsewhere"
            )
