"""The sets of Keras, Orbax, Megatron and torch's Hugging Face writer, judged by their libraries."""

import json
import os
import shutil

import fsspec
import jax
import numpy as np
import pytest
import safetensors.torch
import tensorstore as ts
import torch
import torch.distributed.checkpoint as dcp
from jax import numpy as jnp
from orbax import checkpoint as ocp
from torch.distributed.checkpoint.filesystem import SerializationFormat

import hptio
from hptio import CorruptError, FormatError, HptioWarning, LimitError
from hptio.safetensors.torch import load_file
from tests.folders.test_sets import BOXES, write_boxes
from tests.support import weights

os.environ["KERAS_BACKEND"] = "numpy"
import keras

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:Sharding info not")


def comparable(tree):
    if isinstance(tree, dict):
        return {key: comparable(value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree)(map(comparable, tree))
    if hasattr(tree, "dtype"):
        return str(tree.dtype), tree.shape, np.asarray(tree).tobytes()
    return type(tree), tree


def assert_loads_as(src, expected, **options):
    assert comparable(hptio.load(src, **options)) == comparable(expected)


def save_slices(folder, whole, boxes, **options):
    write_boxes(
        dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True, **options), whole, boxes
    )
    return sorted(folder.glob("*.safetensors"))


@pytest.mark.parametrize("boxes", BOXES.values(), ids=BOXES)
def test_ranks_slices_join_as_torch_joins_them(tmp_path, boxes):
    save_slices(folder := tmp_path / "step", torch.randn(700, 500), boxes)
    expected = {"w": torch.zeros(700, 500)}
    dcp.load(expected, storage_reader=dcp.HuggingFaceStorageReader(str(folder)))
    assert hptio.load(folder, framework="torch")["w"].equal(expected["w"])
    hptio.pack(folder)
    assert hptio.convert(folder, tmp_path / "out", format="safetensors").files == [
        "model.safetensors"
    ]
    with safetensors.safe_open(tmp_path / "out/model.safetensors", "pt") as file:
        assert file.get_tensor("w").equal(expected["w"]) and file.metadata() == {"format": "pt"}


def test_one_ranks_slices_are_no_model(tmp_path):
    boxes = [(slice(n, n + 2),) for n in (0, 2, 4)]
    first, second, last = save_slices(folder := tmp_path / "step", torch.arange(6.0), boxes)
    for part in first, shutil.copy(last, tmp_path / "renamed.safetensors"):
        with pytest.raises(FormatError, match="name its folder"):
            hptio.convert(part, tmp_path / "out.hpt")
    assert load_file(last)["w"].tolist() == [4, 5]  # As the library gives it.
    second.unlink()
    with pytest.raises(CorruptError, match="lacks a part of 'w'"):
        hptio.open(folder)


def test_a_missing_shard_of_every_rank_is_noticed(tmp_path):
    save_slices(tmp_path, torch.ones(2), [(slice(0, 2),)], fqn_to_index_mapping={"w": 1, "x": 2})
    with pytest.raises(FormatError, match="file 2 of 2"):
        hptio.load(tmp_path)


def test_a_missing_rank_is_noticed_without_a_gap_in_any_tensor(tmp_path):
    (file,) = save_slices(tmp_path, torch.ones(2), [(slice(0, 2),)])
    file.rename(tmp_path / file.name.replace("shard-00001", "shard-00002"))
    with pytest.raises(FormatError, match="no file shard-00001"):
        hptio.load(tmp_path)


def test_a_consolidated_model_stands_for_its_slices(tmp_path):
    folder, boxes = tmp_path / "step", [(slice(0, 2),), (slice(2, 4),)]
    save_slices(folder, torch.arange(4.0), boxes, enable_consolidation=True)
    for _ in "the slices in their subfolder", "and beside the model":
        hptio.convert(folder, tmp_path / "out.hpt", force=True)
        assert hptio.load(tmp_path / "out.hpt")["w"].tolist() == [0, 1, 2, 3]
        shutil.copytree(folder / "sharded", folder, dirs_exist_ok=True)
    (folder / "model.safetensors.index.json").unlink()
    next(folder.glob("model-*")).rename(folder / "ema.safetensors")
    with pytest.raises(FormatError, match="several checkpoints"):
        hptio.open(folder)


def test_torchs_other_serialisation_is_not_called_damage(tmp_path):
    writer = dcp.FileSystemWriter(tmp_path, serialization_format=SerializationFormat.SAFETENSORS)
    dcp.save({"step": 1, "w": torch.ones(4)}, storage_writer=writer)
    with pytest.raises(FormatError, match="another serialisation"):
        hptio.open(tmp_path)


def keras_model(seed):
    keras.utils.set_random_seed(seed)
    layers = keras.layers.Dense(8), keras.layers.BatchNormalization(), keras.layers.Dense(8)
    return keras.Sequential([keras.Input((8,)), *layers])


@pytest.fixture
def shards(tmp_path):
    """Four of them, which cut through layers."""
    (folder := tmp_path / "model").mkdir()
    keras_model(0).save_weights(folder / "m.weights.json", max_shard_size=280 / 2**30)
    return sorted(folder.glob("*.h5"))


def test_keras_shards_load_as_keras_loads_them(shards, tmp_path):
    folder = shards[0].parent
    (model := keras_model(1)).load_weights(index := folder / "m.weights.json")
    layers = zip(("dense", "batch_normalization", "dense_1"), model.layers, strict=True)
    expected = {
        "layers": {
            name: {"vars": {str(n): each for n, each in enumerate(layer.get_weights())}}
            for name, layer in layers
        }
    }
    assert len(shards) == 4
    for src in folder, index, *shards:
        assert_loads_as(src, expected)
    hptio.pack(folder)
    hptio.convert(folder, tmp_path / "out.hpt")
    assert_loads_as(tmp_path / "out.hpt", expected)
    assert hptio.verify(folder).tensors == 8


def test_keras_shards_that_are_missing_or_mixed_up(shards, tmp_path):
    for shard in shards[::3]:
        hptio.pack(alone := shutil.copy(shard, tmp_path))
        shutil.copy(shard, tmp_path)
        for src in alone, f"{alone}.hpt":
            with pytest.raises(FormatError, match="one shard of Keras"):
                hptio.convert(src, tmp_path / "out.hpt")
    keras_model(0).save_weights(by_epoch := tmp_path / "epoch_00007.weights.h5")
    assert hptio.convert(by_epoch, tmp_path / "out.hpt").tensors == 8
    shutil.move(shards[3], shards[0])
    with pytest.raises(CorruptError, match="lacks '/layers/dense/vars'"):
        hptio.open(shards[0].parent)
    (index := shards[0].parent / "m.weights.json").write_text(
        json.dumps({"weight_map": {"/vars": f"../{by_epoch.name}"}})
    )
    with pytest.raises(FormatError, match="outside its folder"):
        hptio.open(index)


def training_state():
    return {
        "params": {"kernel": jnp.asarray(weights((900, 700))), "bias": jnp.ones(3, jnp.bfloat16)},
        "optimizer": ({"count": jnp.int32(3), "mu": np.zeros((40, 9))}, None, {}, []),
        "a/b": np.arange(5),
        "step": 7,
        "rate": 0.5,
        "name": "run",
    }


def save_tree(folder, tree, **options):
    """In chunks that cut both axes."""
    args = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=200_000), tree)
    checkpointer = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options))
    checkpointer.save(folder, args=ocp.args.PyTreeSave(tree, save_args=args))
    return checkpointer.restore(folder)


@pytest.mark.parametrize("options", [{}, {"use_zarr3": True}, {"use_ocdbt": False}], ids=str)
def test_a_tree_loads_as_orbax_restores_it(tmp_path, options):
    expected = save_tree(folder := tmp_path / "tree", training_state(), **options)
    assert_loads_as(folder, expected)
    with hptio.open(folder) as checkpoint:
        kernel = np.asarray(expected["params"]["kernel"])
        assert np.array_equal(checkpoint["params.kernel"][850:3:-7, 5:], kernel[850:3:-7, 5:])
    (folder / "config.json").write_text("{}")
    assert sorted(hptio.convert(folder, tmp_path / "out").files) == ["config.json", "model.hpt"]
    assert_loads_as(tmp_path / "out", expected)
    fsspec.filesystem("memory").put(str(folder), f"/{tmp_path.name}", recursive=True)
    assert_loads_as(f"memory://{tmp_path.name}", expected)


def test_a_managers_steps_load_as_orbax_restores_them(tmp_path):
    state = {"w": weights(9)}
    items = {"state": ocp.args.StandardSave(state), "notes": ocp.args.JsonSave({"epoch": [1]})}
    for name, args in {"one": items["state"], "several": ocp.args.Composite(**items)}.items():
        with ocp.CheckpointManager(tmp_path / "runs" / name) as manager:
            manager.save(5, args=args)
            manager.wait_until_finished()
            restored = manager.restore(5)
        assert_loads_as(tmp_path / "runs" / name / "5", dict(restored.items()))
    written = hptio.convert(tmp_path / "runs", tmp_path / "out").files
    assert [p for p in written if p.endswith(".hpt")] == ["one/5/model.hpt", "several/5/model.hpt"]


def test_no_item_of_a_step_is_lost_and_its_metrics_are_none(tmp_path):
    state, key = {"w": weights(9)}, jax.random.key(3)
    more = {"notes": ocp.args.JsonSave([1]), "key": ocp.args.JaxRandomKeySave(key)}
    read = {"notes": [1], "key": {"jax_random_key": {"checkpoint": jax.random.key_data(key)}}}
    options = ocp.CheckpointManagerOptions(best_fn=lambda metrics: metrics["loss"])
    for name in "", *more:
        extra = {name: more[name]} if name else {}
        with ocp.CheckpointManager(folder := tmp_path / f"run{name}", options=options) as manager:
            args = ocp.args.Composite(default=ocp.args.StandardSave(state), **extra)
            manager.save(5, args=args, metrics={"loss": 0.5})
        hptio.convert(folder / "5", out := tmp_path / f"{name}out.hpt")
        assert_loads_as(out, {"default": state, name: read[name]} if name else state)


def test_a_database_of_many_levels_is_read_whole(tmp_path):
    base = {"driver": "ocdbt", "base": f"{tmp_path.as_uri()}/"}
    base["config"] = {"max_decoded_node_bytes": 300}
    arrays = {f"layer {n}%:w": weights(99, seed=n) for n in range(12)}
    for name, array in arrays.items():
        write_zarr(base | {"path": name}, array, [50])
    assert_loads_as(tmp_path, arrays)


def test_orbax_checkpoints_that_are_not_whole(tmp_path):
    tree = {"w": weights((900, 700)), "narrow": jnp.ones(2, jnp.int4)}
    save_tree(folder := tmp_path / "tree", tree, use_ocdbt=False)
    with pytest.warns(HptioWarning), pytest.raises(FormatError, match="'narrow': an array of int4"):
        hptio.convert(folder, tmp_path / "out.hpt")
    (folder / "w/0.0").write_bytes(b"no zstd")
    with pytest.warns(HptioWarning), pytest.raises(CorruptError, match="'w'"):
        hptio.verify(folder)
    (folder / "w/0.0").unlink()
    with pytest.raises(CorruptError, match="lacks 1 of its chunks"):
        hptio.open(folder)
    shutil.rmtree(folder / "w")
    with pytest.raises(CorruptError, match="lacks the array 'w'"):
        hptio.open(folder)
    with pytest.raises(CorruptError, match="never finished"):
        hptio.open(folder.rename(tmp_path / "5.orbax-checkpoint-tmp"))


def test_a_database_may_name_no_file_outside_its_folder(tmp_path):
    save_tree(folder := tmp_path / "tree", {"w": weights(9999)})
    largest = max(folder.glob("ocdbt.process_0/d/*"), key=os.path.getsize)
    largest.symlink_to(largest.rename(tmp_path / "private"))
    with pytest.raises(FormatError, match="link that leaves its folder"):
        hptio.open(folder)
    # TensorStore writes such a path into a store in memory, though not into one on a disk.
    store = ts.KvStore.open(
        {"driver": "ocdbt", "base": "memory://", "btree_node_data_prefix": "../"}
    )
    store.result()["w/.zarray"] = b"{}"
    (folder / "manifest.ocdbt").write_bytes(store.result().base["manifest.ocdbt"])
    with pytest.raises(FormatError, match="outside its folder"):
        hptio.open(folder)


def test_a_forked_process_gets_an_error_and_is_not_aborted(tmp_path, monkeypatch):
    write_zarr({"driver": "ocdbt", "base": f"{tmp_path.as_uri()}/", "path": "w"}, weights(2), [2])
    hptio.load(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="spawn"):
        patch.setattr(os, "getpid", os.getppid)
        hptio.load(tmp_path)


def write_zarr(store, array, chunks):
    spec = {"driver": "zarr", "kvstore": store, "metadata": {"chunks": chunks}}
    ts.open(spec, create=True, dtype=array.dtype, shape=array.shape).result().write(array).result()


def test_megatrons_folder_of_arrays_is_one_checkpoint(tmp_path):
    folder = tmp_path / "nemo" / "model_weights"
    arrays = {"model.fc.weight": weights((3, 8, 6), "bfloat16"), "model.norm.weight": weights(6)}
    for name, array in arrays.items():
        write_zarr(f"{(folder / name).as_uri()}/", array, [1, 4, 6][-array.ndim :])
    (folder / "metadata.json").write_text('{"sharded_backend": "zarr"}')
    torch.save({}, folder / "common.pt")
    hptio.convert(folder, tmp_path / "out.safetensors")
    assert_loads_as(tmp_path / "out.safetensors", arrays)
    hptio.convert(folder.parent, tmp_path / "out")
    assert_loads_as(tmp_path / "out" / "model_weights", arrays)
    torch.save({"rotary": torch.ones(2)}, folder / "common.pt")
    with pytest.raises(FormatError, match=r"left out:\s+'common\.pt'"):
        hptio.convert(folder, tmp_path / "other.hpt")
    header = folder / "model.norm.weight" / ".zarray"
    header.write_text(json.dumps(json.loads(header.read_text()) | {"chunks": [2**32]}))
    with pytest.raises(LimitError):
        hptio.open(folder)
    for header in folder.glob("*/.zarray"):  # One, and then all.
        header.unlink()
        with pytest.raises(CorruptError, match="without its array's header"):
            hptio.open(folder)
