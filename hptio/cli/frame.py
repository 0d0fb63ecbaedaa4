"""What all commands share: how failures and warnings are shown, and the common options."""

import io
import json
import math
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import is_dataclass
from typing import Any

import click

from hptio.compress.settings import ENDIANS, LEVELS
from hptio.errors import LOSSES, HptioError
from hptio.formats.registry import FORMATS
from hptio.runtime.text import printable
from hptio.storage.fetch import DIRECT_VARIABLE

FOUND_SOMETHING, FAILED, INTERRUPTED = 1, 2, 130
# Checks nothing, since it may be a URL. It is there so that a shell completes file names.
PATH = click.Path(readable=False)


def say(text: object, *, err: bool = False) -> None:
    click.echo("\n".join(map(printable, str(text).split("\n"))), err=err)


def say_in_colour(line: str) -> None:
    """For a line that is printable but for its colours, which only a terminal gets."""
    encoding = sys.stdout.encoding or "utf-8"
    line = line.encode(encoding, "replace").decode(encoding)
    click.echo(line, color=False if os.environ.get("NO_COLOR") else None)


def width() -> int:
    """Behind a pipe, as to a pager, standard error still knows the terminal."""
    if (columns := os.environ.get("COLUMNS", "")).isdecimal() and int(columns):
        return int(columns)
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            if found := os.get_terminal_size(stream.fileno()).columns:
                return found
    return sys.maxsize


def _as_json(value: Any) -> Any:
    """What JSON has no form for, NaN and the infinities too, becomes its `repr`."""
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


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if isinstance(error, HptioError | ValueError | ImportError | OSError):
        return str(error)
    return f"{type(error).__name__}: {error}"


class Commands(click.Group):
    def main(self, *args: Any, **options: Any) -> Any:
        # A name from a file may be in any script, and a pipe in a legacy code page.
        if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
            sys.stdout.reconfigure(errors="backslashreplace")
        # click would take a pattern of tensors for one of files.
        return super().main(*args, windows_expand_args=False, **options)

    def invoke(self, ctx: click.Context) -> Any:
        with warnings.catch_warnings():
            warnings.simplefilter("default", UserWarning)
            warnings.showwarning = lambda message, *where, **more: say(
                f"warning: {message}", err=True
            )
            try:
                return super().invoke(ctx)
            except (click.ClickException, click.exceptions.Exit):
                raise
            except BrokenPipeError:
                sys.stdout = None  # Nobody is reading, so there is nothing to flush at exit.
                ctx.exit(FAILED)
            except KeyboardInterrupt:
                say("interrupted", err=True)
                ctx.exit(INTERRUPTED)
            except Exception as error:
                say(f"error: {_explain(error)}", err=True)
                ctx.exit(FAILED)


def _pairs(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    if any("=" not in value for value in values):
        raise click.BadParameter("expected KEY=VALUE")
    return dict(value.split("=", 1) for value in values)


def _settings(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> dict[str, Any]:
    settings = _pairs(ctx, param, texts)
    for key, text in settings.items():
        with suppress(ValueError):
            settings[key] = json.loads(text)
    return settings


def _by_glob(name: str, kind: Callable[..., Any], metavar: str, help: str) -> Any:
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


def speed_options(command: Any) -> Any:
    threads = click.option(
        "--threads",
        type=click.IntRange(1),
        metavar="N",
        help="Threads to use.  [default: one a core]",
    )
    direct = click.option(
        "--direct/--no-direct",
        default=None,
        expose_value=False,
        callback=_set_direct,
        help="Pass by the page cache, or fill it.  [default: pass, unless it has the pages]",
    )
    return threads(direct(command))


storage_option = click.option(
    "--storage-option",
    "storage_options",
    multiple=True,
    metavar="KEY=VALUE",
    callback=_settings,
    help="For the file system of a URL. VALUE is JSON, or else text. May be repeated.",
)
base_option = click.option(
    "--base", type=PATH, metavar="BASE", help="The base of a delta, if it has moved."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


def output_options(command: Any) -> Any:
    for option in reversed(
        [
            click.option(
                "--format",
                type=click.Choice(list(FORMATS), case_sensitive=False),
                help="Format to write.  [default: by suffix, else hpt]",
            ),
            _by_glob(
                "--compress",
                click.Choice(list(LEVELS), case_sensitive=False),
                "ALGO",
                f"One of {', '.join(LEVELS)}.  [default: auto for .hpt]",
            ),
            _by_glob("--level", click.INT, "N", "For auto, 1 is fastest and 9 smallest."),
            _by_glob(
                "--endian",
                click.Choice(ENDIANS, case_sensitive=False),
                "ORDER",
                f"For .hpt: {', '.join(ENDIANS)}.  [default: little]",
            ),
            click.option(
                "--max-shard-size",
                metavar="SIZE",
                help="Write a folder of shards of at most, say, 5GB.",
            ),
            click.option(
                "--dtype", metavar="DTYPE", help="Cast floating tensors to, say, bfloat16."
            ),
            click.option(
                "--metadata",
                multiple=True,
                metavar="KEY=VALUE",
                callback=_pairs,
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
            storage_option,
            speed_options,
            json_option,
        ]
    ):
        command = option(command)
    return command
