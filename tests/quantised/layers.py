"""Random quantised layers, packed bit by bit as each scheme describes, and their values."""

import json
from functools import partial
from typing import NamedTuple

import ml_dtypes
import numpy as np

import hptio

FLOAT8, BFLOAT16 = ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16


class Layer(NamedTuple):
    settings: dict
    parts: dict
    values: np.ndarray
    leaf: str = "weight"

    def tensors(self):
        return {f"fc.{leaf}": part for leaf, part in self.parts.items()} | {"norm": np.ones(3, "f")}

    def write(self, folder, name="model.safetensors", **options):
        folder.mkdir(parents=True, exist_ok=True)
        hptio.save(self.tensors(), folder / name, **options)
        config = {"dtype": "float16", "quantization_config": self.settings}
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    def changed(self, settings=(), **parts):
        """A part that is None is removed."""
        parts = {leaf: part for leaf, part in (self.parts | parts).items() if part is not None}
        return self._replace(settings=self.settings | dict(settings), parts=parts)


def pack(codes, bits, dtype=np.int32):
    """Along the last axis, lowest bit first, and padded to whole words."""
    stream = np.unpackbits(codes.astype(np.uint8)[..., None], -1, bits, "little")
    stream = stream.reshape(*codes.shape[:-1], -1)
    padding = [(0, 0)] * (stream.ndim - 1) + [(0, -stream.shape[-1] % np.iinfo(dtype).bits)]
    return np.ascontiguousarray(np.packbits(np.pad(stream, padding), -1, "little")).view(dtype)


def spread(scales, shape, *block):
    cells = np.ix_(*(np.arange(n) // side for n, side in zip(shape, block, strict=True)))
    return scales[cells].astype(np.float32)


def scales_of(random, shape, dtype=np.float32):
    return random.uniform(0.5, 2, shape).astype(dtype)


def e2m1(codes):
    return codes.astype(np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)


def compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": weights}}}


def float8(random, rows, columns):
    codes = random.normal(size=(rows, columns)).astype(FLOAT8)
    scales = scales_of(random, (-(-rows // 48), -(-columns // 80)))
    parts = {"weight": codes, "weight_scale_inv": scales, "input_scale": np.ones((), "f")}
    values = codes.astype("f") * spread(scales, codes.shape, 48, 80)
    return Layer({"quant_method": "fp8", "weight_block_size": [48, 80]}, parts, values)


def mxfp8(random, rows, columns):
    codes = random.normal(size=(rows, columns)).astype(FLOAT8)
    powers = random.integers(120, 130, (rows, columns // 32), np.uint8)
    values = codes.astype("f") * spread(2 ** (powers - 127.0), codes.shape, 1, 32)
    return Layer({"quant_method": "mxfp8"}, {"weight": codes, "weight_scale_inv": powers}, values)


def int8(random, rows, columns):
    codes, zeros = (random.integers(-128, 128, (rows, n), np.int8) for n in (columns, 1))
    scales = scales_of(random, (rows, 1), BFLOAT16)
    parts = {"weight": codes, "weight_scale": scales, "weight_zero_point": zeros}
    values = (codes.astype("f") - zeros) * scales.astype("f")
    return Layer(compressed(symmetric=False), parts, values)


def packed(random, rows, columns, bits=4, stack=(), is_ordered=False):
    # Neither axis fills its last word, and the last group is short.
    shape = (*stack, rows - 3, columns - 5)
    grid = (*shape[:-1], columns // 32)
    codes, zeros = (random.integers(2**bits, size=size) for size in (shape, grid))
    scales, groups = scales_of(random, grid, np.float16), np.arange(shape[-1]) // 32
    parts = {
        "weight_packed": pack(codes, bits),
        "weight_scale": scales,
        "weight_zero_point": pack(zeros.mT, bits).mT,
        "weight_shape": np.array(shape),
    }
    if is_ordered:
        groups = parts["weight_g_idx"] = random.permutation(groups).astype(np.int32)
    values = (codes - zeros[..., groups]).astype("f") * scales[..., groups]
    return Layer(compressed(num_bits=bits, group_size=32, symmetric=False), parts, values)


def gptq(random, rows, columns, bits=4, writer="autogptq"):
    codes, zeros = (random.integers(2**bits, size=(n, rows)) for n in (columns, columns // 32))
    scales, groups = scales_of(random, zeros.shape, np.float16), np.arange(columns) // 32
    settings = {"quant_method": "gptq", "bits": bits, "group_size": 32}
    parts = {"qweight": pack(codes.T, bits).T, "scales": scales, "qzeros": pack(zeros, bits)}
    if writer == "v2":
        settings["checkpoint_format"] = "gptq_v2"
    elif writer == "gptqmodel":
        settings["meta"] = {"quantizer": ["gptqmodel:2.2.0"]}
        parts["qzeros"] -= pack(np.ones_like(zeros), bits)
    else:
        settings["desc_act"], parts["qzeros"] = True, pack((zeros - 1) % 2**bits, bits)
        groups = parts["g_idx"] = random.permutation(groups).astype(np.int32)
    return Layer(settings, parts, ((codes - zeros[groups]).astype("f") * scales[groups]).T)


def awq(random, rows, columns):
    codes, zeros = (random.integers(16, size=(n, rows)) for n in (columns, columns // 32))
    scales, groups = scales_of(random, zeros.shape, np.float16), np.arange(columns) // 32
    order = np.arange(rows).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].reshape(-1)
    parts = {"qweight": pack(codes[:, order], 4), "qzeros": pack(zeros[:, order], 4)}
    values = ((codes - zeros[groups]).astype("f") * scales[groups]).T
    return Layer({"quant_method": "awq", "group_size": 32}, parts | {"scales": scales}, values)


def bitsandbytes8(random, rows, columns):
    codes, largest = random.integers(-127, 128, (rows, columns), np.int8), scales_of(random, rows)
    parts = {"weight": codes, "SCB": largest, "weight_format": np.zeros((), np.uint8)}
    return Layer({"load_in_8bit": True}, parts, codes * largest[:, None] / 127)


def bitsandbytes4(random, rows, columns, is_nested=False):
    # An odd count leaves half a byte over, and blocks run across rows.
    shape = rows - 1, columns - 1
    count, table = shape[0] * shape[1], random.normal(size=16).astype("f")
    codes, largest = random.integers(16, size=count + 1), scales_of(random, -(-count // 64))
    state = {"quant_type": "nf4", "blocksize": 64, "shape": shape}
    parts = {"absmax": largest, "quant_map": table}
    if is_nested:
        state |= {"nested_blocksize": 256, "nested_offset": 0.25}
        inner, inner_table = random.integers(256, size=len(largest)), scales_of(random, 256)
        outer = scales_of(random, -(-len(largest) // 256))
        largest = inner_table[inner] * spread(outer, inner.shape, 256) + 0.25
        parts |= {"absmax": inner.astype(np.uint8), "nested_absmax": outer}
        parts["nested_quant_map"] = inner_table
    parts["quant_state.bitsandbytes__nf4"] = np.frombuffer(json.dumps(state).encode(), np.uint8)
    parts = {f"weight.{role}": part for role, part in parts.items()}
    parts["weight"] = (codes[::2] * 16 + codes[1::2]).astype(np.uint8)[:, None]
    values = table[codes[:count]] * spread(largest, (count,), 64)
    return Layer({"quant_method": "bitsandbytes"}, parts, values.reshape(shape))


def mxfp4(random, rows, columns, writer="transformers"):
    codes = random.integers(16, size=(2, rows, columns))
    powers = random.integers(120, 130, (2, rows, columns // 32), np.uint8)
    values = e2m1(codes) * spread(2 ** (powers - 127.0), codes.shape, 1, 1, 32)
    blocks = pack(codes, 4, np.uint8).reshape(*powers.shape, 16)
    if writer == "transformers":
        parts = {"up_proj_blocks": blocks, "up_proj_scales": powers}
        return Layer({"quant_method": "mxfp4"}, parts, values.mT, "up_proj")
    if writer == "openai":
        return Layer({}, {"weight.blocks": blocks, "weight.scales": powers}, values)
    if writer == "deepseek":
        scales = powers.view(ml_dtypes.float8_e8m0fnu)
        parts = {"weight": pack(codes, 4, np.int8), "scale": scales}
        return Layer({"quant_method": "fp8", "weight_block_size": [128, 128]}, parts, values)
    parts = {"weight_packed": pack(codes, 4, np.uint8), "weight_scale": powers}
    return Layer(compressed(num_bits=4, group_size=32), parts, values)


def nvfp4(random, rows, columns, is_nvidias=False):
    codes, whole = random.integers(16, size=(rows, columns)), scales_of(random, 1)
    scales = scales_of(random, (rows, columns // 16), FLOAT8)
    values = e2m1(codes) * spread(scales, codes.shape, 1, 16)
    if is_nvidias:
        parts = {"weight": pack(codes, 4, np.uint8), "weight_scale_2": whole.reshape(())}
        return Layer({"quant_method": "modelopt"}, parts | {"weight_scale": scales}, values * whole)
    parts = {"weight_packed": pack(codes, 4, np.uint8), "weight_global_scale": whole}
    return Layer(compressed(group_size=16), parts | {"weight_scale": scales}, values / whole)


MAKERS = {
    **{make.__name__: make for make in (float8, mxfp8, int8, packed, gptq, awq, mxfp4, nvfp4)},
    **{make.__name__: make for make in (bitsandbytes8, bitsandbytes4)},
    **{f"packed, {n} bits": partial(packed, bits=n) for n in (1, 2, 3, 5, 6, 7, 8)},
    "packed, experts": partial(packed, stack=(2,)),
    "packed, ordered": partial(packed, is_ordered=True),
    **{f"gptq, {n} bits": partial(gptq, bits=n) for n in (2, 3, 8)},
    **{f"gptq, {each}": partial(gptq, writer=each) for each in ("v2", "gptqmodel")},
    **{f"mxfp4, {each}": partial(mxfp4, writer=each) for each in ("openai", "deepseek", "vllm")},
    "bitsandbytes4, nested": partial(bitsandbytes4, is_nested=True),
    "nvfp4, modelopt": partial(nvfp4, is_nvidias=True),
}
MAIN = [kind for kind in MAKERS if "," not in kind]


def made(kind, rows=64, columns=128, seed=0):
    return MAKERS[kind](np.random.default_rng(seed), rows, columns)


def assert_plain(path, layer, tolerance=1e-6):
    found = hptio.load(path, framework="numpy")
    assert sorted(found) == [f"fc.{layer.leaf}", "norm"]
    values = found[f"fc.{layer.leaf}"].astype(np.float32)
    np.testing.assert_allclose(values, layer.values, tolerance, strict=True)
