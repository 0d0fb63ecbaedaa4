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
from hptio.storage.sink import Dest
from hptio.tools.convert import convert
from hptio.tools.info import summarise
from hptio.tools.merge import METHODS, merge
from hptio.tools.output import Written
from hptio.tools.verify import verify


def _source(src: str) -> Src:
    return sys.stdin.buffer if src == "-" else src


def _destination(dest: str) -> Dest:
    return sys.stdout.buffer if dest == "-" else dest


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
@click.option("--keep", multiple=True, metavar="GLOB", help="Leave these tensors out of --dtype.")
@click.option("--dequantize", is_flag=True, help="Expand GGUF blocks and scaled float8 to float32.")
@output_options
def convert_command(src: str, dest: str, as_json: bool, **options: Any) -> None:
    """Write SRC as DEST, which appears whole or not at all."""
    result = convert(_source(src), _destination(dest), progress=True, **options)
    _report(result, dest, as_json)


def _numbers(ctx: click.Context, param: click.Parameter, text: str | None) -> list[float] | None:
    return None if text is None else [click.FLOAT(each, param, ctx) for each in text.split(",")]


@main.command("merge")
@click.argument("sources", nargs=-1, required=True)
@click.option("-o", "--output", "dest", required=True, metavar="DEST", help="Where to write.")
@click.option("--method", type=click.Choice(METHODS), default="linear", show_default=True)
@click.option(
    "--weights", metavar="W1,W2,...", callback=_numbers, help="One for each source or adapter."
)
@click.option("--base", metavar="SRC", help="The model that the sources were tuned from.")
@output_options
def merge_command(sources: tuple[str, ...], dest: str, as_json: bool, **options: Any) -> None:
    """Combine checkpoints.

    \b
    linear  the weighted sum; by default the mean
    task    the base plus the weighted differences from it
    lora    the base (or first source) with PEFT adapters folded in
    """
    _report(
        merge(list(map(_source, sources)), _destination(dest), progress=True, **options),
        dest,
        as_json,
    )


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
