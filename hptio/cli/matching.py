"""The command `match`."""

import json
import os
import sys
from typing import Any

import click

from hptio.cli import display, examples
from hptio.cli.frame import (
    FOUND_SOMETHING,
    PATH,
    json_option,
    say,
    say_json,
    speed_options,
    storage_option,
)


@click.command("match", epilog=examples.MATCH)
@click.argument("a", type=PATH)
@click.argument("b", type=PATH)
@click.option(
    "-o", "--output", type=PATH, metavar="FILE", help="Where to write the rules.  [default: print]"
)
@click.option(
    "--allow",
    multiple=True,
    type=click.Choice(["drop", "unmatched"]),
    metavar="LOSS",
    help="Go on despite this: unmatched (tensors of B without a rule) or drop (weights that "
    "cannot be read). May be repeated.",
)
@click.option("--force", is_flag=True, help="Replace an existing FILE.")
@storage_option
@speed_options
@json_option
def match_command(output: str | None, force: bool, as_json: bool, **options: Any) -> None:
    """Find the rules that turn A into B, two copies of the same weights.

    Every rule is checked bit for bit. Exits with 1 if a tensor of B has none.
    """
    from hptio.commands.match import compare, gaps, remarks, remedy
    from hptio.mapping.remap import Remap

    output = None if output == "-" else output
    if output and not force and os.path.lexists(output):
        raise FileExistsError(f"{output} exists; pass --force to replace it")
    found = compare(**options)
    is_accepted = found.is_complete or "unmatched" in options["allow"]
    # The missing rules probably need what is unused, and a load should say so until they exist.
    remap = found.remap if is_accepted else Remap(found.remap.rules)
    if output and (remap.rules or is_accepted):
        remap.save(output)
    if as_json:
        say_json(vars(found) | {"remap": json.loads(remap.to_json())})
    else:
        total = display.count(found.proved + len(found.unexplained | found.ambiguous), "tensor")
        rules = display.count(len(remap.rules), "rule")
        lines = [*gaps(found), *remarks(found)]
        lines += [f"Cast from {c}: {display.count(n, 'tensor')}." for c, n in found.casts.items()]
        lines.append(f"Proved {found.proved:,} of B's {total} bit for bit, with {rules}.")
        if not is_accepted:
            lines.append(f"{remedy(found)}, or accept this with --allow unmatched.")
        if not output:
            click.echo(remap.to_json(), nl=False)
        say("\n".join(lines), err=not output)
    if not is_accepted:
        sys.exit(FOUND_SOMETHING)
