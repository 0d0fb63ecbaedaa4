"""A library quantises and saves a model. Expanded, it computes in transformers what it did there.

`make test-quantisers` installs the libraries and runs these.
"""

import copy
import json

import pytest
import torch
import transformers

import hptio

pytestmark = [pytest.mark.quantisers, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
TOKENS = [[5, 9, 17, 33, 41, 8]]


@pytest.fixture(autouse=True)
def seeded_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def llama():
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=64, num_hidden_layers=1, initializer_range=0.1, **sizes
    )
    return transformers.LlamaForCausalLM(config).eval()


def gpt2():
    sizes = {"n_embd": 64, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(vocab_size=64, initializer_range=0.1, **sizes)
    return transformers.GPT2LMHeadModel(config).eval()


def loaded(path, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(path, **options)


def error(found, expected):
    return float((found.double() - expected.double()).norm() / expected.double().norm())


def expanded():
    hptio.convert("in", "out", dtype="float32", format="safetensors")
    model, report = loaded("out", output_loading_info=True)
    assert not any(report.values())
    assert not hasattr(model.config, "quantization_config")
    return model


def assert_same_logits(found, expected, tolerance=1e-5):
    tokens = torch.tensor(TOKENS)
    assert error(found(tokens).logits, expected(tokens).logits) < tolerance


def layers_of(model):
    kinds = (torch.nn.Linear, transformers.pytorch_utils.Conv1D)
    named = model.named_modules()
    return {name: each for name, each in named if isinstance(each, kinds) and name != "lm_head"}


INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
COMPRESSED = {
    **{name: name for name in ("W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP8")},
    **{name: name for name in ("NVFP4", "NVFP4A16", "MXFP4A16")},
    **{f"{bits} bits": INT4 | {"num_bits": bits} for bits in range(2, 9)},
    **{f"{bits} bits, zeros": INT4 | {"num_bits": bits, "symmetric": False} for bits in (3, 4, 8)},
    "rows, zeros": {"num_bits": 4, "strategy": "channel", "symmetric": False},
    "tensor, zeros": {"num_bits": 4, "strategy": "tensor", "symmetric": False},
}


def calibrate(layer):
    """The least and the greatest value of each block, turned into parameters by the library."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight, args = layer.weight, layer.quantization_scheme.weights
    grid = (*layer.weight_scale.shape, 1)[:2]
    block = args.block_structure or [-(-n // k) for n, k in zip(weight.shape, grid, strict=True)]
    low, high = (
        sign * torch.nn.functional.max_pool2d(sign * weight[None], block, ceil_mode=True)[0]
        for sign in (-1, 1)
    )
    if (whole := getattr(layer, "weight_global_scale", None)) is not None:
        whole.copy_(generate_gparam(weight.min(), weight.max()))
    scale, zero = calculate_qparams(low, high, args, global_scale=whole)
    for name, parameter in layer.named_parameters():
        if name in ("weight_scale", "weight_zero_point"):
            parameter.copy_((scale if name == "weight_scale" else zero).reshape(parameter.shape))
        elif name.startswith("input"):
            parameter.fill_(1)


@pytest.mark.parametrize("kind", COMPRESSED)
def test_compressed_tensors(kind):
    from compressed_tensors import ModelCompressor, quantization

    model, weights = llama(), COMPRESSED[kind]
    plain = copy.deepcopy(model)
    group = {"targets": ["Linear"], "weights": weights}
    groups = {kind: ["Linear"]} if kind == weights else {"group_0": group}
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for name, layer in layers_of(model).items():
        calibrate(layer)
        plain.get_submodule(name).weight.data = quantization.fake_quantize(
            layer.weight,
            layer.weight_scale,
            getattr(layer, "weight_zero_point", None),
            layer.quantization_scheme.weights,
            global_scale=getattr(layer, "weight_global_scale", None),
        )
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained("in", max_shard_size="20KB")
    compressor.update_config("in")
    with hptio.open("in") as saved:
        assert "model.layers.0.mlp.up_proj.weight_scale" in saved

    assert_same_logits(expanded(), plain)


BITSANDBYTES = {
    "8 bits": {"load_in_8bit": True},
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "fp4": {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"},
    "nested": {"load_in_4bit": True, "bnb_4bit_use_double_quant": True},
    "for FSDP": {"load_in_4bit": True, "bnb_4bit_quant_storage": "bfloat16"},
}


@pytest.mark.parametrize("make", [llama, gpt2])
@pytest.mark.parametrize("kind", BITSANDBYTES)
def test_bitsandbytes(kind, make):
    from bitsandbytes import functional

    make().save_pretrained("plain")
    config = transformers.BitsAndBytesConfig(**BITSANDBYTES[kind])
    model = loaded("plain", quantization_config=config, dtype=torch.float32, device_map="cpu")
    model.save_pretrained("in")
    found = expanded()

    for name, layer in layers_of(model).items():
        weight = layer.weight
        if kind == "8 bits":
            values = functional.int8_vectorwise_dequant(weight.data, weight.SCB)
        else:
            values = functional.dequantize_4bit(weight.data, weight.quant_state)
        values = values.T if make is gpt2 else values
        assert error(found.get_submodule(name).weight, values) < 1e-6
    # Its kernels round the activations: to 8 bits, or on some processors to bfloat16.
    assert_same_logits(found, model, 0.05)


@pytest.mark.parametrize("kind", ["int8", "int8, tensor", "float8", "int4, zeros"])
def test_torchao(kind):
    from torchao import quantization as ao

    config = {
        "int8": lambda: ao.Int8WeightOnlyConfig(version=2),
        "int8, tensor": lambda: ao.Int8WeightOnlyConfig(version=2, granularity=ao.PerTensor()),
        "float8": ao.Float8WeightOnlyConfig,
        "int4, zeros": lambda: ao.IntxWeightOnlyConfig(
            torch.int4, ao.PerGroup(32), ao.MappingType.ASYMMETRIC
        ),
    }[kind]()
    llama().save_pretrained("plain")
    model = loaded("plain", quantization_config=transformers.TorchAoConfig(config))
    model.save_pretrained("in", max_shard_size="40KB")

    assert_same_logits(expanded(), model)
    with hptio.open("out") as saved:
        assert saved.metadata == {"format": "pt"}


def save_with(model, settings):
    model.save_pretrained("in")
    with open("in/config.json", "w") as file:
        json.dump(model.config.to_dict() | {"quantization_config": settings}, file)


def rounded(layer, bits):
    """Scales and zero points for groups of 32, and the layer as (out, in)."""
    weight = layer.weight if isinstance(layer, torch.nn.Linear) else layer.weight.T
    low, high = weight.unflatten(1, (-1, 32)).aminmax(dim=2)
    scales = ((high - low) / (2**bits - 1)).half().float()
    return scales, (-low / scales).round().clamp(1, 2**bits - 1), weight.shape


@pytest.mark.parametrize("make", [llama, gpt2])
@pytest.mark.parametrize("layout", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptq_as_autoround_packs_and_runs_it(bits, layout, make):
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    model, kernel = make(), qlinear_torch_zp if layout == "gptq" else qlinear_torch
    for name, layer in layers_of(model).items():
        scales, zeros, (outputs, inputs) = rounded(layer, bits)
        packed = kernel.QuantLinear(bits, 32, inputs, outputs, layer.bias is not None)
        packed.device = "cpu"  # One packer reads it, and nothing of its own sets it.
        packed.pack(layer, scales, zeros, device="cpu")
        model.set_submodule(name, packed.float())
    save_with(model, {"quant_method": "gptq", "bits": bits, "group_size": 32, "format": layout})

    assert_same_logits(expanded(), model)


def test_awq_as_autoround_packs_and_runs_it():
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM

    model = llama()
    for name, layer in layers_of(model).items():
        scales, zeros, _ = rounded(layer, 4)
        packed = WQLinear_GEMM.from_linear(
            layer, 4, 32, scales=scales.T.contiguous(), zeros=zeros.T.contiguous(), device="cpu"
        )
        model.set_submodule(name, packed)
    save_with(model, {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"})

    assert_same_logits(expanded(), model, 0.005)  # Its kernel works in float16.


def test_float8_as_transformers_expands_it():
    model, tensors = llama(), {}
    for name, weight in model.state_dict().items():
        tensors[name] = weight
        if name.endswith("_proj.weight"):
            scales = torch.nn.functional.max_pool2d(weight.abs()[None], (64, 32))[0] / 448
            tensors[name] = (weight / scales.kron(torch.ones(64, 32))).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = scales
    save_with(model, {"quant_method": "fp8", "weight_block_size": [64, 32]})
    hptio.save(tensors, "in/model.safetensors")

    config = transformers.FineGrainedFP8Config(dequantize=True)
    assert_same_logits(expanded(), loaded("in", quantization_config=config, dtype=torch.float32))


def test_mxfp4_as_transformers_expands_gpt_oss():
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.GptOssConfig(vocab_size=64, num_local_experts=4, **sizes, **heads)
    model, tensors = transformers.GptOssForCausalLM(config), {}
    for name, weight in model.state_dict().items():
        if name.endswith(("gate_up_proj", "down_proj")):
            grid = len(weight), weight.shape[2], weight.shape[1] // 32
            tensors[f"{name}_blocks"] = torch.randint(256, (*grid, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(120, 125, grid, dtype=torch.uint8)
        else:
            tensors[name] = weight.bfloat16()
    save_with(model, {"quant_method": "mxfp4"})
    hptio.save(tensors, "in/model.safetensors")

    expected = loaded("in", quantization_config=transformers.Mxfp4Config(dequantize=True))
    assert_same_logits(expanded(), expected.float())


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4"])
def test_gguf_is_cast_and_merged_by_the_values_that_its_package_gives(kind):
    import gguf

    kind, values = gguf.GGMLQuantizationType[kind], []
    for path in ("a.gguf", "b.gguf"):
        blocks = gguf.quantize(torch.randn(48, 64).numpy(), kind)
        values.append(torch.from_numpy(gguf.dequantize(blocks, kind)))
        writer = gguf.GGUFWriter(path, "llama")
        writer.add_tensor("w", blocks, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    hptio.convert("a.gguf", "cast.hpt", dtype="bfloat16")
    hptio.merge(["a.gguf", "b.gguf"], "mean.hpt")

    assert hptio.load("cast.hpt", framework="torch")["w"].equal(values[0].bfloat16())
    assert error(hptio.load("mean.hpt", framework="torch")["w"], sum(values) / 2) < 1e-7
