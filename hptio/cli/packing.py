"""The commands `pack`, `unpack` and `mount`."""

from functools import partial
from typing import TYPE_CHECKING, Any

import click

import hptio
from hptio.cli import display, examples
from hptio.cli.frame import PATH, json_option, say, say_json, speed_options, storage_option, width
from hptio.compress.settings import LEVELS
from hptio.runtime.text import printable

if TYPE_CHECKING:
    from hptio.packing.report import Report


def savings(before: int, after: int) -> list[str]:
    saved = f"{1 - after / before:.1%}" if before > after else "-"
    return [display.size(before), display.size(after), saved]


def _table(report: "Report", verb: str) -> str:
    """Only packing has savings to show. The files that were left alone get one row together."""
    done = [file for file in report.files if file.action == verb]
    others = [file for file in report.files if file.action != verb]
    rows = [["file", "before", "after", "saved"]]
    rows += [[file.path, *savings(file.source_bytes, file.stored_bytes)] for file in done]
    if others:
        nbytes = sum(file.source_bytes for file in others)
        label = f"{display.count(len(others), 'other file')}, {others[0].action}"
        rows.append([label, *savings(nbytes, nbytes)])
    rows.append(["total", *savings(report.source_bytes, report.stored_bytes)])
    lines = list(display.table(rows if verb == "packed" else [row[:3] for row in rows], width()))
    lines += [printable(f"{f.new_path} needs {', '.join(f.needs)}") for f in done if f.needs]
    files = display.count(len(done), "file")
    if report.dry_run:
        return "\n".join([*lines, f"Would have {verb} {files}. Nothing was written."])
    return "\n".join([*lines, f"{verb.capitalize()} {files} in {report.seconds:.2f} s."])


def _common(command: Any) -> Any:
    for option in (
        json_option,
        speed_options,
        storage_option,
        click.option("--force", is_flag=True, help="Replace existing files."),
        click.option("--dry-run", is_flag=True, help="Show the result, and write nothing."),
        click.argument("dest", type=PATH, required=False),
        click.argument("src", type=PATH),
    ):
        command = option(command)
    return command


@click.command("pack", epilog=examples.PACK)
@click.option(
    "--base", type=PATH, metavar="FOLDER", help="Store each file as a delta over its like in there."
)
@click.option(
    "--compress",
    "algo",
    type=click.Choice(list(LEVELS), case_sensitive=False),
    help="The algorithm.  [default: auto]",
)
@click.option("--level", type=int, metavar="N", help="For auto, 1 is fastest and 9 smallest.")
@_common
def pack_command(algo: str | None, level: int | None, as_json: bool, **options: Any) -> None:
    """Shrink a file or a whole folder, into DEST or else in place.

    Each weights file X, of nearly any format, becomes X.hpt. All else is copied. The result loads
    as SRC did, and `hptio unpack` gives SRC back, byte for byte.
    """
    report = hptio.pack(compress=hptio.Compress(algo, level=level), progress=True, **options)
    if as_json:
        say_json(report)
    else:
        say(_table(report, "packed"))


@click.command("unpack", epilog=examples.UNPACK)
@click.option(
    "--base",
    type=PATH,
    metavar="FOLDER",
    help="The base that SRC was packed over, if it has moved.",
)
@_common
def unpack_command(as_json: bool, **options: Any) -> None:
    """Give back what `hptio pack` took, into DEST or else in place."""
    report = hptio.unpack(progress=True, **options)
    if as_json:
        say_json(report)
    else:
        say(_table(report, "unpacked"))


@click.command("mount", epilog=examples.MOUNT)
@click.argument("src", type=PATH)
@click.argument("folder", type=PATH, metavar="DIR")
@click.option(
    "--base",
    type=PATH,
    metavar="FOLDER",
    help="The base that SRC was packed over, if it has moved.",
)
@click.option("--allow-other", is_flag=True, help="Let other users, and containers, read it.")
@storage_option
@speed_options
def mount_command(src: str, folder: str, allow_other: bool, **options: Any) -> None:
    """Show SRC in DIR as it would be unpacked, to any program, until Ctrl-C.

    Nothing is written: bytes are decoded as they are read. A model.hpt shows as model.safetensors.
    """
    from hptio.folders.options import CommonOptions
    from hptio.packing.mount.serving import mount

    mount(src, folder, CommonOptions(**options), partial(say, err=True), allow_other)
