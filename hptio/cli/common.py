"""What all commands share: printing, exit codes, error handling and the common options."""

import io
import json
import math
import os
import sys
import textwrap
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import is_dataclass
from typing import Any, TypeVar

import click

from hptio.compress.settings import ENDIANS, LEVELS
from hptio.errors import LOSSES, HptioError
from hptio.formats.registry import WRITABLE
from hptio.runtime.terminal import printable
from hptio.storage.fetch import DIRECT_VARIABLE

T = TypeVar("T")
C = TypeVar("C", bound=click.Command)

#: The first is for a command that worked, and found a difference, damage or a gap.
EXIT_FOUND, EXIT_FAILED, EXIT_INTERRUPTED = 1, 2, 130
# Checks nothing, since it may be a URL. It is there so that a shell completes file names.
PATH = click.Path(readable=False)


def say(text: object, *, err: bool = False) -> None:
    """Print text, with its control characters escaped, since it may come from a file."""
    click.echo("\n".join(map(printable, str(text).split("\n"))), err=err)


def say_in_colour(line: str) -> None:
    """Print a line that is escaped already. Only a terminal gets its colours."""
    encoding = sys.stdout.encoding or "utf-8"
    line = line.encode(encoding, "replace").decode(encoding)
    click.echo(line, color=False if os.environ.get("NO_COLOR") else None)


def terminal_width() -> int:
    """The number of columns, which is unlimited without a terminal."""
    columns = os.environ.get("COLUMNS", "")
    if columns.isdecimal() and int(columns):
        return int(columns)
    for stream in (sys.stdout, sys.stderr):  # Behind a pipe, the second still knows the terminal.
        with suppress(OSError, ValueError):
            if found := os.get_terminal_size(stream.fileno()).columns:
                return found
    return sys.maxsize


def _as_json(value: Any) -> Any:
    """Convert a value for JSON. What that cannot hold, such as NaN, becomes its `repr`."""
    if is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    is_number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    return value if is_number or isinstance(value, str | None) else repr(value)


def say_json(value: Any) -> None:
    click.echo(json.dumps(_as_json(value), indent=2))


def say_result(result: T, as_json: bool, to_text: Callable[[T], str]) -> None:
    """Print a command's result: as JSON, or as `to_text` words it."""
    if as_json:
        say_json(result)
    else:
        say(to_text(result))


def examples(text: str) -> Callable[[C], C]:
    """A decorator that ends a command's help with examples. The tests run them."""

    def decorate(command: C) -> C:
        # The backspace keeps click from wrapping the lines, so that they can be pasted.
        command.epilog = "\b\nExamples:" + textwrap.indent(textwrap.dedent(text), "  ")
        return command

    return decorate


def _error_text(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if isinstance(error, HptioError | ValueError | ImportError | OSError):
        return str(error)
    return f"{type(error).__name__}: {error}"


def _show_warning(message: object, *where: Any, **more: Any) -> None:
    say(f"warning: {message}", err=True)


class CommandGroup(click.Group):
    """Prints errors and warnings without tracebacks, and chooses the exit code."""

    def main(self, *args: Any, **options: Any) -> Any:
        # A name from a file may be in any script, and a pipe in a legacy code page.
        if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
            sys.stdout.reconfigure(errors="backslashreplace")
        # click would take a pattern of tensors for one of files.
        return super().main(*args, windows_expand_args=False, **options)

    def invoke(self, ctx: click.Context) -> Any:
        with warnings.catch_warnings():
            warnings.simplefilter("default", UserWarning)
            warnings.showwarning = _show_warning
            try:
                return super().invoke(ctx)
            except (click.ClickException, click.exceptions.Exit):
                raise
            except BrokenPipeError:
                sys.stdout = None  # Nobody is reading, so there is nothing to flush at exit.
                ctx.exit(EXIT_FAILED)
            except KeyboardInterrupt:
                say("interrupted", err=True)
                ctx.exit(EXIT_INTERRUPTED)
            except Exception as error:
                say(f"error: {_error_text(error)}", err=True)
                ctx.exit(EXIT_FAILED)


def _parse_pairs(
    ctx: click.Context, param: click.Parameter, values: tuple[str, ...]
) -> dict[str, str]:
    if any("=" not in value for value in values):
        raise click.BadParameter("expected KEY=VALUE")
    return dict(value.split("=", 1) for value in values)


def _parse_json_values(
    ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]
) -> dict[str, Any]:
    settings = _parse_pairs(ctx, param, texts)
    for key, text in settings.items():
        with suppress(ValueError):
            settings[key] = json.loads(text)
    return settings


def _glob_option(name: str, kind: Callable[..., Any], metavar: str, help: str) -> Any:
    """An option that takes a value for all tensors, and GLOB=VALUE for some."""

    def parse(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> dict[str, Any]:
        parts = (text.rpartition("=") for text in texts)
        return {glob or "*": kind(value, param, ctx) for glob, _, value in parts}

    return click.option(name, multiple=True, metavar=f"[GLOB=]{metavar}", callback=parse, help=help)


def _set_direct(ctx: click.Context, param: click.Parameter, direct: bool | None) -> None:
    if direct is not None:
        before = os.environ.get(DIRECT_VARIABLE, "")
        ctx.call_on_close(lambda: os.environ.update({DIRECT_VARIABLE: before}))
        os.environ[DIRECT_VARIABLE] = str(int(direct))


def combine(*decorators: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """One decorator for several options, which the help lists in this order."""

    def decorate(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


speed_options = combine(
    click.option(
        "--threads",
        type=click.IntRange(1),
        metavar="N",
        help="Threads to use.  [default: one a core]",
    ),
    click.option(
        "--direct/--no-direct",
        default=None,
        expose_value=False,
        callback=_set_direct,
        help="Bypass the page cache, or fill it.  [default: bypass, unless it has the pages]",
    ),
)
storage_option = click.option(
    "--storage-option",
    "storage_options",
    multiple=True,
    metavar="KEY=VALUE",
    callback=_parse_json_values,
    help="For the file system of a URL. VALUE is JSON, or else text. May be repeated.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
#: For every command that reads a checkpoint and reports on it.
common_options = combine(storage_option, speed_options, json_option)
#: For the commands that write models.
output_options = combine(
    click.option(
        "--format",
        type=click.Choice(list(WRITABLE), case_sensitive=False),
        help="Format to write.  [default: by suffix, else hpt]",
    ),
    _glob_option(
        "--compress",
        click.Choice(list(LEVELS), case_sensitive=False),
        "ALGO",
        f"One of {', '.join(LEVELS)}.  [default: auto for .hpt]",
    ),
    _glob_option("--level", click.INT, "N", "For auto, 1 is fastest and 9 smallest."),
    _glob_option(
        "--endian",
        click.Choice(ENDIANS, case_sensitive=False),
        "ORDER",
        f"For .hpt: {', '.join(ENDIANS)}.  [default: little]",
    ),
    click.option(
        "--max-shard-size", metavar="SIZE", help="Write a folder of shards of at most, say, 5GB."
    ),
    click.option("--dtype", metavar="DTYPE", help="Cast floating tensors to, say, bfloat16."),
    click.option(
        "--metadata",
        multiple=True,
        metavar="KEY=VALUE",
        callback=_parse_pairs,
        help="Add to the metadata. May be repeated.",
    ),
    click.option(
        "--allow",
        multiple=True,
        type=click.Choice(LOSSES),
        metavar="LOSS",
        help="Go on despite this: drop (what DEST has no place for), overflow (of a cast) "
        "or unmatched (patterns and models). May be repeated.",
    ),
    click.option("--dry-run", is_flag=True, help="Show what would be written."),
    click.option("--force", is_flag=True, help="Replace an existing destination."),
    common_options,
)
