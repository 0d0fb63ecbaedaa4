"""Files that DeepSpeed, Flax, Keras and NeMo wrote, against what their own loaders gave."""

import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import hptio
from tests.support import bits
from tests.support.makers import FIXTURES
from tests.support.tensors import each, from_torch

FILES = {
    "deepspeed": ["zero1", "zero2", "zero3"],
    "flax": ["flax.msgpack"],
    "keras": ["archive.keras", "keras3.weights.h5", "keras2.h5"],
    "nemo": ["speech.nemo"],
}
#: Installed without their dependencies, over what the tests have anyway.
PACKAGES = {
    "deepspeed": "deepspeed==0.20.3 einops hjson py-cpuinfo",
    "flax": "flax==0.12.8 treescope",
    "keras": "keras==3.16.0 namex optree",
    "nemo": "nemo_toolkit==3.0.0 hydra-core==1.3.2 omegaconf==2.3.0 antlr4-python3-runtime==4.9.3 "
    "lightning==2.4.0 lightning-utilities torchmetrics text-unidecode smart_open braceexpand "
    "webdataset overrides strenum toml nv_one_logger_core nv_one_logger_training_telemetry "
    "nv_one_logger_pytorch_lightning_integration scikit-learn scipy joblib threadpoolctl",
}


def check(folder, name):
    expected = each(from_torch, load_file(folder / f"{name.partition('.')[0]}.expected"))
    if name == "zero1":  # At this stage `zero_to_fp32` loses the frozen parameters.
        module = torch.load(next(folder.glob("zero1/*/*_model_states.pt")), weights_only=False)
        expected |= {k: from_torch(v) for k, v in module["module"].items() if "frozen" in k}
    with hptio.open(folder / name, framework="numpy") as checkpoint:
        found = {name: tensor.read() for name, tensor in checkpoint.items()}
    assert expected and each(bits, found) == each(bits, expected)


@pytest.mark.parametrize("name", [name for names in FILES.values() for name in names])
def test_a_kept_file_reads_as_its_maker_read_it(name):
    check(FIXTURES, name)


def test_what_is_no_tensor_comes_along():
    state = hptio.load(FIXTURES / "flax.msgpack")
    assert [state[key] for key in ("step", "loss", "pole", "name")] == [3, 0.5, 1 - 2j, "tiny"]
    with hptio.open(FIXTURES / "speech.nemo") as checkpoint:
        assert "width: 4" in checkpoint.metadata["model_config.yaml"]
    for name, key in ("archive.keras", "config.json"), ("keras2.h5", "model_config"):
        with hptio.open(FIXTURES / name) as checkpoint:
            assert json.loads(checkpoint.metadata[key])["class_name"] == "Sequential"
    tied = hptio.load(FIXTURES / "zero3" / "global_step1")
    assert tied["head.weight"] is tied["embed.weight"]


@pytest.mark.large
@pytest.mark.network
@pytest.mark.parametrize("maker", FILES)
def test_a_new_file_reads_as_its_maker_reads_it(tmp_path, maker):
    install = "-m pip install --quiet --no-deps --no-compile --target"
    command = [sys.executable, *install.split(), tmp_path / "site", *PACKAGES[maker].split()]
    subprocess.run(command, check=True)
    paths = os.pathsep.join(map(str, [tmp_path / "site", FIXTURES.parents[1]]))
    recipe = [sys.executable, "-m", f"tests.support.makers.with_{maker}", tmp_path]
    subprocess.run(recipe, check=True, env=os.environ | {"PYTHONPATH": paths}, timeout=300)
    for name in FILES[maker]:
        check(tmp_path, name)
