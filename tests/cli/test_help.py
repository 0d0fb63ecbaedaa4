"""The examples that end each --help, and completion in a shell."""

import json
import shlex
import shutil

import numpy as np
import pytest
import torch
from click.shell_completion import ShellComplete
from click.testing import CliRunner
from safetensors.numpy import save_file

import hptio
from hptio.cli import main
from hptio.storage import platform
from tests.support import weights

LAYER = "model.layers.0.mlp.up_proj"


def examples(*command):
    """As they are printed on a narrow terminal, without what redirects their output."""
    text = CliRunner().invoke(main, [*command, "--help"], terminal_width=50).stdout
    _, ending = text.split("Examples:\n")
    lines = [shlex.split(line.partition(">")[0], comments=True) for line in ending.splitlines()]
    return list(filter(None, lines))


EXAMPLES = [words for name in [[], *zip(main.commands)] for words in examples(*name)]


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """Every file that an example reads."""
    root = tmp_path_factory.mktemp("samples")
    weight, down, up = weights((128, 128)), weights((2, 128)), weights((128, 2))
    lora = f"base_model.model.{LAYER}.lora_"
    for name, tensors in {
        "model/model": {f"{LAYER}.weight": weight},
        "tuned/model": {f"{LAYER}.weight": np.nextafter(weight, 1)},
        "adapter/adapter_model": {f"{lora}A.weight": down, f"{lora}B.weight": up},
    }.items():
        (root / name).parent.mkdir()
        save_file(tensors, root / f"{name}.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": ["up_proj"]}
    (root / "adapter/adapter_config.json").write_text(json.dumps(config))
    shutil.copy(root / "model/model.safetensors", root)
    torch.save({"state_dict": torch.nn.Linear(4, 2).state_dict()}, root / "last.ckpt")
    hptio.pack(root / "model", root / "packed")
    hptio.pack(root / "tuned", root / "delta", base=shutil.copytree(root / "model", root / "old"))
    shutil.rmtree(root / "old")
    hptio.Remap({"up": hptio.Map(f"{LAYER}.weight", transpose=True)}).save(root / "rules.json")
    hptio.save({"up": weight.T}, root / "ported.hpt")
    return root


@pytest.mark.parametrize("name", main.commands)
def test_help_ends_with_two_or_three_examples(name):
    assert [words[:2] for words in examples(name)] in ([["hptio", name]] * n for n in (2, 3))


def marked(words):
    marks = [pytest.mark.network] if any("://" in word for word in words) else []
    return pytest.param(words[1:], id=" ".join(words[1:]), marks=marks)


@pytest.mark.parametrize("args", list(map(marked, EXAMPLES)))
def test_an_example_works(args, samples, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(samples, tmp_path / "here"))
    if args[0] == "store":
        platform.require_posix("the store")
    if args[0] in ("mount", "tune"):  # One never ends and one is slow, so they are only parsed.
        monkeypatch.setattr(main.commands[args[0]], "callback", None)
    result = CliRunner().invoke(main, args, catch_exceptions=False)
    differs = args == ["diff", "model/", "tuned/"]
    assert (result.exit_code, result.stderr) == (int(differs), "")


def completions(line):
    *before, last = line.split(" ")
    found = ShellComplete(main, {}, "hptio", "_HPTIO_COMPLETE").get_completions(before, last)
    return [item.value if item.type == "plain" else item.type for item in found]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("con", "convert"),
        ("convert --sub", "--subtree"),
        ("merge --method sl", "slerp"),
        ("convert a b", "file"),
        ("merge a -o b", "file"),
        ("pack a --base b", "file"),
        *((f"{name} a", "file") for name in main.commands if name not in ("store", "tune")),
        ("store add a", "file"),
    ],
)
def test_completion(line, expected):
    assert completions(line) == [expected]
