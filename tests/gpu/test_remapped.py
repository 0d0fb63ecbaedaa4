"""Remapped tensors on their way to a device, in ranges smaller than their blocks."""

import pytest

import hptio
from tests.mapping.test_engine import EXPECTED, KINDS, LARGE, rules_of
from tests.support import bits


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["model.hpt", "model.safetensors"])
def test_a_device_is_filled_range_by_range(kind, name, gpu, tmp_path):
    hptio.save(LARGE, tmp_path / name, durable=False)
    found = hptio.load(tmp_path / name, remap=rules_of(kind), device="cpu", framework="torch")
    assert gpu.links
    assert [bits(found[name]) for name in KINDS[kind]] == list(map(bits, EXPECTED[kind]))
