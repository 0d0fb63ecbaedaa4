"""Each command imports its tool as it runs, so that none pays for the others."""

import json
import sys
from typing import TYPE_CHECKING, Any

import click

import hptio
from hptio import __version__
from hptio.cli import display, examples
from hptio.cli.frame import (
    FOUND_SOMETHING,
    PATH,
    Commands,
    base_option,
    json_option,
    output_options,
    say,
    say_in_colour,
    say_json,
    speed_options,
    storage_option,
    width,
)
from hptio.cli.heat import heat_map
from hptio.cli.matching import match_command
from hptio.cli.packing import mount_command, pack_command, unpack_command
from hptio.cli.store import family_tree, store_command
from hptio.errors import CorruptError
from hptio.formats.registry import TORCH, TORCH_TAR
from hptio.merging import METHODS
from hptio.runtime import _core
from hptio.storage.folder import Src
from hptio.storage.publish.file import Dest

if TYPE_CHECKING:
    from hptio.output.output import Written


def _source(src: str) -> Src:
    return sys.stdin.buffer if src == "-" else src


def _sources(*names: str) -> list[Src]:
    if names.count("-") > 1:
        raise click.UsageError("standard input can be only one of the sources")
    return list(map(_source, names))


def _destination(dest: str) -> Dest:
    return sys.stdout.buffer if dest == "-" else dest


def _with_format(dest: str, options: dict[str, Any]) -> dict[str, Any]:
    """`save` has always written hpt under these names, and programs may count on that."""
    is_torch = options["format"] is None and dest.lower().endswith(TORCH_TAR)
    return options | {"format": TORCH.name} if is_torch else options


def _report(result: "Written", dest: str, as_json: bool) -> None:
    is_piped = dest in ("-", "/dev/stdout") and result.plan is None
    if as_json and not is_piped:
        say_json(result)
    elif result.plan is not None:
        say(display.planned(result, width()))
    else:
        say(display.written(result), err=is_piped)


def _renames(
    ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]
) -> list[tuple[str, str]]:
    if any("=" not in text for text in texts):
        raise click.BadParameter("expected REGEX=REPLACEMENT")
    # The last one, since a lookahead has one too.
    return [text.rpartition("=")[::2] for text in texts]


@click.group(
    cls=Commands, epilog=examples.MAIN, context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(__version__, message=f"hptio %(version)s ({_core.active_isa()})")
def main() -> None:
    """Shrink, convert, inspect, compare and check deep-learning checkpoints.

    A source is a file, a model's folder, a URL, hf://org/name, or - for standard input.
    """


main.add_command(pack_command)
main.add_command(unpack_command)
main.add_command(mount_command)
main.add_command(match_command)
main.add_command(store_command)


@main.command("convert", epilog=examples.CONVERT)
@click.argument("src", type=PATH)
@click.argument("dest", type=PATH)
@click.option(
    "--base",
    type=PATH,
    metavar="BASE",
    help="Store an .hpt DEST as a delta over this. For other formats, as --source-base.",
)
@click.option(
    "--source-base", type=PATH, metavar="BASE", help="The base of a delta SRC, if it has moved."
)
@click.option("--skip-damaged", is_flag=True, help="Leave out the tensors that are damaged.")
@click.option("--subtree", metavar="NAME", help="Take only what lies under this name.")
@click.option("--unwrap", is_flag=True, help="Remove the segments module and _orig_mod.")
@click.option("--include", multiple=True, metavar="GLOB", help="Take only these names.")
@click.option("--exclude", multiple=True, metavar="GLOB", help="Leave these names out.")
@click.option(
    "--rename", multiple=True, metavar="REGEX=REPLACEMENT", callback=_renames, help="Rewrite names."
)
@click.option("--remap", type=PATH, metavar="FILE", help="Apply the rules in this JSON file.")
@click.option("--keep", multiple=True, metavar="GLOB", help="Leave these tensors out of --dtype.")
@click.option("--dequantize", is_flag=True, help="Expand quantised weights to float32.")
@click.option(
    "--remove-metadata", multiple=True, metavar="KEY", help="Drop this key. May be repeated."
)
@output_options
def convert_command(src: str, dest: str, as_json: bool, **options: Any) -> None:
    """Write SRC as DEST, which appears whole or not at all.

    \b
    Read and written: hpt, safetensors, torch, npz, npy, ftz
    Also read:
      torch        whole modules, TorchScript, and the first format (tar)
      pickle       plain pickles and object .npy files that hold arrays
      distcp       the folder of torch.distributed.checkpoint
      zero         the folder of DeepSpeed ZeRO, stages 1 to 3
      nemo, flax   .nemo archives, and Flax's msgpack
      gguf         split or whole; needs hptio[gguf]
      onnx         initialisers, external data too; needs hptio[onnx]
      hdf5, keras  .h5 and .keras; needs hptio[hdf5]
      gzip, zstd   any of these files, compressed

    Nothing that SRC names is imported or run. Weights that cannot be read are an error, unless
    they are excluded.
    """
    options = _with_format(dest, options)
    result = hptio.convert(_source(src), _destination(dest), progress=True, **options)
    _report(result, dest, as_json)


def _settings(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> dict[str, Any]:
    try:
        return {key: json.loads(value) for key, _, value in (t.partition("=") for t in texts)}
    except ValueError:
        raise click.BadParameter("expected KEY=JSON, such as vocab_size=32001") from None


@main.command("export", epilog=examples.EXPORT)
@click.argument("src", type=PATH)
@click.argument("dest", type=PATH)
@click.option("--like", required=True, type=PATH, metavar="MODEL", help="The pretrained model.")
@click.option("--remap", type=PATH, metavar="FILE", help="The rules that lead from MODEL to SRC.")
@click.option("--ignore", multiple=True, metavar="GLOB", help="Copy these tensors from MODEL.")
@click.option(
    "--config", multiple=True, metavar="KEY=JSON", callback=_settings, help="Change its config."
)
@output_options
def export_command(src: str, dest: str, as_json: bool, **options: Any) -> None:
    """Write SRC as a folder that MODEL's own library loads.

    The rules run backwards. MODEL gives the names, shapes, dtypes, shards and ties, its config and
    tokenizer, and the default format.
    """
    result = hptio.export(_source(src), _destination(dest), progress=True, **options)
    _report(result, dest, as_json)


def _numbers(ctx: click.Context, param: click.Parameter, text: str | None) -> list[float] | None:
    return None if text is None else [click.FLOAT(each, param, ctx) for each in text.split(",")]


@main.command("merge", epilog=examples.MERGE)
@click.argument("sources", type=PATH, nargs=-1, required=True)
@click.option(
    "-o", "--output", "dest", required=True, type=PATH, metavar="DEST", help="Where to write."
)
@click.option("--method", type=click.Choice(METHODS), default="linear", show_default=True)
@click.option(
    "--weights", metavar="W1,W2,...", callback=_numbers, help="One for each source or adapter."
)
@click.option(
    "--base", type=PATH, metavar="BASE", help="The model that the sources were tuned from."
)
@click.option(
    "--t", type=float, help="For slerp: 0 is the first source, 1 the second.  [default: 0.5]"
)
@click.option(
    "--density",
    metavar="D1[,D2,...]",
    callback=_numbers,
    help="For ties and dare: the share of each difference to keep.  [default: 0.5]",
)
@click.option("--seed", type=int, help="For dare.  [default: 0]")
@click.option("--include", multiple=True, metavar="GLOB", help="Merge only these tensors.")
@click.option("--exclude", multiple=True, metavar="GLOB", help="Take these from the first input.")
@output_options
def merge_command(sources: tuple[str, ...], dest: str, as_json: bool, **options: Any) -> None:
    """Combine checkpoints.

    \b
    linear       the weighted sum; by default the mean
    slerp        a point on the arc between two sources
    task         the base plus the weighted differences from it
    ties         as task, with the largest differences that agree in sign
    dare_linear  as task, with a random share of the differences, scaled up
    dare_ties    as dare_linear, with those that agree in sign
    lora         the base (or first source) with adapters folded in
    """
    options = _with_format(dest, options)
    result = hptio.merge(_sources(*sources), _destination(dest), progress=True, **options)
    _report(result, dest, as_json)


@main.command("info", epilog=examples.INFO)
@click.argument("src", type=PATH)
@base_option
@click.option("--stats", is_flag=True, help="Read the tensors, and describe their values.")
@storage_option
@speed_options
@json_option
def info_command(src: str, as_json: bool, **options: Any) -> None:
    """List the tensors of SRC, from its header alone."""
    from hptio.commands.info import summarise

    summary = summarise(_source(src), progress=True, **options)
    if as_json:
        say_json(summary)
    else:
        say(display.info(summary, width()))
        if family := summary.get("family"):
            say("\n".join(["", "In the store:", *family_tree(family)]))


@main.command("diff", epilog=examples.DIFF)
@click.argument("a", type=PATH)
@click.argument("b", type=PATH)
@base_option
@click.option("--atol", default=0.0, help="Absolute tolerance.  [default: 0]")
@click.option("--rtol", default=0.0, help="Tolerance relative to B.  [default: 0]")
@storage_option
@speed_options
@json_option
def diff_command(a: str, b: str, as_json: bool, **options: Any) -> None:
    """Compare A with B. Exits with 1 if they differ."""
    result = hptio.diff(*_sources(a, b), progress=True, **options)
    if as_json:
        say_json({"same": result.same, **vars(result)})
    else:
        for line in heat_map(result, width()):
            say_in_colour(line)
        say(display.difference(result, width()))
    if result:
        sys.exit(FOUND_SOMETHING)


@main.command("verify", epilog=examples.VERIFY)
@click.argument("src", type=PATH)
@base_option
@storage_option
@speed_options
@json_option
def verify_command(src: str, as_json: bool, **options: Any) -> None:
    """Check every byte of SRC. Exits with 1 if it is damaged."""
    try:
        result = hptio.verify(_source(src), progress=True, **options)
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


@main.command("scaffold", epilog=examples.SCAFFOLD)
@click.argument("src", type=PATH)
@storage_option
def scaffold_command(src: str, **options: Any) -> None:
    """Print a Python module of dataclasses that fit SRC."""
    from hptio.safetensors.scaffold import scaffold

    click.echo(scaffold(_source(src), **options), nl=False)


@main.command("tune", epilog=examples.TUNE)
@json_option
def tune_command(as_json: bool) -> None:
    """Find and keep the fastest settings for this machine."""
    from hptio.commands.tune import tune

    result = tune(progress=True)
    if as_json:
        say_json(result)
    else:
        say(display.tuned(result))
