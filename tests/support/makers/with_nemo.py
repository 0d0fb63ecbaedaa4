import sys
import tempfile
from pathlib import Path

import torch
from nemo.core import ModelPT
from nemo.core.connectors.save_restore_connector import SaveRestoreConnector as Connector
from omegaconf import OmegaConf
from safetensors.torch import save_file


class Tiny(ModelPT):
    def __init__(self, cfg, trainer=None):
        super().__init__(cfg, trainer)
        self.encoder = torch.nn.Sequential(
            torch.nn.Conv1d(2, cfg.width, 3), torch.nn.BatchNorm1d(4)
        )

    def setup_training_data(self, config): ...

    def setup_validation_data(self, config): ...

    @classmethod
    def list_available_models(cls):
        return []


def make(folder):
    torch.manual_seed(0)
    Tiny(OmegaConf.create({"width": 4})).save_to(str(folder / "speech.nemo"))
    # The two steps of `restore_from` that read the weights. It builds only NeMo's own classes.
    with tempfile.TemporaryDirectory() as unpacked:
        Connector._unpack_nemo_file(str(folder / "speech.nemo"), unpacked)
        state = Connector._load_state_dict_from_disk(f"{unpacked}/model_weights.ckpt")
    save_file(state, folder / "speech.expected")


if __name__ == "__main__":
    make(Path(sys.argv[1]))
