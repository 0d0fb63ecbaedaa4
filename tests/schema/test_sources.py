"""An open handle of the safetensors library gives what its file gives."""

from dataclasses import dataclass

import numpy as np
import safetensors

import hptio


@dataclass
class Run(hptio.FromSafeTensors):
    weight: np.ndarray
    step: int = 0


def test_a_handle_gives_the_plain_fields(tmp_path):
    Run(np.ones(2), 100).to_safetensors(mapped := tmp_path / "mapped.safetensors")
    hptio.save(Run(np.ones(2), 100), whole := tmp_path / "whole.safetensors")
    for file in (mapped, whole):
        with safetensors.safe_open(file, "np") as handle:
            assert Run.from_safetensors(handle).step == 100
            hptio.load_into(filled := Run(np.zeros(2)), handle)
        assert (filled.step, filled.weight.tolist()) == (100, [1, 1])
