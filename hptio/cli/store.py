"""The commands under `hptio store`."""

import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

import hptio
from hptio.cli import display, examples
from hptio.cli.frame import FOUND_SOMETHING, PATH, json_option, say, say_json, speed_options, width
from hptio.cli.packing import savings
from hptio.errors import CorruptError
from hptio.runtime.text import printable

if TYPE_CHECKING:
    from hptio.store.report import FileReport, Member, Report

_SNAPSHOT = re.compile(r".*/models--([^/]+)/snapshots/([0-9a-f]{7})[0-9a-f]{33}/(.+)")


def _short(path: str) -> str:
    """A path from the working folder or the home folder. In a Hub cache, org/name@commit/file."""
    if match := _SNAPSHOT.fullmatch(path):
        return f"{match[1].replace('--', '/')}@{match[2]}/{match[3]}"
    for start, sign in ((os.getcwd(), ""), (os.path.expanduser("~"), "~/")):
        if path.startswith(f"{start}/"):
            return sign + path[len(start) + 1 :]
    return path


def _why(file: "FileReport") -> str:
    if file.action in ("stored", "rebased"):
        more = f" and {len(file.bases) - 1} more" * (len(file.bases) > 1)
        over = f"over {_short(file.bases[0])}{more}" if file.bases else "alone"
        return f"now {over}" if file.action == "rebased" else over
    reasons = {"duplicate": "its bytes were in the store", "learnt": "a moved or copied link"}
    return reasons.get(file.action, file.action)


def _table(report: "Report") -> Iterator[str]:
    files = [file for file in report.files if file.action != "left"]
    rows = [[_short(f.path), *savings(f.source_bytes, f.stored_bytes)] for f in files]
    if rows:
        total = ["total", *savings(report.source_bytes, report.stored_bytes)]
        rows = [["file", "before", "after", "saved"], *rows, total]
        reasons = iter(["why", *map(_why, files), ""])
        for line, row in _with_rows(rows):
            yield printable(f"{line}  {next(reasons)}".rstrip()) if row else line
    for file in report.files:
        if file.action == "left":
            yield printable(f"{_short(file.path)} is left as it is: {file.why}")


def _with_rows(rows: list[list[str]]) -> Iterator[tuple[str, bool]]:
    """The lines of a table, and whether each has a row's figures or only its long name."""
    names = {printable(row[0]) for row in rows}
    return ((line, line not in names) for line in display.table(rows, width()))


def family_tree(members: "list[Member]") -> Iterator[str]:
    """Each object under its first base, with its links."""
    from hptio.store.objects import SHOWN_DIGITS

    ids = {member.id for member in members}
    over: dict[str | None, list[Member]] = {}
    for member in sorted(members, key=lambda each: each.name):
        over.setdefault(next((id for id in member.bases if id in ids), None), []).append(member)
    rows = [["model", "id", "size", "stored"]]

    def add(member: "Member", branch: str, indent: str) -> None:
        sizes = map(display.size, (member.source_bytes, member.stored_bytes))
        states = {link.state for link in member.links if link.alias == member.name}
        mark = "" if "there" in states else f" ({min(states, default='no link')})"
        rows.append([f"{branch}{_short(member.name)}{mark}", member.id[:SHOWN_DIGITS], *sizes])
        dependents = over.get(member.id, [])
        notes = [
            f"also {_short(link.alias)}" + ("" if link.state == "there" else f" ({link.state})")
            for link in member.links
            if link.alias != member.name
        ]
        notes += [f"also over {id[:SHOWN_DIGITS]}" for id in member.bases[1:]]
        rows.extend([f"{indent}{'│' if dependents else ' '} {n}", "", "", ""] for n in notes)
        for each in dependents:
            is_last = each is dependents[-1]
            add(
                each, indent + ("└─ " if is_last else "├─ "), indent + ("   " if is_last else "│  ")
            )

    for member in over.get(None, []):
        add(member, "", "")
    sums = sum(each.source_bytes for each in members), sum(each.stored_bytes for each in members)
    return display.table([*rows, ["total", "", *map(display.size, sums)]], width())


def _finish(report: "Report", as_json: bool, verb: str, noun: str, *actions: str) -> None:
    if as_json:
        return say_json(report)
    done = display.count(sum(file.action in actions for file in report.files), noun)
    if report.dry_run:
        return say(f"Would have {verb} {done}. Nothing was changed.")
    say(f"{verb.capitalize()} {done} in {report.seconds:.2f} s.")


_store_option = click.option(
    "--store",
    "root",
    type=PATH,
    metavar="FOLDER",
    help="The store.  [default: $HPTIO_STORE, else in the user's data folder]",
)
_paths = click.argument("paths", type=PATH, nargs=-1, required=True, metavar="PATH...")
_exclude_option = click.option(
    "--exclude", multiple=True, metavar="GLOB", help="Pass over such paths. May be repeated."
)


@click.group("store", epilog=examples.STORE)
def store_command() -> None:
    """Shrink every model on a disk where it lies.

    Each weights file becomes a link to an object in the store, which holds it over its relatives.
    """


@store_command.command("add")
@_paths
@_store_option
@_exclude_option
@click.option("--dry-run", is_flag=True, help="Show the result, and change nothing.")
@speed_options
@json_option
def add_command(paths: tuple[str, ...], root: str | None, as_json: bool, **options: Any) -> None:
    """Take in the weights files under each PATH, and leave links in their place.

    hptio follows the links by itself. Other programs need `hptio store mount`.
    """
    store = hptio.Store(root)
    report = store.add(*paths, progress=True, **options)
    for line in () if as_json else _table(report):
        say(line)
    _finish(report, as_json, "stored", "file", "stored", "duplicate")
    is_linked = any(file.action in ("stored", "duplicate") for file in report.files)
    if is_linked and not (as_json or report.dry_run or os.path.ismount(f"{store.root}/view")):
        say("Other programs can read them while `hptio store mount` runs.")


@store_command.command("restore")
@_paths
@_store_option
@_exclude_option
@speed_options
@json_option
def restore_command(
    paths: tuple[str, ...], root: str | None, as_json: bool, **options: Any
) -> None:
    """Put the real files back for the links under each PATH. Their objects stay."""
    report = hptio.Store(root).restore(*paths, progress=True, **options)
    _finish(report, as_json, "restored", "file", "restored")


@store_command.command("list")
@_store_option
@json_option
def list_command(root: str | None, as_json: bool) -> None:
    """Show the families as trees, with what each member costs and where its links are."""
    members = (store := hptio.Store(root)).list()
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
    """Delete objects for good, once their links are gone. Their dependents are stored anew."""
    report = hptio.Store(root).remove(*ids, progress=True, **options)
    for line in () if as_json else _table(report):
        say(line)
    _finish(report, as_json, "removed", "object", "removed")


@store_command.command("verify")
@_store_option
@speed_options
@json_option
def verify_command(root: str | None, as_json: bool, **options: Any) -> None:
    """Check every object against its SHA-256, and name each model that damage costs."""
    try:
        result = hptio.Store(root).verify(progress=True, **options)
    except CorruptError as error:
        say_json({"ok": False, "message": str(error)}) if as_json else say(error)
        raise click.exceptions.Exit(FOUND_SOMETHING) from None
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

    (store := hptio.Store(root)).create()
    mount_store(store.root, background=background)
