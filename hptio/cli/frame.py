"""What all commands share: how failures and warnings are shown, and the common options."""

import json
import sys
import warnings
from typing import Any

import click

from hptio.cli.display import printable
from hptio.compress.settings import ENDIANS, LEVELS
from hptio.errors import HptioError
from hptio.formats.registry import FORMATS

FOUND_SOMETHING, FAILED, INTERRUPTED = 1, 2, 130


def say(text: object, *, err: bool = False) -> None:
    click.echo("\n".join(map(printable, str(text).split("\n"))), err=err)


def say_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2))


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if isinstance(error, HptioError | ValueError | ImportError | OSError):
        return str(error)
    return f"{type(error).__name__}: {error}"


class Commands(click.Group):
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


threads_option = click.option(
    "--threads", type=click.IntRange(1), help="Threads to use.  [default: one a core]"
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
            click.option(
                "--compress",
                type=click.Choice(list(LEVELS), case_sensitive=False),
                help="Algorithm for .hpt.  [default: auto]",
            ),
            click.option(
                "--level",
                type=int,
                help="Compression level; for auto, 1 is fastest and 9 smallest.",
            ),
            click.option(
                "--endian",
                type=click.Choice(ENDIANS, case_sensitive=False),
                help="Byte order for .hpt.  [default: little]",
            ),
            click.option("--dtype", metavar="DTYPE", help="Cast floating tensors, as to bfloat16."),
            click.option(
                "--metadata",
                multiple=True,
                metavar="KEY=VALUE",
                callback=_pairs,
                help="Add to the metadata. May be repeated.",
            ),
            click.option("--force", is_flag=True, help="Replace an existing destination."),
            threads_option,
            json_option,
        ]
    ):
        command = option(command)
    return command
