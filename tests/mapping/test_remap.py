"""Rules, their file, and every door that takes them."""

import json
from dataclasses import dataclass

import equinox as eqx
import jax
import numpy as np
import pytest
import torch
from flax import nnx
from torch.distributed.fsdp import fully_shard

import hptio
import hptio.distributed
from hptio import FormatError, Map, Remap, SchemaError
from tests.support import assert_same, bits, saved, weights
from tests.support.ranks import mesh_of, run


def named(*names, shape=(4, 6)):
    return {name: weights(shape, seed=seed) for seed, name in enumerate(names)}


def problems(call, *args, **options):
    with pytest.raises(SchemaError) as caught:
        call(*args, **options)
    return [line.strip() for line in str(caught.value).splitlines()[1:]]


def folder_with(path, tensors, **config):
    path.mkdir(exist_ok=True)
    hptio.save(tensors, path / "model.safetensors")
    (path / "config.json").write_text(json.dumps(config))
    return path


def test_placeholders_stand_for_one_segment():
    tensors = named("h.0.ln_1.w", "h.10.ln_2.w", "h.0.x.ln_1.w")
    rules = Remap({"norm{n}.{i}": "h.{i}.ln_{n}.w"}, keep_others=True)
    expected = dict(zip(["norm1.0", "norm2.10", "h.0.x.ln_1.w"], tensors.values(), strict=True))
    assert_same(hptio.load(saved(tensors), remap=rules), expected)


def test_a_stack_is_in_numeric_order_and_has_no_gap():
    tensors, rules = named(*(f"e.{n}" for n in range(12))), Remap({"e": Map("e.{n}", stack="n")})
    assert_same(hptio.load(saved(tensors), remap=rules)["e"], np.stack(list(tensors.values())))
    del tensors["e.3"]
    assert problems(hptio.load, saved(tensors), remap=rules)[0].startswith("'e.3' is missing")
    assert len(problems(hptio.load, saved(named("e.0", "e.99999999999")), remap=rules)) < 5


def test_sizes_come_from_the_config(tmp_path):
    qkv = weights((16, 3))
    folder_with(tmp_path, {"qkv": qkv}, heads=4.0, text={"groups": 2})
    split = "heads", "text.groups", "text.groups"
    rules = Remap({name: Map("qkv", split=split, part=n) for n, name in enumerate("qkv")})
    assert_same(list(hptio.load(tmp_path, remap=rules).values()), np.split(qkv, [8, 12]))
    assert "no config.json" in problems(hptio.load, saved({"qkv": qkv}), remap=rules)[0]
    for config, message in ({}, "no key 'heads'"), ({"heads": None}, "found None"):
        folder_with(tmp_path, {"qkv": qkv}, **config)
        assert message in problems(hptio.load, tmp_path, remap=rules)[0]


def test_one_error_lists_everything():
    tensors = named("h.0.q", "h.0.k", "h.1.q", "h.1.key", "fused", "half", "wide", "stray", "mask")
    rules = Remap(
        {
            "l.{i}.qk": Map(concat=["h.{i}.q", "h.{i}.k"]),
            "third": Map("fused", split=(1, 1, 1), part=0),
            "first": Map("half", split=(1, 1), part=0),
            "wid": "wide",
        },
        ignore="mask",
    )
    shapes = {"l.0.qk": (8, 5), "l.1.qk": (8, 6), "third": 1, "first": (2, 6), "wide": (4, 6)}
    target = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    assert problems(hptio.load_into, target, saved(tensors), remap=rules) == [
        "'h.1.k' is missing; the nearest is 'h.1.key'",
        "'third', from 'fused': axis 0 of the shape (4, 6) cannot be split 1:1:1",
        "'h.1.key' is unused",
        "'stray' is unused",
        "'half' is partly unused: nothing takes the element at (2, 0) of its shape (4, 6)",
        "'l.0.qk' has the shape (8, 5) in the target, but (8, 6) from 'h.0.q' and 'h.0.k'",
        "'wide' is in the target, but has no rule; the nearest is 'wid'",
        "'wid' has a rule, but is not in the target; the nearest is 'wide'",
    ]
    assert not any(array.any() for array in target.values())


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"x": Map(concat=["a", "tall"], axis=1)}, "cannot join along axis 1 number 1"),
        ({"x": Map(concat=["a", "half"])}, "which is float16"),
        ({"x": Map(concat=["a", "a"], axis=2)}, "has no axis 2"),
        ({"x": Map(concat=["a", "step"])}, "expected a tensor"),
        ({"x": Map("a", rearrange="a b c -> c b a")}, "expected 3 axes"),
        ({"x": Map("a", rearrange="(a b) c -> a b c")}, "all but one of a, b"),
        ({"x": Map("a", rearrange="(a b) c -> a b c", sizes={"a": 3})}, "4 is not (a b) with a=3"),
        ({"x": Map("a", select=np.s_[2:5])}, "5 lies past the end"),
        ({"tall": "a"}, "'tall' would come both from 'a' and from 'tall'"),
        ({"x.{i}": "b.{i}"}, "'b.{i}' is missing"),
    ],
)
def test_what_does_not_fit_is_named(rules, message):
    tensors = named("a") | {"tall": weights((5, 6)), "half": weights((4, 6), "float16"), "step": 7}
    (line,) = problems(hptio.open, saved(tensors), remap=Remap(rules, keep_others=True))
    assert message in line


@pytest.mark.parametrize(
    "make",
    [
        lambda: Map("a", rearrange="a b -> a"),
        lambda: Map("a", rearrange="a a -> a a"),
        lambda: Map("a", rearrange="(a 2) b -> a 2 b"),
        lambda: Map("a", rearrange="((a b) c) -> a b c"),
        lambda: Map("a", rearrange="a -> a", sizes={"b": 2}),
        lambda: Map("a", split=(1, 0), part=0),
        lambda: Map("a", split=(1, 1), part=2),
        lambda: Map("a", split=(1, 1)),
        lambda: Map("a", axis=1),
        lambda: Map("a", concat=["b"]),
        lambda: Map(concat="ab"),
        lambda: Map("a.{e}", stack="i"),
        lambda: Map("a", backward=abs),
        lambda: Remap({"x": "a.{i}"}),
        lambda: Remap({"x.{i}": "a"}),
        lambda: Remap({"x.{i}": Map("a.{i}", stack="i")}),
        lambda: Remap({"x": Map(config="a")}),
        lambda: Remap({"x": 3}),
        lambda: hptio.load(saved({}), remap={"x": "a"}),
    ],
)
def test_a_wrong_rule_fails_where_it_is_written(make):
    with pytest.raises((TypeError, ValueError)):
        make()


def test_ties_and_plain_values_survive():
    shared = weights((4, 6))
    rules = Remap({"a": Map("x", transpose=True), "b": Map("y", transpose=True), "n": "step"})
    found = hptio.load(saved({"x": shared, "y": shared, "step": 7, "lr": 0.5}), remap=rules)
    assert found["a"] is found["b"] and (found["n"], found["lr"]) == (7, 0.5)


def test_a_function_sees_narrow_floats_as_float32():
    scale = weights(9, "bfloat16")
    found = hptio.load(saved({"w": scale}), remap=Remap({"w": Map("w", forward=lambda w: w + 1)}))
    assert_same(found["w"], scale.astype(np.float32) + 1)


EVERY_KIND = Remap(
    {
        "é.{i}": Map(concat=["a.{i}", Map("b.{i}", split=(1, "n"), part=1, axis=-1)], axis=-1),
        "s": Map("a.{i}", stack="i", rearrange="i (a b) c -> a i b c", sizes={"a": "n"}),
        "t": Map(tensor_name=("no", "b.0"), select=np.s_[None, ::-1, ..., :2], transpose=True),
    },
    ignore=["b.*x"],
    keep_others=True,
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_rules_go_through_json(tmp_path, encoding):
    folder_with(tmp_path, named("a.0", "b.0", "b.x", "other"), n=2)
    EVERY_KIND.save(file := tmp_path / "rules.json")
    file.write_text(file.read_text().replace('"part": 1', '"part": 1.0'), encoding, newline="\r\n")
    found = hptio.load(tmp_path, remap=file)
    assert_same(found, hptio.load(tmp_path, remap=EVERY_KIND))
    assert sorted(found) == ["other", "s", "t", "é.0"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"rules": {"a": "b",}}', "line 1"),
        ('{"a": "b"}', 'with "rules"'),
        ('{"rules": {"a": "b", "a": "c"}}', "'a' is given twice"),
        ('{"rules": {}, "ignored": []}', "'ignored' is not one of"),
        ('{"rules": {}, "version": 2}', "upgrade hptio"),
        ('{"rules": {}, "keep_others": "false"}', "True or False"),
        (
            '{"rules": {"a": {"name": "b", "forward": "os.system"}}}',
            "for 'a', 'forward' is not one of",
        ),
        ('{"rules": {"a": {"name": "b", "select": "print(1)"}}}', "for 'a'"),
        ('{"rules": {"a": {"name": "b", "rearrange": null}}}', "'rearrange' is null"),
        ('{"rules": {"a": ["b"]}}', "expected a name or an object"),
    ],
)
def test_a_wrong_file_says_what_is_wrong(tmp_path, text, message):
    (tmp_path / "rules.json").write_text(text)
    with pytest.raises(FormatError, match=message):
        Remap.load(tmp_path / "rules.json")


def test_a_function_is_never_saved(tmp_path):
    with pytest.raises(SchemaError, match="'x' has a function"):
        Remap({"x": Map(concat=[Map("a", forward=abs)])}).save(tmp_path / "rules.json")
    assert not list(tmp_path.iterdir())


PARTS = {"q": weights((6, 4), "bfloat16"), "k": weights((6, 1), "bfloat16", seed=1)}
FUSED = np.concat(list(PARTS.values()), 1).astype(np.float32)


def fused_as(name, **options):
    return Remap({name: Map(concat=["q", "k"], axis=1, **options)})


@dataclass
class Plain:
    weight: np.ndarray


def test_every_kind_of_model_is_filled():
    source, rules = saved(PARTS, format="safetensors"), fused_as("weight")
    module = torch.nn.Linear(5, 6, bias=False, device="meta")
    hptio.load_into(module, source, remap=rules)
    layer = eqx.nn.Linear(5, 6, use_bias=False, key=jax.random.key(0))
    made = hptio.load(source, layer, remap=rules, dtype="float32")
    hptio.load_into(layer, source, remap=rules)
    dense = nnx.Linear(6, 5, use_bias=False, rngs=nnx.Rngs(0))
    hptio.load_into(dense, source, remap=fused_as("kernel"))
    tree = {"net": [Plain(np.zeros((6, 5), np.float32))]}
    hptio.load_into(tree, source, remap=fused_as("net.0.weight"))
    typed = hptio.load(source, Plain, remap=rules, dtype="float32")
    found = module.weight.detach(), made.weight, layer.weight, dense.kernel[...], typed.weight
    assert {bits(each) for each in (*found, tree["net"][0].weight)} == {bits(FUSED)}


def test_a_lenient_load_reports_what_the_rules_leave_out():
    module = torch.nn.Linear(5, 6)
    result = hptio.load_into(module, saved(PARTS), remap=fused_as("weight"), strict=False)
    assert result.missing_keys == ["bias"] and bits(module.weight.detach()) == bits(FUSED)


def fill_shards(rank, file):
    def sharded():
        with torch.device("meta"):
            layers = torch.nn.Linear(6, 5, bias=False), torch.nn.Linear(5, 1, bias=False)
        return fully_shard(torch.nn.Sequential(*layers), mesh=mesh_of())

    def rules(prefix):
        fused = Map(concat=["q", "k"], axis=1, rearrange="a b -> b a")
        return Remap({f"{prefix}0.weight": fused, f"{prefix}1.weight": "row"})

    with pytest.raises(SchemaError, match="to_empty"):
        hptio.load_into(sharded(), file, remap=rules(""))
    first, second = (sharded().to_empty(device="cpu") for _ in range(2))
    hptio.load_into(first, file, remap=rules(""))
    hptio.distributed.load({"model": second.state_dict()}, file, remap=rules("model."))
    for model in first, second:
        assert bits(model[0].weight.full_tensor().detach()) == bits(FUSED.T)
        assert model(torch.ones(6)).item() == pytest.approx(FUSED.sum())
    with pytest.raises(SchemaError, match=r"no rank has: '1\.weight'"):
        hptio.distributed.load({"0": second[0].state_dict()}, file, remap=rules(""))


def test_each_rank_fills_its_shards(tmp_path):
    hptio.save(PARTS | {"row": np.ones((1, 5), np.float32)}, tmp_path / "model.safetensors")
    run(fill_shards, 2, tmp_path / "model.safetensors")


def fill_hooked_shards(rank):
    def hooked(change):
        module = fully_shard(torch.nn.Linear(6, 4, bias=False), mesh=mesh_of())
        module.register_state_dict_post_hook(
            lambda _, state, *rest: state.update(weight=change(state["weight"]))
        )
        return module

    data = saved({"weight": np.ones((4, 6), np.float32)})
    hptio.load_into(module := hooked(torch.Tensor.detach), data)
    assert module.weight.full_tensor().eq(1).all()
    # The tensors that one module's hook makes are freed before the next makes its own.
    many = {str(n): hooked(torch.Tensor.detach) for n in range(16)}
    hptio.load_into(many, saved({n: {"weight": np.ones((4, 6), np.float32)} for n in many}))
    assert all(each.weight.to_local().eq(1).all() for each in many.values())
    with pytest.raises(SchemaError, match="'weight': it is not a parameter or buffer"):
        hptio.load_into(hooked(torch.Tensor.clone), data)


def test_a_sharded_copy_from_a_state_dict_hook_is_refused():
    run(fill_hooked_shards, 2)


def test_convert_applies_the_rules_to_the_folders_own_model(tmp_path):
    folder_with(tmp_path / "in", {f"module.{name}": array for name, array in PARTS.items()})
    folder_with(tmp_path / "in/head", named("other"))
    rules = fused_as("weight")
    hptio.convert(tmp_path / "in", tmp_path / "out", unwrap=True, remap=rules, dtype="float32")
    assert_same(hptio.load(tmp_path / "out"), {"weight": FUSED})
    assert_same(hptio.load(tmp_path / "out/head"), named("other"))


def test_a_stack_passes_over_ignored_names(tmp_path):
    tensors = named(*(f"h.{i}.{name}" for i in range(3) for name in "ab"))
    like = folder_with(tmp_path / "like", tensors)
    rules = {"a": Map("h.{i}.a", stack="i"), "b.{i}": "h.{i}.b"}
    loaded = hptio.load(like, remap=(remap := Remap(rules, ignore="h.2.*")))
    assert_same(loaded["a"], np.stack([tensors["h.0.a"], tensors["h.1.a"]]))
    hptio.export(loaded, tmp_path / "out", like=like, remap=remap)
    assert not hptio.diff(like, tmp_path / "out")
    for i in (0, 1):
        [line] = problems(hptio.load, like, remap=Remap(rules, ignore=f"h.{i}.*"))
        assert line.startswith(f"'h.{i}.a' is ignored, which leaves a gap in its stack")
    halves = Remap({"a": Map("h.{i}.a", split=(1, 1), part=0, stack="i")}, ignore="h.*")
    assert hptio.load(like, remap=halves)["a"].shape == (3, 2, 6)


def test_stacks_cannot_expand_without_bound():
    def nested(levels):
        rule = Map(concat=[f"h.{{p{n}}}" for n in range(levels)])
        for n in range(levels):
            rule = Map(concat=[rule], stack=f"p{n}")
        return rule

    data = saved(named(*(f"h.{i}" for i in range(10)), shape=(1,)))
    assert hptio.load(data, remap=Remap({"w": nested(3)}))["w"].shape == (10, 10, 10, 3)
    for rules in ({"w": nested(5)}, {f"w{n}": nested(3) for n in range(10)}):
        with pytest.raises(hptio.LimitError, match="steps that stacks expand to"):
            hptio.open(data, remap=Remap(rules))
