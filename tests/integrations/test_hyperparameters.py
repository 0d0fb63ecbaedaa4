"""Lightning's hyperparameters as dataclasses and as OmegaConf configs."""

import enum
from dataclasses import dataclass

import pytest
from lightning import Trainer
from lightning.pytorch.demos.boring_classes import BoringModel
from omegaconf import DictConfig, OmegaConf

import hptio
from hptio import SchemaError
from hptio.integrations.lightning import CheckpointIO, load_from_checkpoint
from tests.support import round_trip, saved


class Norm(enum.Enum):
    RMS = "rms"


@dataclass
class Config:
    width: int = 2
    norm: Norm = Norm.RMS


class Typed(BoringModel):
    def __init__(self, config: "Config | None", stages: list[Config], norm=Norm.RMS, lr: int = 0):
        super().__init__()
        self.save_hyperparameters()


class Untyped(BoringModel):
    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters()


class Hydra(BoringModel):
    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters(config)


def checkpoint_of(model, folder):
    trainer = Trainer(plugins=[CheckpointIO()], barebones=True, accelerator="cpu")
    trainer.strategy.connect(model)
    trainer.save_checkpoint(folder / "a.ckpt")
    return folder / "a.ckpt"


def test_dataclasses_and_enums_come_back_by_the_constructors_annotations(tmp_path):
    model = Typed(Config(3), [Config(4)], lr=0.1)
    assert load_from_checkpoint(Typed, checkpoint_of(model, tmp_path)).hparams == model.hparams


def test_a_class_that_no_annotation_names_is_refused_unless_given(tmp_path):
    path = checkpoint_of(Untyped(Config(3)), tmp_path)
    with pytest.raises(SchemaError, match="'config': holds a 'Config'; annotate"):
        load_from_checkpoint(Untyped, path)
    assert load_from_checkpoint(Untyped, path, config=Config(5)).hparams.config == Config(5)
    with pytest.raises(SchemaError, match="'config': holds a 'Module'"):
        load_from_checkpoint(Untyped, checkpoint_of(Untyped(BoringModel()), tmp_path))


@pytest.mark.parametrize("cls", [Hydra, Untyped])
def test_an_omegaconf_config_comes_back(tmp_path, cls):
    model = cls(OmegaConf.create({"net": {"widths": [4, "${depth}"]}, "depth": 8}))
    hparams = load_from_checkpoint(cls, checkpoint_of(model, tmp_path)).hparams
    assert hparams == model.hparams
    assert (hparams if cls is Hydra else hparams.config).net.widths[1] == 8


def test_a_file_calls_no_resolver():
    config = OmegaConf.create({"a": r"\${oc.env:HOME}", "b": r"x\\\${y}", "c": "???"})
    loaded = round_trip(config)
    assert (loaded.a, loaded.b) == ("${oc.env:HOME}", config.b)
    assert OmegaConf.is_missing(loaded, "c")
    assert round_trip({"a": "${oc.env:HOME}"}, DictConfig).a == "${oc.env:HOME}"
    with pytest.raises(SchemaError, match="an interpolation fails"):
        saved(OmegaConf.create({"a": "${nowhere}"}))


def test_a_config_fits_a_dataclass_a_dict_and_a_template():
    data = saved({"cfg": OmegaConf.create({"width": 3})})
    assert hptio.load(data, dict[str, Config]) == {"cfg": Config(3)}
    assert type(hptio.load(data, dict[str, dict])["cfg"]) is dict
    hptio.load_into(target := {"cfg": OmegaConf.create({"width": 1})}, data)
    assert target["cfg"].width == 3
