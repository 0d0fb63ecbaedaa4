"""The commands under `hptio store`."""

import os
import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

import hptio
from hptio.cli import display
from hptio.cli.common import (
    EXIT_FOUND,
    PATH,
    combine,
    examples,
    json_option,
    say,
    say_json,
    speed_options,
    terminal_width,
)
from hptio.errors import CorruptError
from hptio.runtime.terminal import printable

if TYPE_CHECKING:
    from hptio.store.report import FileOutcome, Member, StoreReport

_SNAPSHOT = re.compile(r".*/models--([^/]+)/snapshots/([0-9a-f]{7})[0-9a-f]{33}/(.+)")


def _short_path(path: str) -> str:
    """Shorten a path: from the working or the home folder, or as org/name@commit/file."""
    if match := _SNAPSHOT.fullmatch(path):
        return f"{match[1].replace('--', '/')}@{match[2]}/{match[3]}"
    for start, sign in ((os.getcwd(), ""), (os.path.expanduser("~"), "~/")):
        if path.startswith(f"{start}/"):
            return sign + path[len(start) + 1 :]
    return path


def _outcome(file: "FileOutcome") -> str:
    """The column "why" of a file's row."""
    if file.action in ("stored", "rebased"):
        over = f"over {_short_path(file.bases[0])}" if file.bases else "alone"
        if len(file.bases) > 1:
            over += f" and {len(file.bases) - 1} more"
        return f"now {over}" if file.action == "rebased" else over
    reasons = {"duplicate": "its bytes were in the store", "learnt": "a moved or copied link"}
    return reasons.get(file.action, file.action)


def _say_files(report: "StoreReport") -> None:
    """Print a table of the files that have changed, and a line for each one that was left."""
    if files := [file for file in report.files if file.action != "left"]:
        rows = [["file", "before", "after", "saved"]]
        rows += [
            [_short_path(f.path), *display.savings(f.source_bytes, f.stored_bytes)] for f in files
        ]
        rows.append(["total", *display.savings(report.source_bytes, report.stored_bytes)])
        say("\n".join(display.table(rows, terminal_width(), ["why", *map(_outcome, files), ""])))
    for file in report.files:
        if file.action == "left":
            say(printable(f"{_short_path(file.path)} is left as it is: {file.why}"))


def _say_total(report: "StoreReport", verb: str, noun: str, *actions: str) -> None:
    """Print the last line, which counts the files with one of these actions."""
    done = display.count(sum(file.action in actions for file in report.files), noun)
    if report.dry_run:
        say(f"Would have {verb} {done}. Nothing was changed.")
    else:
        say(f"{verb.capitalize()} {done} in {report.seconds:.2f} s.")


def family_tree(members: "list[Member]") -> Iterator[str]:
    """The lines of a tree that has each object under its first base, with its links."""
    from hptio.store.objects import SHORT_ID_LENGTH

    ids = {member.id for member in members}
    by_base: dict[str | None, list[Member]] = {}
    for member in sorted(members, key=lambda each: each.name):
        first_base = next((id for id in member.bases if id in ids), None)
        by_base.setdefault(first_base, []).append(member)
    rows = [["model", "id", "size", "stored"]]

    def add(member: "Member", branch: str, indent: str) -> None:
        sizes = map(display.size, (member.source_bytes, member.stored_bytes))
        states = {link.state for link in member.links if link.alias == member.name}
        mark = "" if "there" in states else f" ({min(states, default='no link')})"
        rows.append(
            [f"{branch}{_short_path(member.name)}{mark}", member.id[:SHORT_ID_LENGTH], *sizes]
        )
        dependents = by_base.get(member.id, [])
        notes = [
            f"also {_short_path(link.alias)}"
            + ("" if link.state == "there" else f" ({link.state})")
            for link in member.links
            if link.alias != member.name
        ]
        notes += [f"also over {id[:SHORT_ID_LENGTH]}" for id in member.bases[1:]]
        rows.extend([f"{indent}{'│' if dependents else ' '} {n}", "", "", ""] for n in notes)
        for each in dependents:
            twig, below = ("└─ ", "   ") if each is dependents[-1] else ("├─ ", "│  ")
            add(each, indent + twig, indent + below)

    for member in by_base.get(None, []):
        add(member, "", "")
    sums = sum(each.source_bytes for each in members), sum(each.stored_bytes for each in members)
    return display.table([*rows, ["total", "", *map(display.size, sums)]], terminal_width())


_store_option = click.option(
    "--store",
    "root",
    type=PATH,
    metavar="FOLDER",
    help="The store.  [default: $HPTIO_STORE, else in the user's data folder]",
)
_path_options = combine(
    click.argument("paths", type=PATH, nargs=-1, required=True, metavar="PATH..."),
    _store_option,
    click.option(
        "--exclude", multiple=True, metavar="GLOB", help="Pass over such paths. May be repeated."
    ),
)


@examples("""
    # See what a folder of models would shrink to
    hptio store add model/ tuned/ --store shelf/ --dry-run
    # Show the families, and what each member costs
    hptio store list --store shelf/
""")
@click.group("store")
def store_command() -> None:
    """Shrink every model on a disk where it lies.

    Each weights file becomes a link to an object in the store, which holds it over its relatives.
    """


@store_command.command("add")
@_path_options
@click.option("--dry-run", is_flag=True, help="Show the result, and change nothing.")
@speed_options
@json_option
def add_command(paths: tuple[str, ...], root: str | None, as_json: bool, **options: Any) -> None:
    """Take in the weights files under each PATH, and leave links in their place.

    hptio follows the links by itself. Other programs need `hptio store mount`.
    """
    store = hptio.Store(root)
    report = store.add(*paths, progress=True, **options)
    if as_json:
        return say_json(report)
    _say_files(report)
    _say_total(report, "stored", "file", "stored", "duplicate")
    is_linked = any(file.action in ("stored", "duplicate") for file in report.files)
    if is_linked and not (report.dry_run or os.path.ismount(f"{store.root}/view")):
        say("Other programs can read them while `hptio store mount` runs.")


@store_command.command("restore")
@_path_options
@speed_options
@json_option
def restore_command(
    paths: tuple[str, ...], root: str | None, as_json: bool, **options: Any
) -> None:
    """Put the real files back for the links under each PATH. Their objects stay."""
    report = hptio.Store(root).restore(*paths, progress=True, **options)
    if as_json:
        return say_json(report)
    _say_total(report, "restored", "file", "restored")


@store_command.command("list")
@_store_option
@json_option
def list_command(root: str | None, as_json: bool) -> None:
    """Show the families as trees, with what each member costs and where its links are."""
    store = hptio.Store(root)
    members = store.list()
    if as_json:
        say_json(members)
    else:
        say("\n".join(family_tree(members)) if members else f"{store.root} holds nothing.")


@store_command.command("remove")
@click.argument("ids", nargs=-1, required=True, metavar="ID...")
@_store_option
@click.option("--force", is_flag=True, help="Go on although a link was moved to an unknown place.")
@speed_options
@json_option
def remove_command(ids: tuple[str, ...], root: str | None, as_json: bool, **options: Any) -> None:
    """Delete objects for good, once their links are gone. Their dependents are rewritten."""
    report = hptio.Store(root).remove(*ids, progress=True, **options)
    if as_json:
        return say_json(report)
    _say_files(report)
    _say_total(report, "removed", "object", "removed")


@store_command.command("verify")
@_store_option
@speed_options
@json_option
def verify_command(root: str | None, as_json: bool, **options: Any) -> None:
    """Check every object against its SHA-256, and name each model that is damaged."""
    try:
        result = hptio.Store(root).verify(progress=True, **options)
    except CorruptError as error:
        if as_json:
            say_json({"ok": False, "message": str(error)})
        else:
            say(error)
        sys.exit(EXIT_FOUND)
    if as_json:
        say_json({"ok": True, **vars(result)})
    else:
        objects, size = display.count(result.objects, "object"), display.size(result.nbytes)
        say(f"OK: {objects}, {size} in {result.seconds:.2f} s")


@store_command.command("mount")
@_store_option
@click.option("--background", is_flag=True, help="Return once it serves, and go on serving.")
def mount_command(root: str | None, background: bool) -> None:
    """Let every program follow the store's links, until Ctrl-C."""
    from hptio.store.mount import mount_store

    store = hptio.Store(root)
    store.create()
    mount_store(store.root, background=background)
