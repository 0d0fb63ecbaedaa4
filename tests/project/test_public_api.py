"""The public names, signatures, flags and keys, against their record: one promise a line.

`python -m tests.project.test_public_api` adds new promises to the record. It never removes one.
"""

import dataclasses
import enum
import importlib
import inspect
import json
import re
import tempfile
from contextlib import chdir
from pathlib import Path
from typing import get_args

import click
import numpy as np
import pytest

import hptio
from hptio.cli import main
from hptio.compress.settings import ENDIANS, LEVELS
from hptio.folders.options import SaveOptions
from hptio.output.output import OutputOptions
from hptio.tensor.frameworks import Framework
from tests.cli.test_cli import run
from tests.support import saved

RECORD = Path(__file__).parents[2] / "fixtures" / "public_api.txt"
PACKAGE = Path(hptio.__file__).parent
DISTRIBUTED = "hptio.distributed."
TRAINERS = "hptio.integrations."
DROP_IN = "hptio.safetensors."
# What hptio's own packages use of each other, and users may not.
INTERNAL = {
    "Checkpoint": "__init__ envelope folder has_checksums is_flat dependencies name on_close root "
    "describe_omitted notices omitted_values refuse_omitted safetensors_header stored_bytes "
    "names_by_offset with_root",
    "DType": "kind nbytes safetensors storage word",
    "Map": "axis backward check_names_tensors concat config forward is_constant name names "
    "options part path reads_tensors rearrange reshapes select sizes split stack tensor_name "
    "transpose under value vec_len",
    "Remap": "to_json",
    "Renamed": "names",
    "Store": "create family",
    "StoredTensor": "blocks default_framework expanded extents framework granule inputs "
    "has_chunks is_quick_on_device mapped origin plan plan_on_device read_into read_requests "
    "select underlying view",
    "Tensor": "from_storage storage",
    "TensorMeta": "__init__",
}
NO_PROMISE = {"__init_subclass__", "__new__", "__new_member__", "__post_init__", "__repr__"}
# Where the keywords behind `**options: Unpack[...]` get their defaults.
RECEIVERS = {
    "LoadKeywords": hptio.load,
    "OutputKeywords": OutputOptions,
    "SaveKeywords": SaveOptions,
}


def spelled(parameter):
    if parameter.default is parameter.empty:
        return "*" * (parameter.kind is parameter.VAR_POSITIONAL) + parameter.name
    is_sentinel = type(parameter.default) is object
    return f"{parameter.name}={'...' if is_sentinel else repr(parameter.default)}"


def signature(name, function):
    """A keyword has a line to itself, so that a new one changes no other."""
    positional, keywords = [], []
    for each in inspect.signature(function).parameters.values():
        if each.kind is each.VAR_KEYWORD and get_args(each.annotation):
            (options,) = get_args(each.annotation)
            received = inspect.signature(RECEIVERS[options.__name__]).parameters
            keywords += [spelled(received[key]) for key in options.__annotations__]
        elif each.kind is each.VAR_KEYWORD:
            keywords.append("**")
        elif each.kind is each.KEYWORD_ONLY:
            keywords.append(spelled(each))
        elif each.name != "self":
            positional.append("_" if each.kind is each.POSITIONAL_ONLY else spelled(each))
    yield f"{name}({', '.join(positional)})"
    yield from (f"{name}(*, {keyword})" for keyword in sorted(keywords))


def is_ours(cls):
    return cls.__module__.startswith("hptio.")


def is_written_here(member):
    """Not generated, as by `dataclass` or `enum`, whose output differs between versions."""
    return inspect.isfunction(member) and member.__code__.co_filename.startswith(str(PACKAGE))


def members(name, cls, instance=None):
    found = dict.fromkeys(getattr(instance, "__dict__", ()))
    for each in filter(is_ours, reversed(cls.__mro__)):
        found |= dict.fromkeys(inspect.get_annotations(each)) | vars(each)
    hidden = {"__init__", *NO_PROMISE, *INTERNAL.get(cls.__name__, "").split()}
    for key in sorted(found.keys() - hidden - set(getattr(cls, "__members__", ()))):
        if key.startswith("_"):
            if key.endswith("__") and is_written_here(found[key]):
                yield f"{name}.{key}"
        elif inspect.isfunction(found[key]) or isinstance(found[key], classmethod | staticmethod):
            yield from signature(f"{name}.{key}", getattr(cls, key))
        else:
            yield f"{name}.{key}"


def bases(name, cls):
    """hptio's public classes, and the foreign ones that it names itself."""
    for each in filter(is_ours, cls.__mro__):
        for base in each.__bases__:
            if base.__name__ in hptio.__all__ if is_ours(base) else base not in (object, Exception):
                home = base.__module__.partition(".")[0]
                yield f"{name} is a {home}.{base.__name__}".replace("builtins.", "")


def exported(name, value, instance=None):
    if inspect.ismodule(value):
        for key, each in sorted(vars(value).items()):
            if not key.startswith("_") and getattr(each, "__module__", None) == value.__name__:
                yield from signature(f"{name}.{key}", each)
    elif not inspect.isclass(value):
        yield from signature(name, value)
    else:
        yield f"{name} is a class"
        yield from bases(name, value)
        is_built = is_written_here(value.__init__) or dataclasses.is_dataclass(value)
        if is_built and "__init__" not in INTERNAL.get(value.__name__, ""):
            yield from signature(name, value.__init__)
        if issubclass(value, enum.Enum):
            yield from (f"{name}.{each.name} == {each.value!r}" for each in value)
        # The methods of the distributed classes are torch's interface, and follow that.
        if not name.startswith(DISTRIBUTED):
            yield from members(name, value, instance)


def library():
    source = saved({"x": np.ones(2)})
    with hptio.open(source) as checkpoint, hptio.Writer("written.hpt") as writer:
        instances = {
            "Checkpoint": checkpoint,
            "CheckpointManager": hptio.CheckpointManager("steps"),
            "CorruptError": hptio.CorruptError(""),
            "Writer": writer,
        }
        for name in hptio.__all__:
            yield from exported(f"hptio.{name}", getattr(hptio, name), instances.get(name))
    yield f"hptio.__version__ is a {type(hptio.__version__).__name__}"
    difference = hptio.diff(source, saved({"x": np.zeros(2)}))
    unmatched = hptio.load_into({"x": np.ones(2)}, source)
    results = {
        "convert()": hptio.convert(source, "converted.hpt"),
        "merge()": hptio.merge([source], "merged.hpt"),
        "verify()": hptio.verify(source),
        "diff()": difference,
        "diff().tensors[name]": difference.tensors["x"],
        "fuse()": hptio.fuse(abs),
        "load_into()": unmatched,
    }
    for name, result in results.items():
        yield from members(f"hptio.{name}", type(result))
    yield f"hptio.load_into() unpacks as {', '.join(unmatched._fields)}"
    words = {"algo": LEVELS, "endian": ENDIANS, "framework": get_args(Framework)}
    yield from (f"{option} may be {word}" for option in words for word in sorted(words[option]))


def distributed():
    module = importlib.import_module("hptio.distributed")
    for name in module.__all__:
        yield from exported(DISTRIBUTED + name, getattr(module, name))


def trainers():
    for home in ("accelerate", "lightning", "transformers"):
        module = importlib.import_module(TRAINERS + home)
        for name in module.__all__:
            yield from exported(f"{TRAINERS}{home}.{name}", getattr(module, name))


def drop_in():
    from hptio.safetensors import SafetensorError, safe_open

    yield f"{DROP_IN}SafetensorError is from {SafetensorError.__module__.partition('.')[0]}"
    yield from exported(f"{DROP_IN}safe_open", safe_open)
    hptio.save({"x": np.ones(2)}, "sliced.hpt")
    part = safe_open("sliced.hpt", "np").get_slice("x")
    yield from members(f"{DROP_IN}safe_open.get_slice()", type(part))
    for name in "deserialize", "serialize_file":
        yield from exported(DROP_IN + name, getattr(hptio.safetensors, name))
    for home in ("flax", "mlx", "numpy", "paddle", "tensorflow", "torch"):
        module = importlib.import_module(DROP_IN + home)
        for name in module.__all__:
            yield from exported(f"{DROP_IN}{home}.{name}", getattr(module, name))


def flags(name, command):
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    yield " ".join([name, *(each.name.upper() + "..." * (each.nargs < 0) for each in arguments)])
    for option in (each for each in command.params if isinstance(each, click.Option)):
        default = option.to_info_dict()["default"]
        for flag in option.opts + option.secondary_opts:
            line = f"{name} {flag}" + " VALUE" * (not option.is_flag)
            line += ", repeatable" * option.multiple + ", required" * option.required
            yield line + f", default {default}" * (not option.is_flag and default is not None)
            yield from (f"{name} {flag} {word}" for word in getattr(option.type, "choices", ()))


def keys(value, path=""):
    """Keys that are data, such as the names of tensors, show as `*`."""
    if isinstance(value, list):
        for item in value:
            yield from keys(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            inner = f"{path}.{'*' if key.startswith(('*', 'float')) else key}"
            yield inner
            yield from keys(item, inner)


def command_line():
    yield from flags("hptio", main)
    yield from (f"hptio {flag}" for flag in main.context_settings["help_option_names"])
    for name, command in sorted(main.commands.items()):
        yield from flags(f"hptio {name}", command)
        for inner, each in sorted(getattr(command, "commands", {}).items()):
            yield from flags(f"hptio {name} {inner}", each)
    hptio.save({"*t": np.ones(2), "*s": np.ones(2), "*v": 1}, "a.hpt", metadata={"*": ""})
    hptio.save({"*t": np.zeros(2, "f4"), "*s": np.ones(3), "*v": 2}, "b.hpt")
    Path("cut.hpt").write_bytes(Path("a.hpt").read_bytes()[:-1])
    for line in [
        "convert a.hpt c.hpt --dry-run",
        "diff a.hpt b.hpt",
        "info a.hpt --stats",
        "merge a.hpt -o c.hpt --dry-run",
        "verify a.hpt",
        "verify cut.hpt",
    ]:
        name, *rest = line.split()
        output = json.loads(run(name, *rest, "--json").stdout)
        yield from (f"hptio {name} --json gives {key}" for key in sorted(keys(output)))


def environment():
    text = "".join(file.read_text("utf-8") for file in PACKAGE.rglob("*.py"))
    names = re.findall(r'(?:environ\.get\(|environ\[|getenv\()"(\w+)"', text)
    # Windows' name for the host is no setting, and the manual does not show it.
    return [f"${name}" for name in sorted(names) if name != "COMPUTERNAME"]


def promises(*parts):
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        return list(dict.fromkeys(line for part in parts for line in part()))


def recorded():
    return RECORD.read_text("utf-8").splitlines()


def refuse_removals(record, found):
    if broken := [line for line in record if line not in found]:
        pytest.fail(
            "Removing or changing what was released is forbidden. Restore:\n" + "\n".join(broken)
        )


def check(record, found):
    refuse_removals(record, found)
    if new := [line for line in found if line not in record]:
        pytest.fail(
            "Additions are promised for ever. Make these private, or record them with "
            "`python -m tests.project.test_public_api`:\n" + "\n".join(new)
        )


def test_the_library_and_the_commands_are_as_recorded():
    record = [line for line in recorded() if not line.startswith((DISTRIBUTED, DROP_IN, TRAINERS))]
    check(record, promises(library, command_line, environment))


def test_distributed_is_as_recorded():
    pytest.importorskip("torch")
    check([line for line in recorded() if line.startswith(DISTRIBUTED)], promises(distributed))


def test_the_trainers_are_as_recorded():
    pytest.importorskip("lightning")
    check([line for line in recorded() if line.startswith(TRAINERS)], promises(trainers))


def test_the_drop_in_is_as_recorded():
    pytest.importorskip("jax")
    check([line for line in recorded() if line.startswith(DROP_IN)], promises(drop_in))


@pytest.mark.parametrize(
    ("changed", "verdict"),
    [
        (lambda a, b=1, *, c=None, d=0: None, "Additions"),
        (lambda a, b=1, *, c=0: None, "forbidden"),
        (lambda a, *, b=1, c=None: None, "forbidden"),
        (lambda x, b=1, *, c=None: None, "forbidden"),
    ],
)
def test_only_a_new_keyword_counts_as_an_addition(changed, verdict):
    record = list(signature("f", lambda a, b=1, *, c=None: None))
    with pytest.raises(pytest.fail.Exception, match=verdict):
        check(record, list(signature("f", changed)))


def test_every_flag_of_a_command_is_a_keyword_of_its_function():
    for name in ("convert", "diff", "merge", "verify"):
        accepted = re.findall(r"\w+", " ".join(signature("", getattr(hptio, name))))
        flags = {each.name for each in main.commands[name].params} - {
            "direct"
        }  # Set for all reads.
        assert flags - set(accepted) == {"as_json"}


if __name__ == "__main__":
    lines = promises(library, distributed, drop_in, trainers, command_line, environment)
    refuse_removals(recorded(), lines)
    RECORD.write_text("\n".join(lines) + "\n")
