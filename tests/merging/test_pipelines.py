"""Files of kohya's and diffusers', folded into a pipeline, against diffusers' own fusing."""

import diffusers
import peft
import pytest
import torch
import transformers
from diffusers.utils import convert_state_dict_to_diffusers
from safetensors.torch import load_file, save_file

import hptio
from hptio import FormatError, SchemaError
from tests.integrations.models import SIZES, pipeline
from tests.support.adapters import merge_into, trained

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

ATTENTION, CLIP = ["to_q", "to_k", "to_v", "to_out.0"], ["q_proj", "out_proj", "fc1"]
BLOCK = "down_blocks.1.attentions.0"
QUERY = f"{BLOCK}.transformer_blocks.0.attn1.to_q"
#: diffusers' names for some modules of the U-Net, and Stable Diffusion's own.
LDM = {
    "conv_in": "input_blocks.0.0",
    "down_blocks.0.resnets.0.conv1": "input_blocks.1.0.in_layers.2",
    "down_blocks.0.downsamplers.0.conv": "input_blocks.2.0.op",
    "down_blocks.1.resnets.0.conv_shortcut": "input_blocks.3.0.skip_connection",
    f"{BLOCK}.proj_in": "input_blocks.3.1.proj_in",
    QUERY: "input_blocks.3.1.transformer_blocks.0.attn1.to_q",
    "mid_block.resnets.0.time_emb_proj": "middle_block.0.emb_layers.1",
    "mid_block.attentions.0.transformer_blocks.0.ff.net.2": (
        "middle_block.1.transformer_blocks.0.ff.net.2"
    ),
    "mid_block.resnets.1.conv2": "middle_block.2.out_layers.3",
    "up_blocks.0.attentions.1.transformer_blocks.0.attn2.to_out.0": (
        "output_blocks.1.1.transformer_blocks.0.attn2.to_out.0"
    ),
    "up_blocks.0.upsamplers.0.conv": "output_blocks.1.2.conv",
    "up_blocks.1.resnets.1.conv1": "output_blocks.3.0.in_layers.2",
    "conv_out": "out.2",
}
# Without an out_proj, diffusers does not recognise the attention layers, and drops them.
TEXT = [
    f"encoder.layers.0.{each}" for each in ("self_attn.q_proj", "self_attn.out_proj", "mlp.fc2")
]


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipelines")
    plain = pipeline(folder)
    plain.save_pretrained(folder / "sd")
    parts = {n: getattr(plain, n) for n in ("vae", "text_encoder", "tokenizer", "scheduler")}
    second = transformers.CLIPTextModelWithProjection(transformers.CLIPTextConfig(**SIZES))
    parts |= {"text_encoder_2": second, "tokenizer_2": plain.tokenizer}
    diffusers.StableDiffusionXLPipeline(unet=plain.unet, **parts).save_pretrained(folder / "sdxl")
    sizes = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 2, "in_channels": 4}
    transformer = diffusers.FluxTransformer2DModel(
        attention_head_dim=8, axes_dims_rope=(2, 2, 4), joint_attention_dim=8, **sizes
    )
    parts |= {"text_encoder_2": None, "tokenizer_2": None, "transformer": transformer}
    parts["scheduler"] = diffusers.FlowMatchEulerDiscreteScheduler()
    diffusers.FluxPipeline(**parts).save_pretrained(folder / "flux")
    return folder


@pytest.fixture(autouse=True)
def seeded_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def loaded(folder):
    absent = {"text_encoder_2": None, "tokenizer_2": None} if folder.name == "flux" else {}
    return diffusers.DiffusionPipeline.from_pretrained(folder, **absent)


def weights_of(pipe):
    return {
        f"{part}.{name}": tensor
        for part, model in pipe.components.items()
        if isinstance(model, torch.nn.Module)
        for name, tensor in model.state_dict().items()
    }


def fused(base, *files, weights=None):
    pipe, names = loaded(base), [f"lora{number}" for number in range(len(files))]
    for file, name in zip(files, names, strict=True):
        pipe.load_lora_weights(file, adapter_name=name)
    pipe.set_adapters(names, weights)
    pipe.fuse_lora()
    pipe.unload_lora_weights()
    return weights_of(pipe)


def assert_fuses_as_diffusers(base, out, *files, weights=None):
    merge_into(out / base.name, base, *files, weights=weights)
    found, expected = weights_of(loaded(out / base.name)), fused(base, *files, weights=weights)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)


def factors(model, module, rank=2):
    outputs, inputs, *kernel = model.get_submodule(module).weight.shape
    return torch.randn(rank, inputs, *kernel), torch.randn(outputs, rank, *[1] * len(kernel)) / 8


def kohya(model, prefix, modules, spelling=str):
    """Ranks and alphas differ, but diffusers gives every attention layer the commonest alpha."""
    tensors = {}
    for number, module in enumerate(modules):
        down, up = factors(model, module, 1 + number % 3)
        stem = f"lora_{prefix}_{spelling(module).replace('.', '_')}"
        tensors |= {f"{stem}.lora_down.weight": down, f"{stem}.lora_up.weight": up}
        tensors[f"{stem}.alpha"] = torch.tensor(0.5 if "attn" in module else 1.0 + number)
    return tensors


def saved_kohya(base, file="lora.safetensors"):
    pipe = loaded(base)
    text = kohya(pipe.text_encoder, "te", TEXT, "text_model.{}".format)
    save_file(kohya(pipe.unet, "unet", LDM) | text, file)
    return file


def saved_by_diffusers(base, targets, has_metadata=True, spelling=dict, **options):
    """Into `lora`, as its training scripts do. It gives the pipeline that was trained."""
    pipe, arguments = loaded(base), {}
    for part, modules in targets.items():
        config = peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": modules} | options)
        (model := getattr(pipe, part)).add_adapter(config)
        tensors = peft.get_peft_model_state_dict(trained(model))
        arguments[f"{part}_lora_layers"] = spelling(tensors)
        if has_metadata:
            arguments[f"{part}_lora_adapter_metadata"] = config.to_dict()
    pipe.save_lora_weights("lora", **arguments)
    return pipe


def test_kohya_with_the_names_of_diffusers(bases, tmp_path):
    assert_fuses_as_diffusers(bases / "sd", tmp_path, saved_kohya(bases / "sd"))


def test_kohya_with_the_names_of_sdxl(bases, tmp_path):
    pipe = loaded(bases / "sdxl")
    tensors = kohya(pipe.unet, "unet", LDM, LDM.get)
    tensors |= kohya(pipe.text_encoder, "te1", TEXT, "text_model.{}".format)
    tensors |= kohya(pipe.text_encoder_2, "te2", [f"text_model.{each}" for each in TEXT])
    save_file(tensors, "lora.safetensors")
    assert_fuses_as_diffusers(bases / "sdxl", tmp_path, "lora.safetensors")


@pytest.mark.parametrize(
    "options",
    [
        {"has_metadata": False},
        {"has_metadata": False, "spelling": convert_state_dict_to_diffusers},
        {"use_rslora": True, "rank_pattern": {"to_k": 2}, "alpha_pattern": {"to_q": 1, "fc1": 9}},
    ],
    ids=["bare", "old names", "patterns"],
)
def test_what_diffusers_saves(bases, tmp_path, options):
    more = [] if "spelling" in options else ["conv1", "proj_in"]
    targets = {"unet": ATTENTION + more, "text_encoder": CLIP}
    saved_by_diffusers(bases / "sd", targets, **options)
    assert_fuses_as_diffusers(bases / "sd", tmp_path, "lora")


def test_dora_gives_the_pipeline_that_was_trained(bases, tmp_path):
    # diffusers' loader is no guide here: it does not restore a text encoder's DoRA.
    targets = {"unet": ["to_q", "conv1", "proj_in"], "text_encoder": CLIP}
    pipe = saved_by_diffusers(bases / "sd", targets, False, use_dora=True, lora_alpha=3)
    pipe.fuse_lora()
    pipe.unload_lora_weights()
    merge_into(tmp_path / "out", bases / "sd", "lora")
    torch.testing.assert_close(weights_of(loaded(tmp_path / "out")), weights_of(pipe))


def test_a_transformer_takes_the_place_of_the_unet(bases, tmp_path):
    saved_by_diffusers(bases / "flux", {"transformer": [*ATTENTION, "proj_out"]})
    assert_fuses_as_diffusers(bases / "flux", tmp_path, "lora")


def test_several_files_add_up_by_their_weights(bases, tmp_path):
    saved_by_diffusers(bases / "sd", {"unet": ATTENTION})
    files = saved_kohya(bases / "sd"), "lora"
    assert_fuses_as_diffusers(bases / "sd", tmp_path, *files, weights=[0.7, -0.4])


def test_a_pipeline_in_one_file(bases, path):
    def in_one_file(weights):
        unet = {f"model.diffusion_model.{LDM[n]}.weight": weights[f"unet.{n}.weight"] for n in LDM}
        root = "cond_stage_model.transformer.text_model"
        return unet | {f"{root}.{n}.weight": weights[f"text_encoder.{n}.weight"] for n in TEXT}

    save_file(in_one_file(weights_of(loaded(bases / "sd"))), "sd.safetensors")
    hptio.merge(["sd.safetensors", saved_kohya(bases / "sd")], path, method="lora")
    expected = in_one_file(fused(bases / "sd", "lora.safetensors"))
    torch.testing.assert_close(hptio.load(path, framework="torch"), expected)


def test_a_part_that_has_no_place_must_be_excluded(bases, tmp_path):
    sources = bases / "sd/unet", saved_kohya(bases / "sd")
    with pytest.raises(SchemaError, match="'text_encoder' is adapted too"):
        merge_into(tmp_path / "unet", *sources)
    merge_into(tmp_path / "unet", *sources, exclude="text_encoder")
    found = load_file("unet/diffusion_pytorch_model.safetensors")[f"{QUERY}.weight"]
    torch.testing.assert_close(found, fused(bases / "sd", sources[1])[f"unet.{QUERY}.weight"])


def test_a_part_of_the_pipeline_may_be_left_as_it_is(bases, tmp_path):
    merge_into(tmp_path / "out", bases / "sd", saved_kohya(bases / "sd"), exclude="text_encoder*")
    changed = hptio.diff(bases / "sd", tmp_path / "out").tensors
    assert set(changed) == {f"unet/diffusion_pytorch_model:{name}.weight" for name in LDM}


def test_one_text_encoder_does_not_take_the_factors_of_another(bases, tmp_path):
    model = loaded(bases / "sdxl").text_encoder
    save_file(kohya(model, "te1", TEXT, "text_model.{}".format), "lora.safetensors")
    with pytest.raises(SchemaError, match="'text_encoder' is adapted"):
        merge_into(tmp_path / "out", bases / "sdxl/text_encoder_2", "lora.safetensors")


@pytest.mark.parametrize(
    ("key", "shape", "message"),
    [
        ("lora_unet_conv_in.hada_w1_a", (8, 2), "hada_w1_a' is no part of LoRA"),
        ("lora_unet_conv_in.lora_mid.weight", (1, 1, 3, 3), "lora_mid.weight' is no part of LoRA"),
        ("lora_unet_mid_block_resnets_1_conv2.dora_scale", (8, 1, 1, 1), "not one for each output"),
        # A magnitude for each input, of a layer that has as many outputs.
        ("lora_unet_mid_block_resnets_1_conv2.dora_scale", (1, 16, 1, 1), "one for each output"),
        ("lora_unet_nowhere.lora_up.weight", (8, 2), "the base lacks it"),
        ("lora_unet_time_embedding_linear_1.lora_up.weight", (32, 2), "lacks its factor A"),
        ("lora_te2_text_projection.lora_up.weight", (8, 2), "'text_encoder_2', which the pipeline"),
    ],
)
def test_what_cannot_be_folded_is_named(bases, tmp_path, key, shape, message):
    stem = "lora_unet_mid_block_resnets_1_conv2"
    shapes = {f"{stem}.lora_down.weight": (2, 16, 3, 3), f"{stem}.lora_up.weight": (16, 2, 1, 1)}
    save_file(
        {n: torch.ones(each) for n, each in (shapes | {key: shape}).items()}, "odd.safetensors"
    )
    with pytest.raises((SchemaError, FormatError), match=message):
        merge_into(tmp_path / "out", bases / "sd", "odd.safetensors")
    assert not (tmp_path / "out").exists()
