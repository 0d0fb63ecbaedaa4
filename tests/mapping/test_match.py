"""What `match` finds, what it says that it could not, and the fingerprints beneath it."""

import io
import json
import math
import tracemalloc
from itertools import pairwise

import einops
import ml_dtypes
import numpy as np
import pytest
from click.testing import CliRunner

import hptio
from hptio.checkpoint.computed import cast_unchecked
from hptio.checkpoint.in_memory import MemoryTensor
from hptio.cli import main
from hptio.commands.match import compare
from hptio.mapping.content import matching
from hptio.relatives.fingerprints import MODULUS, fingerprints, slice_fingerprints
from hptio.runtime.workers import Workers

BF16 = ml_dtypes.bfloat16


@pytest.fixture
def noise():
    generator = np.random.default_rng(0)
    return lambda *shape: generator.standard_normal(shape).astype(np.float32)


def assert_gives(remap, a, b):
    hptio.save(a, file := io.BytesIO())
    found = hptio.load(file.getvalue(), remap=remap)
    assert found.keys() == b.keys()
    for name, tensor in b.items():
        assert found[name].shape == tensor.shape, name
        assert found[name].astype(tensor.dtype).tobytes() == tensor.tobytes(), name


def complete(a, b):
    found = compare(a, b)
    assert (found.unexplained, found.ambiguous) == ({}, {})
    assert_gives(found.remap, a, b)
    return found


def rules(found):
    return json.loads(found.remap.to_json())["rules"]


def fingerprint(array):
    with Workers() as workers:
        return next(iter(fingerprints([MemoryTensor(array, None)], workers).values()))


@pytest.mark.parametrize("dtype", [np.int8, BF16, np.float32, np.float64, np.complex128])
def test_a_fingerprint_ignores_order_and_adds_up(dtype, noise):
    array = (20 * noise(3, 700, 301)).astype(dtype)
    whole = fingerprint(array)
    assert whole == fingerprint(array.transpose(2, 0, 1)[::-1])
    assert whole == (fingerprint(array[:, :9]) + fingerprint(array[:, 9:])) % MODULUS
    with Workers() as workers:
        sums = slice_fingerprints(MemoryTensor(array, None), workers)
    for axis, index in (0, 2), (1, 217), (2, 300):
        assert sums[axis][index] == fingerprint(array.take(index, axis))
    assert whole != fingerprint(np.append(array, np.zeros(1, dtype)))
    array[1, 2, 3] += 1
    assert whole != fingerprint(array)


def test_a_cast_copy_has_the_fingerprint_of_its_original_in_that_dtype(noise):
    array = noise(1000)
    cast = cast_unchecked(MemoryTensor(array, None), hptio.DType.float16)
    with Workers() as workers:
        assert fingerprints([cast], workers)[cast] == fingerprint(array.astype(np.float16))


def test_fingerprints_take_little_memory():
    tensor = MemoryTensor(np.broadcast_to(np.arange(4096, dtype=np.float32), (8192, 4096)), None)
    tracemalloc.start()
    with Workers(2) as workers:
        fingerprints([tensor], workers), slice_fingerprints(tensor, workers)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < tensor.nbytes // 8


def grouped(generator, names):
    """A side of a pattern, with some neighbours in parentheses and some axes of length 1."""
    cuts = [0, *(n for n in range(1, len(names)) if generator.random() < 0.5), len(names)]
    axes = [f"({' '.join(names[a:b])})" for a, b in pairwise(cuts)]
    if generator.random() < 0.2:
        axes.insert(generator.integers(len(axes) + 1), "()")
    return " ".join(axes)


def values(generator, dtype, *shape):
    return (4 * generator.standard_normal(shape)).astype(dtype)


@pytest.mark.parametrize("seed", range(100))
def test_any_rearrangement_is_found(seed):
    generator = np.random.default_rng(seed)
    sizes = {name: int(generator.choice([2, 2, 3, 4, 6])) for name in "abcde"[: 2 + seed % 4]}
    left = grouped(generator, list(sizes))
    right = grouped(generator, list(generator.permutation(list(sizes))))
    flat = values(generator, [BF16, np.int8, np.float32][seed % 3], math.prod(sizes.values()))
    a = einops.rearrange(flat, f"({' '.join(sizes)}) -> {left}", **sizes)
    complete({"a": a}, {"b": einops.rearrange(a, f"{left} -> {right}", **sizes)})


@pytest.mark.parametrize("seed", range(60))
def test_any_stack_of_fused_and_rearranged_parts_is_found_both_ways(seed):
    generator = np.random.default_rng(seed)
    layers, parts, axis = (int(n) for n in generator.integers([1, 1, 0], [4, 4, 2]))
    rows = [8 * int(n) for n in generator.integers(1, 4, parts)]
    turned, stacks = generator.random(parts) < 0.4, seed % 3
    a, fused = {}, []
    for i in range(layers):
        each = []
        for n in range(parts):
            a[f"h.{i}.{'xyz'[n]}"] = part = values(generator, BF16, rows[n], 12)
            if turned[n]:
                part = einops.rearrange(part, "(h two r) d -> (h r two) d", two=2, h=2)
            each.append(part.T if axis else part)
        fused.append(np.concatenate(each, axis))
    b = (
        {"all": np.stack(fused, stacks - 1)}
        if stacks
        else {f"l_{i}": f for i, f in enumerate(fused)}
    )
    assert len(complete(a, b).remap.rules) == 1
    assert not complete(b, a).remap.ignore


def test_rows_of_zeros_at_both_ends_do_not_hide_the_order(noise):
    a = np.pad(noise(60, 16), ((2, 2), (0, 0)))
    complete({"a": a}, {"b": einops.rearrange(a, "(h two r) d -> d (h r two)", two=2, h=4)})


def test_layers_of_experts_stack_twice(noise):
    w = noise(2, 3, 2, 8, 4)
    a = {f"h.{i}.e.{e}.{'gu'[n]}": w[i, e, n] for i, e, n in np.ndindex(2, 3, 2)}
    b = {"w": w.reshape(2, 3, 16, 4)}
    each = {"concat": ["h.{f}.e.{e}.g", "h.{f}.e.{e}.u"], "stack": "e"}
    assert rules(complete(a, b)) == {"w": {"concat": [each], "stack": "f"}}
    complete(b, a)


def test_numbered_parts_of_one_axis_are_a_stack(noise):
    a = {f"e.{e}": noise(4, 6) for e in range(12)}
    found = rules(complete(a, {"w": np.concatenate(list(a.values()), 1)}))
    assert found == {"w": {"name": "e.{e}", "stack": "e", "rearrange": "a b c -> b (a c)"}}


def test_a_stack_of_only_some_layers_names_them(noise):
    a = {f"h.{i}": noise(4, 6) for i in range(4)}
    first, last = np.split(np.stack(list(a.values())), 2)
    assert "stack" not in complete(a, {"first": first, "last": last}).remap.to_json()


def test_parts_that_alternate_or_change_places(noise):
    gate, up, fused = noise(8, 6), noise(8, 6), noise(24, 5)
    q, k, v = np.split(fused, [12, 18])
    a = {"gate": gate, "up": up, "qkv": fused}
    b = {"both": np.stack([gate, up], 1).reshape(16, 6), "kqv": np.concatenate([k, q, v])}
    complete(a, b), complete(b, a)


def test_layers_that_move_keep_their_numbers(noise):
    a = {f"h.{i}.w": noise(3, 3) for i in range(3)}
    b = {"first.w": a["h.0.w"], "rest.1.w": a["h.1.w"], "rest.2.w": a["h.2.w"]}
    assert rules(complete(a, b)) == {"first.w": "h.0.w", "rest.1.w": "h.1.w", "rest.2.w": "h.2.w"}
    b = {f"l.{2 - i}.w": a[f"h.{i}.w"] for i in range(3)}
    assert len(complete(a, b).remap.rules) == 3


@pytest.mark.parametrize("dtype", [np.float16, BF16, np.float64, ml_dtypes.float8_e4m3fn])
def test_casts_are_found_in_both_directions(dtype, noise):
    a = {"q": noise(16, 16) * 0.1, "k": noise(8, 16) * np.logspace(-9, 0, 16, dtype=np.float32)}
    b = {"qk": np.concatenate(list(a.values())).T.astype(dtype)}
    assert complete(a, b).casts == {f"float32 to {np.dtype(dtype)}": 1}
    back = compare(b, a)
    assert back.is_complete
    assert (back.casts if dtype is np.float64 else back.roundings) != {}


def test_bits_count_and_odd_tensors_are_renamed(noise):
    odd = np.array([np.nan, -0.0, np.inf, 1], np.float32)
    packed = hptio.Tensor.frombuffer(bytes(range(12)), hptio.DType.float4_e2m1fn_x2, (4, 6))
    a = {"odd": odd, "none": noise(2, 0), "one": np.array(3.5), "ids": np.arange(9), "fp4": packed}
    b = {f"{name}2": tensor for name, tensor in a.items()} | {"ids2": np.arange(9, dtype=np.int32)}
    assert hptio.match(a, b).rules == {f"{name}2": name for name in a}
    assert compare({"a": odd}, {"b": abs(odd)}).unexplained


def test_one_changed_bit_is_refused(noise):
    a = {"w": noise(32, 32), "v": noise(32, 32)}
    b = {"w2": a["w"].copy(), "v2": a["v"].T}
    b["w2"].view(np.uint32)[20, 7] ^= 1
    with pytest.raises(hptio.SchemaError, match=r"'w2': float32 of shape \(32, 32\); close to 'w'"):
        hptio.match(a, b)
    with pytest.warns(hptio.HptioWarning, match="(?s)'w2'.*unused:\n  'w'"):
        remap = hptio.match(a, b, allow="unmatched")
    assert_gives(remap, a, {"v2": b["v2"]})


def test_what_is_unexplained_is_described(noise):
    a = {"norm": noise(64), "q": noise(8, 8), "rows": noise(40, 8)}
    a["half"] = noise(3, 8).astype(np.float16)
    b = {
        "plus": a["norm"] + 1,
        "scaled": a["q"] / 8,
        "sorted": np.random.default_rng(0).permutation(a["rows"]),
        "zeros": np.zeros(20, np.float32),
        "{x}": a["q"],
        "padded": np.pad(a["rows"], ((0, 3), (0, 0))),
        "mixed": np.concatenate([a["half"], a["q"]]),
    }
    remarks = {name: why.partition("; ")[2] for name, why in compare(a, b).unexplained.items()}
    assert remarks == {
        "plus": "looks like 'norm' + 1, which takes a Map with forward=",
        "scaled": "looks like 0.125 * 'q', which takes a Map with forward=",
        "sorted": "has the values of 'rows', in an order that no Map gives",
        "zeros": "all its elements are equal",
        "{x}": "its name cannot be written in a rule",
        "padded": "its first 40 rows are 'rows', and no Map adds the rest",
        "mixed": "has values of 'half', but its parts differ in dtype, so cast them first",
    }


def test_a_rule_that_fails_the_proof_is_dropped(noise, monkeypatch):
    honest = matching.maps_for

    def wrong(derivations, sizes):
        maps = honest(derivations, sizes)
        return maps | ({"w2": hptio.Map("w")} if "w2" in maps else {})

    monkeypatch.setattr(matching, "maps_for", wrong)
    a = {"w": noise(4, 4), "v": noise(4, 4)}
    found = compare(a, {"w2": a["w"].T, "v2": a["v"]})
    assert (list(found.unexplained), found.remap.rules) == (["w2"], {"v2": "v"})


def test_unused_tensors_and_parts_are_listed_and_ignored(noise):
    a = {f"h.{i}.{name}": noise(16, 4) for i in range(2) for name in ("w", "mask[0]")}
    a["embed"] = noise(50, 4)
    b = {"l.0": a["h.0.w"], "l.1": a["h.1.w"], "words": a["embed"][:47]}
    with pytest.warns(hptio.HptioWarning, match="(?s)and 1 more like it.*partly used:\n  'embed'"):
        remap = hptio.match(a, b)
    assert remap.ignore == ("h.*.mask[[]0]", "embed")
    assert_gives(remap, a, b)
    assert not complete({"embed": a["embed"]}, {"in": a["embed"], "out": b["words"]}).partly_used


def two_norms(noise, first, second):
    a, b = {}, {}
    for i in range(2):
        a[f"h.{i}.attn.w"] = b[f"l.{i}.attention.w"] = noise(4, 4)
        for old, new in ("ln_in", first), ("ln_post", second):
            a[f"h.{i}.{old}.weight"] = np.ones(4, np.float32)
            b[f"l.{i}.{new}.weight"] = np.ones(4, np.float32)
    return a, b


def test_equal_tensors_are_refused_where_the_names_do_not_tell(noise):
    a, b = two_norms(noise, "attention_norm", "ffn_norm")
    with pytest.raises(
        hptio.SchemaError, match=r"(?s)'l.0.ffn_norm.weight' and 1 more.*random values"
    ):
        hptio.match(a, b)
    with pytest.warns(hptio.HptioWarning, match="neither values nor names"):
        assert list(hptio.match(a, b, allow="unmatched").rules) == ["l.{i}.attention.w"]


def test_a_choice_by_name_is_said_aloud(noise):
    a, b = two_norms(noise, "ln_in", "ffn_norm")
    with pytest.warns(hptio.HptioWarning, match="(?s)Chosen by name.*ln_in.*ffn_norm"):
        assert hptio.match(a, b).rules["l.{i}.ffn_norm.weight"] == "h.{i}.ln_post.weight"


def test_another_layer_tells_equal_tensors_apart(noise):
    a, b = two_norms(noise, "x", "y")
    a["h.1.ln_in.weight"] = b["l.1.y.weight"] = noise(4)
    a["h.1.ln_post.weight"] = b["l.1.x.weight"] = noise(4)
    found = complete(a, b)
    assert found.remap.rules["l.{i}.x.weight"] == "h.{i}.ln_post.weight"
    assert list(found.chosen_by_name) == ["l.0.x.weight", "l.0.y.weight"]


def test_a_zero_bias_gets_no_rule_beside_a_reordered_weight(noise):
    a = {"q.weight": noise(16, 4), "q.bias": np.zeros(16, np.float32)}
    turned = einops.rearrange(a["q.weight"], "(h two r) d -> (h r two) d", h=2, two=2)
    assert list(compare(a, {"wq.weight": turned, "wq.bias": a["q.bias"]}).ambiguous) == ["wq.bias"]


def test_a_zero_bias_of_a_fused_layer_is_not_taken_from_another(noise):
    zeros = np.zeros(16, np.float32)
    a = {"q.weight": noise(8, 4), "k.weight": noise(8, 4), "other.bias": zeros}
    b = {"qk.weight": np.concatenate([a["q.weight"], a["k.weight"]]), "qk.bias": zeros}
    assert list(compare(a, b).ambiguous) == ["qk.bias"]


def test_a_symmetric_matrix_does_not_show_whether_it_is_transposed(noise):
    square = noise(5, 5)
    assert complete({"a": square + square.T}, {"b": square + square.T}).chosen_by_name == {
        "b": ["a"]
    }


def test_a_zero_bias_between_others_is_found_in_its_place(noise):
    a, b = {}, {}
    for i in range(2):
        parts = {"q": noise(8), "k": np.zeros(8, np.float32), "v": noise(8)}
        a[f"h.{i}.qkv.bias"] = np.concatenate(list(parts.values()))
        b |= {f"l.{i}.{name}.bias": part for name, part in parts.items()}
    assert list(complete(a, b).chosen_by_name) == ["l.0.k.bias", "l.1.k.bias"]
    assert complete(b, a).remap.rules["h.{i}.qkv.bias"].names()[1] == "l.{i}.k.bias"


def test_equal_experts_are_stacked_by_their_numbers_and_not_in_silence(noise):
    expert = noise(4, 4)
    found = complete({f"e.{e}": expert.copy() for e in range(3)}, {"w": np.stack([expert] * 3)})
    assert found.chosen_by_name == {"w": ["e.{e}"]}


def test_tied_tensors(noise):
    embed = noise(10, 4)
    b = {"output.weight": embed.copy(), "tok_embeddings.weight": embed.copy()}
    assert set(hptio.match({"embed": embed}, b).rules.values()) == {"embed"}
    assert not complete({"embed": embed, "head": embed}, {"embed": embed}).remap.ignore
    with pytest.warns(hptio.HptioWarning, match="Chosen by name"):
        remap = hptio.match({"model.embed_tokens.weight": embed, "lm_head.weight": embed}, b)
    assert remap.rules["output.weight"] == "lm_head.weight"
    assert remap.rules["tok_embeddings.weight"] == "model.embed_tokens.weight"


def test_sizes_come_from_the_right_part_of_the_config(noise, tmp_path):
    a = {"vision.q": noise(40, 3), "text.q": noise(40, 3)}
    b = {f"{n}2": einops.rearrange(t, "(h t r) d -> (h r t) d", h=4, t=2) for n, t in a.items()}
    assert "the size 4 is in no key of the config, so it is fixed" in compare(a, b).doubts
    hptio.save(a, tmp_path / "model.safetensors")
    config = {"eos_token_id": 4, "text_config": {"n_heads": 4}, "vision_config": {"n_heads": 4}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    sizes = [rule.sizes["h"] for rule in compare(tmp_path, b).remap.rules.values()]
    assert sizes == ["vision_config.n_heads", "text_config.n_heads"]


@pytest.fixture
def run(noise, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    a = {f"h.{i}.w": noise(4, 6) for i in range(2)} | {"extra": noise(5)}
    b = {f"l.{i}.k": a[f"h.{i}.w"].T.astype(np.float16) for i in range(2)}
    for name, tensors in {"a.hpt": a, "b.npz": b, "c.npz": b | {"new": noise(7)}}.items():
        hptio.save(tensors, name)
    return lambda *args: CliRunner().invoke(main, args)


def test_the_command_writes_rules_that_convert_takes(run):
    result = run("match", "a.hpt", "b.npz", "-o", "rules.json")
    assert (result.exit_code, result.stdout.splitlines()) == (
        0,
        [
            "In A, and unused:",
            "  'extra'",
            "Cast from float32 to float16: 2 tensors.",
            "Proved 2 of B's 2 tensors bit for bit, with 1 rule.",
        ],
    )
    run("convert", "a.hpt", "new.npz", "--remap", "rules.json", "--dtype", "float16")
    assert not hptio.diff("new.npz", "b.npz")
    assert run("match", "a.hpt", "b.npz").stdout == hptio.Remap.load("rules.json").to_json()
    again = run("match", "a.hpt", "b.npz", "-o", "rules.json")
    assert (again.exit_code, "--force" in again.stderr) == (2, True)


def test_the_command_ignores_nothing_while_rules_are_missing(run):
    result = run("match", "a.hpt", "c.npz", "-o", "rules.json")
    assert (result.exit_code, "'new': float32 of shape (7,)" in result.stdout) == (1, True)
    assert "'extra' is unused" in run("convert", "a.hpt", "new.npz", "--remap", "rules.json").stderr
    result = run("match", "a.hpt", "c.npz", "--allow", "unmatched", "--json")
    found = json.loads(result.stdout)
    assert (result.exit_code, list(found["unexplained"])) == (0, ["new"])
    assert found["remap"]["ignore"] == ["extra"]


#: How a converter may reorder the rows of a projection.
HEAD_ORDERS = {
    "halves to pairs": "(h two r) d -> (h r two) d",
    "pairs to halves": "(h r two) d -> (h two r) d",
    "transposed": "(h two r) d -> d (h r two)",
    "fused by head": "(two h r) d -> (h two r) d",
    "fused by part": "(h two r) d -> (two h r) d",
    "taking turns": "(two h r) d -> (h r two) d",
}


@pytest.mark.parametrize("has_head_dim", [False, True])
@pytest.mark.parametrize("order", HEAD_ORDERS)
def test_rules_for_one_size_are_never_silently_wrong_for_another(
    noise, tmp_path, order, has_head_dim
):
    def pair(heads, kv, size):
        counts = {"q_proj": heads, "k_proj": kv}
        a = {name: noise(count * size, 5) for name, count in counts.items()}
        config = {"num_attention_heads": heads, "num_key_value_heads": kv}
        config |= {"head_dim": size} if has_head_dim else {"hidden_size": heads * size}
        folder = tmp_path / f"{heads}-{kv}-{size}"
        folder.mkdir()
        hptio.save(a, folder / "model.safetensors", durable=False)
        (folder / "config.json").write_text(json.dumps(config))
        pattern = HEAD_ORDERS[order]
        return folder, {n: einops.rearrange(a[n], pattern, h=h, two=2) for n, h in counts.items()}

    # Most rules divide these, so a wrong one seldom fails.
    large, expected = pair(24, 12, 48)
    exact, silent = set(), set()
    heads = [(h, kv) for h in (1, 2, 3, 4, 6) for kv in range(1, h + 1) if h % kv == 0]
    for sizes in [(h, kv, size) for h, kv in heads for size in (2, 4, 6, 8)]:
        found = compare(*pair(*sizes))
        try:
            ported = hptio.load(large, remap=found.remap)
        except hptio.SchemaError:
            continue
        if all(np.array_equal(ported.get(name), each) for name, each in expected.items()):
            exact.add(sizes)
        if not (found.doubts or found.unexplained or found.ambiguous):
            silent.add(sizes)
    assert silent <= exact
    if "two h" not in HEAD_ORDERS[order]:
        assert {(2, 1, 8), (4, 2, 8), (6, 3, 6)} <= exact
        assert {(4, 2, 8), (6, 3, 6)} <= silent
