"""What cannot be expanded for certain is named, and nothing is written."""

import numpy as np
import pytest

import hptio
from hptio import FormatError
from tests.quantised.layers import FLOAT8, MAKERS, Layer, made
from tests.support import assert_same, saved

BYTES, ONES = np.ones((4, 4), np.uint8), np.ones((4, 1), np.float32)
ONLINE = {"config_groups": {"R4": {"apply": [{"location": "input"}]}}}


def unconfigured(**parts):
    return Layer({}, parts, None)


def text(value):
    return np.frombuffer(value, np.uint8)


def float8(shape, grid):
    return unconfigured(weight=np.ones(shape, FLOAT8), weight_scale_inv=np.ones(grid, "f"))


CASES = {
    "quant_method 'hqq'": made("int8").changed({"quant_method": "hqq"}),
    "no quant_method, only.*bits": Layer({"bits": 4}, {"weight": BYTES}, None),
    "layout 'marlin'": made("gptq").changed({"checkpoint_format": "marlin"}),
    "layout 'gemv'": made("awq").changed({"version": "GEMV"}),
    "rotation": made("gptq").changed({"rotation": "hadamard"}),
    "GPTQ or AWQ": made("gptq")._replace(settings={}),
    "'fc.g_idx' is missing": made("gptq").changed(g_idx=None),
    "groups that have no scale": made("gptq").changed(g_idx=np.arange(128)),
    "format 'marlin-24'": made("packed").changed({"format": "marlin-24"}),
    "'sparse-bitmask'": made("int8").changed({"sparsity_config": {"format": "sparse-bitmask"}}),
    "transform 'R4'": made("packed").changed({"transform_config": ONLINE}),
    "gives its num_bits": made("packed")._replace(settings={}),
    "no single num_bits": made("packed")._replace(settings=made("packed, 2 bits").settings),
    "'fc.weight_zero_point' is missing": made("int8").changed(weight_zero_point=None),
    "while the model runs": made("int8").changed(weight=np.ones((64, 128), "f")),
    "has no scale": made("float8").changed(weight_scale_inv=None, input_scale=None),
    "plain tensor of that name": made("awq").changed(weight=ONES),
    "'fc.pre_quant_scale'": made("nvfp4, modelopt").changed(pre_quant_scale=ONES),
    "'fc.weight_offset' lies beside": made("int8").changed(weight_offset=ONES),
    "'fc.weight' is uint8 with": made("nvfp4, modelopt")._replace(settings={}),
    "tiled": made("bitsandbytes8").changed(weight_format=np.uint8([2])),
    "does not state a shape": made("bitsandbytes4").changed(
        **{"weight.quant_state.bitsandbytes__nf4": text(b'{"blocksize": 0, "shape": [1]}')}
    ),
    "format 'int8_rotated'": made("int8").changed(comfy_quant=text(b'{"format":"int8_rotated"}')),
    "uint32 with 'fc.scales'": unconfigured(weight=BYTES.view(np.uint32), scales=ONES, biases=ONES),
    "'fc.W_q'": unconfigured(W_q=BYTES, scale=ONES, zero=ONES),
    "'fc.weight._data'": unconfigured(**{"weight._data": BYTES, "weight._scale": ONES}),
    "'fc.absmax1'": unconfigured(state1=BYTES, absmax1=ONES),
    "'fc.weight_scale_inv' belongs": unconfigured(weight=ONES, weight_scale_inv=ONES),
    r"\(96, 192\) and \(1, 2\) leave": float8((96, 192), (1, 2)),
    r"\(192, 192\) and \(2, 2\) leave": float8((192, 192), (2, 2)),
    "does not fit": float8((8, 8), (3,)),
}


@pytest.mark.parametrize("message", CASES)
def test_no_command_guesses(tmp_path, message):
    source, out = CASES[message].write(tmp_path / "in"), tmp_path / "out"
    for options in ({"dequantize": True}, {"dtype": "float16"}):
        with pytest.raises(FormatError, match=message):
            hptio.convert(source, out, **options)
    with pytest.raises(FormatError, match=message):
        hptio.merge([source, source], out)
    assert not out.exists()
    hptio.convert(source, out)
    assert hptio.diff(source, out).same


@pytest.mark.parametrize("kind", MAKERS)
def test_a_missing_or_misshapen_part_is_refused(tmp_path, kind):
    layer = made(kind)
    for leaf, part in layer.parts.items():
        if leaf in ("input_scale", "weight_format"):
            continue
        longer = np.concatenate([np.atleast_1d(part)] * 3)[: 2 * len(np.atleast_1d(part)) + 1]
        is_optional = leaf == "weight_g_idx"
        for wrong in [longer[None, None]] + [None] * (not is_optional):
            source = layer.changed(**{leaf: wrong}).write(tmp_path)
            with pytest.raises(FormatError, match="cannot dequantise"):
                hptio.convert(source, tmp_path / "out.hpt", dequantize=True)


def test_a_conv1d_needs_the_type_of_its_model(path):
    with pytest.raises(FormatError, match=r"'h\.c_fc\.weight'.*model_type"):
        hptio.convert(saved({"h.c_fc": made("bitsandbytes4").parts}), path, dequantize=True)


def test_a_plain_model_may_have_integers_and_scales(path):
    tree = {
        "attention": {"logit_scale": ONES, "position_index": np.arange(4), "bias": BYTES},
        "norm": {"weight": ONES, "scale": ONES, "weight_scale": ONES, "q_scale": ONES[0]},
        "quantizer": {"codebooks": ONES},
        "weight": BYTES,
    }
    hptio.convert(saved(tree), path, dequantize=True)
    assert_same(hptio.load(path), tree)
