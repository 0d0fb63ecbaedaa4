"""The `hptio` command and its subcommands. Each imports its code as it runs, to start quickly."""

import json
import os
import sys
from functools import partial
from typing import TYPE_CHECKING, Any

import click

import hptio
from hptio import __version__
from hptio.cli import display
from hptio.cli.common import (
    EXIT_FOUND,
    PATH,
    CommandGroup,
    combine,
    common_options,
    examples,
    json_option,
    output_options,
    say,
    say_in_colour,
    say_json,
    say_result,
    speed_options,
    storage_option,
    terminal_width,
)
from hptio.cli.heatmap import heat_map
from hptio.cli.store import family_tree, store_command
from hptio.compress.settings import LEVELS
from hptio.errors import CorruptError
from hptio.formats.registry import TORCH, TORCH_TAR
from hptio.merging import METHODS
from hptio.runtime import _core
from hptio.storage.folder import Src
from hptio.storage.publish.file import Dest

if TYPE_CHECKING:
    from hptio.output.output import Written

_base_option = click.option(
    "--base", type=PATH, metavar="BASE", help="The base of a delta, if it has moved."
)
_packed_base_option = click.option(
    "--base",
    type=PATH,
    metavar="FOLDER",
    help="The base that SRC was packed over, if it has moved.",
)
_pack_options = combine(
    click.argument("src", type=PATH),
    click.argument("dest", type=PATH, required=False),
    click.option("--dry-run", is_flag=True, help="Show the result, and write nothing."),
    click.option("--force", is_flag=True, help="Replace existing files."),
    common_options,
)


def _source(src: str) -> Src:
    return sys.stdin.buffer if src == "-" else src


def _sources(*names: str) -> list[Src]:
    if names.count("-") > 1:
        raise click.UsageError("standard input can be only one of the sources")
    return list(map(_source, names))


def _destination(dest: str) -> Dest:
    return sys.stdout.buffer if dest == "-" else dest


def _with_format(dest: str, options: dict[str, Any]) -> dict[str, Any]:
    """Choose torch for a name such as `model.pth.tar`, under which `save` writes hpt."""
    is_torch = options["format"] is None and dest.lower().endswith(TORCH_TAR)
    return options | {"format": TORCH.name} if is_torch else options


def _say_written(result: "Written", dest: str, as_json: bool) -> None:
    is_piped = dest in ("-", "/dev/stdout") and result.plan is None
    if as_json and not is_piped:
        say_json(result)
    elif result.plan is not None:
        say(display.planned(result, terminal_width()))
    else:
        say(display.written(result), err=is_piped)


def _parse_renames(
    ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]
) -> list[tuple[str, str]]:
    if any("=" not in text for text in texts):
        raise click.BadParameter("expected REGEX=REPLACEMENT")
    # At the last equals sign, since a lookahead has one too.
    return [text.rpartition("=")[::2] for text in texts]


@examples("""
    # Shrink a model's folder in place
    hptio pack model/
    # Convert a pickle without running it
    hptio convert last.ckpt last.hpt
    # See a command's options and examples
    hptio convert --help
""")
@click.group(cls=CommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message=f"hptio %(version)s ({_core.active_isa()})")
def main() -> None:
    """Shrink, convert, inspect, compare and check deep-learning checkpoints.

    A source is a file, a model's folder, a URL, hf://org/name, or - for standard input.
    """


main.add_command(store_command)


@examples("""
    # Shrink a model's folder in place
    hptio pack model/
    # Pack a model from the Hub into a new folder
    hptio pack hf://HuggingFaceTB/SmolLM2-135M smol/
    # Store a fine-tune as its difference from the base
    hptio pack tuned/ small/ --base model/
""")
@main.command("pack")
@click.option(
    "--base", type=PATH, metavar="FOLDER", help="Store each file as a delta over its match in here."
)
@click.option(
    "--compress",
    "algo",
    type=click.Choice(list(LEVELS), case_sensitive=False),
    help="The algorithm.  [default: auto]",
)
@click.option("--level", type=int, metavar="N", help="For auto, 1 is fastest and 9 smallest.")
@_pack_options
def pack_command(algo: str | None, level: int | None, as_json: bool, **options: Any) -> None:
    """Shrink a file or a whole folder, into DEST or else in place.

    Each weights file X, of nearly any format, becomes X.hpt. All else is copied. The result loads
    as SRC did, and `hptio unpack` gives SRC back, byte for byte.
    """
    report = hptio.pack(compress=hptio.Compress(algo, level=level), progress=True, **options)
    say_result(report, as_json, partial(display.packed, verb="packed", width=terminal_width()))


@examples("""
    # Restore a folder in place
    hptio unpack packed/
    # Keep the packed folder, and restore a copy
    hptio unpack packed/ original/
    # Restore a model from a bucket
    hptio unpack s3://models/small/ model/ --storage-option profile=lab
""")
@main.command("unpack")
@_packed_base_option
@_pack_options
def unpack_command(as_json: bool, **options: Any) -> None:
    """Give back what `hptio pack` took, into DEST or else in place."""
    report = hptio.unpack(progress=True, **options)
    say_result(report, as_json, partial(display.packed, verb="unpacked", width=terminal_width()))


@examples("""
    # Let any program read a packed model
    hptio mount packed/ view/
    # Mount a delta whose base has moved
    hptio mount delta/ view/ --base model/
""")
@main.command("mount")
@click.argument("src", type=PATH)
@click.argument("folder", type=PATH, metavar="DIR")
@_packed_base_option
@click.option("--allow-other", is_flag=True, help="Let other users, and containers, read it.")
@storage_option
@speed_options
def mount_command(src: str, folder: str, allow_other: bool, **options: Any) -> None:
    """Show SRC in DIR as it would be unpacked, to any program, until Ctrl-C.

    Nothing is written: bytes are decoded as they are read. A model.hpt shows as model.safetensors.
    """
    from hptio.folders.options import CommonOptions
    from hptio.packing.mount import mount

    mount(src, folder, CommonOptions(**options), partial(say, err=True), allow_other)


@examples("""
    # Compress a file
    hptio convert model.safetensors model.hpt
    # Take the weights out of a pickle
    hptio convert last.ckpt net.safetensors --subtree state_dict
    # Write a folder of shards for the Hub
    hptio convert packed/ hub/ --format safetensors --max-shard-size 5GB
""")
@main.command("convert")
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
    "--rename",
    multiple=True,
    metavar="REGEX=REPLACEMENT",
    callback=_parse_renames,
    help="Rewrite names.",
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
    _say_written(result, dest, as_json)


def _parse_config(
    ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]
) -> dict[str, Any]:
    try:
        pairs = (text.partition("=") for text in texts)
        return {key: json.loads(value) for key, _, value in pairs}
    except ValueError:
        raise click.BadParameter("expected KEY=JSON, such as vocab_size=32001") from None


@examples("""
    # Write a ported model back, for the original's library
    hptio export ported.hpt back/ --like model/ --remap rules.json
    # Give bare weights the original's shards, config and tokenizer
    hptio export model.safetensors full/ --like model/ --dtype float32
""")
@main.command("export")
@click.argument("src", type=PATH)
@click.argument("dest", type=PATH)
@click.option("--like", required=True, type=PATH, metavar="MODEL", help="The pretrained model.")
@click.option("--remap", type=PATH, metavar="FILE", help="The rules that lead from MODEL to SRC.")
@click.option("--ignore", multiple=True, metavar="GLOB", help="Copy these tensors from MODEL.")
@click.option(
    "--config", multiple=True, metavar="KEY=JSON", callback=_parse_config, help="Change its config."
)
@output_options
def export_command(src: str, dest: str, as_json: bool, **options: Any) -> None:
    """Write SRC as a folder that MODEL's own library loads.

    The rules run backwards. MODEL gives the names, shapes, dtypes, shards and ties, its config and
    tokenizer, and the default format.
    """
    result = hptio.export(_source(src), _destination(dest), progress=True, **options)
    _say_written(result, dest, as_json)


def _parse_numbers(
    ctx: click.Context, param: click.Parameter, text: str | None
) -> list[float] | None:
    return None if text is None else [click.FLOAT(each, param, ctx) for each in text.split(",")]


@examples("""
    # Average two models
    hptio merge model/ tuned/ -o soup/
    # Go 30% of the way from one to the other
    hptio merge model/ tuned/ -o blend/ --method slerp --t 0.3
    # Fold a LoRA adapter into its base
    hptio merge model/ adapter/ -o folded/ --method lora
""")
@main.command("merge")
@click.argument("sources", type=PATH, nargs=-1, required=True)
@click.option(
    "-o", "--output", "dest", required=True, type=PATH, metavar="DEST", help="Where to write."
)
@click.option("--method", type=click.Choice(METHODS), default="linear", show_default=True)
@click.option(
    "--weights",
    metavar="W1,W2,...",
    callback=_parse_numbers,
    help="One for each source or adapter.",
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
    callback=_parse_numbers,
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
    _say_written(result, dest, as_json)


@examples("""
    # List a model's tensors
    hptio info model/
    # Look for NaN and infinities
    hptio info last.ckpt --stats
    # Give a script the names, shapes and dtypes
    hptio info model.safetensors --json
""")
@main.command("info")
@click.argument("src", type=PATH)
@_base_option
@click.option("--stats", is_flag=True, help="Read the tensors, and describe their values.")
@common_options
def info_command(src: str, as_json: bool, **options: Any) -> None:
    """List the tensors of SRC, from its header alone."""
    from hptio.commands.info import summarise

    summary = summarise(_source(src), progress=True, **options)
    if as_json:
        say_json(summary)
    else:
        say(display.info(summary, terminal_width()))
        if family := summary.get("family"):
            say("\n".join(["", "In the store:", *family_tree(family)]))


@examples("""
    # See which layers a fine-tune changed
    hptio diff model/ tuned/
    # Check that packing changed no value
    hptio diff model/ packed/
    # Allow for rounding
    hptio diff model/ tuned/ --rtol 0.01
""")
@main.command("diff")
@click.argument("a", type=PATH)
@click.argument("b", type=PATH)
@_base_option
@click.option("--atol", default=0.0, help="Absolute tolerance.  [default: 0]")
@click.option("--rtol", default=0.0, help="Tolerance relative to B.  [default: 0]")
@common_options
def diff_command(a: str, b: str, as_json: bool, **options: Any) -> None:
    """Compare A with B. Exits with 1 if they differ."""
    result = hptio.diff(*_sources(a, b), progress=True, **options)
    if as_json:
        say_json({"same": result.same, **vars(result)})
    else:
        for line in heat_map(result, terminal_width()):
            say_in_colour(line)
        say(display.difference(result, terminal_width()))
    if result:
        sys.exit(EXIT_FOUND)


@examples("""
    # Find the rules between two copies of the same weights
    hptio match model/ model.safetensors -o found.json
    # Keep the rules, though some tensors have none
    hptio match model/ tuned/ -o found.json --allow unmatched
""")
@main.command("match")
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
@common_options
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
        sys.exit(EXIT_FOUND)


@examples("""
    # Check a folder, at any depth
    hptio verify packed/
    # Check a delta whose base has moved
    hptio verify delta/ --base model/
""")
@main.command("verify")
@click.argument("src", type=PATH)
@_base_option
@common_options
def verify_command(src: str, as_json: bool, **options: Any) -> None:
    """Check every byte of SRC. Exits with 1 if it is damaged."""
    try:
        result = hptio.verify(_source(src), progress=True, **options)
    except CorruptError as error:
        if as_json:
            say_json({"ok": False, "damaged": list(map(str, error.tensors)), "message": str(error)})
        else:
            say(error)
        sys.exit(EXIT_FOUND)
    if as_json:
        say_json({"ok": True, **vars(result)})
    else:
        say(display.verified(result))


@examples("""
    # Print the classes for a file
    hptio scaffold model.safetensors
    # Keep those for a model's folder as a module
    hptio scaffold model/ > weights.py
""")
@main.command("scaffold")
@click.argument("src", type=PATH)
@storage_option
def scaffold_command(src: str, **options: Any) -> None:
    """Print a Python module of dataclasses that fit SRC."""
    from hptio.safetensors.scaffold import scaffold

    click.echo(scaffold(_source(src), **options), nl=False)


@examples("""
    # Tune once; later calls use the result
    hptio tune
    # Keep a record of what was measured
    hptio tune --json > tuning.json
""")
@main.command("tune")
@json_option
def tune_command(as_json: bool) -> None:
    """Find and keep the fastest settings for this machine."""
    from hptio.commands.tune import tune

    say_result(tune(progress=True), as_json, display.tuned)
