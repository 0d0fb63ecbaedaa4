import shutil
import sys
from typing import Any

import click

from hptio import __version__, _core
from hptio.cli import display
from hptio.cli.frame import (
    FOUND_SOMETHING,
    Commands,
    json_option,
    output_options,
    say,
    say_json,
    threads_option,
)
from hptio.errors import CorruptError
from hptio.safetensors.scaffold import scaffold
from hptio.storage.folder import Src
from hptio.tools.convert import Written, convert
from hptio.tools.info import summarise
from hptio.tools.verify import verify


def _source(src: str) -> Src:
    return sys.stdin.buffer if src == "-" else src


def _report(result: Written, dest: str, as_json: bool) -> None:
    if as_json and dest != "-":
        say_json(vars(result))
    else:
        say(display.written(result), err=dest in ("-", "/dev/stdout"))


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message=f"hptio %(version)s ({_core.active_isa()})")
def main() -> None:
    """Convert, inspect and check deep-learning checkpoints.

    A source is a file, a model's folder, hf://org/name, or - for standard input.
    """


@main.command("convert")
@click.argument("src")
@click.argument("dest")
@output_options
def convert_command(src: str, dest: str, as_json: bool, **options: Any) -> None:
    """Write SRC as DEST, which appears whole or not at all."""
    result = convert(
        _source(src), sys.stdout.buffer if dest == "-" else dest, progress=True, **options
    )
    _report(result, dest, as_json)


@main.command("info")
@click.argument("src")
@json_option
def info_command(src: str, as_json: bool) -> None:
    """List the tensors of SRC, from its header alone."""
    summary = summarise(_source(src))
    if as_json:
        say_json(summary)
    else:
        say(display.info(summary, shutil.get_terminal_size((sys.maxsize, 0)).columns))


@main.command("verify")
@click.argument("src")
@threads_option
@json_option
def verify_command(src: str, threads: int | None, as_json: bool) -> None:
    """Check every byte of SRC. Exits with 1 if it is damaged."""
    try:
        result = verify(_source(src), threads=threads, progress=True)
    except CorruptError as error:
        if as_json:
            say_json({"ok": False, "damaged": list(map(str, error.tensors)), "message": str(error)})
        else:
            say(error)
        sys.exit(FOUND_SOMETHING)
    if as_json:
        say_json({"ok": True, **vars(result)})
    else:
        say(display.verified(result))


@main.command("scaffold")
@click.argument("src")
def scaffold_command(src: str) -> None:
    """Print a Python module of dataclasses that fit SRC."""
    click.echo(scaffold(_source(src)), nl=False)
