"""Checkpoints that other libraries spread over several files."""

import io
import pickle
import shutil

import gguf
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import (
    SavePlan,
    TensorWriteData,
    WriteItem,
    WriteItemType,
)

import hptio
from hptio import CorruptError, FormatError, HptioWarning
from tests.support import bits, weights, writers
from tests.support.makers import FIXTURES
from tests.support.tensors import assert_same_state, each

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def as_torch_loads(folder):
    dcp_to_torch_save(folder, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_a_training_state_has_the_tree_that_torch_gives(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(5, 3)).sum().backward()
    optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 7}
    dcp.save(state | {"rows": [torch.ones(2, 3).T, 1.5, torch.ones(0)]}, checkpoint_id=tmp_path)
    found, expected = hptio.load(tmp_path), as_torch_loads(tmp_path)
    assert repr(found) == repr(expected) and found["step"] == 7
    assert_same_state(found["model"], expected["model"])


def save_in_boxes(folder, whole, boxes):
    write_boxes(dcp.FileSystemWriter(folder), whole, boxes)


def write_boxes(writer, whole, boxes):
    """Through one of torch's writers, as one rank for each box would."""
    properties = TensorProperties(whole.dtype)
    chunks, results = [], []
    writer.set_up_storage_writer(True)
    writer.prepare_local_plan(SavePlan([]))
    plans = writer.prepare_global_plan([SavePlan([]) for _ in boxes])
    for plan, box in zip(plans, boxes, strict=True):
        offsets = torch.Size(part.start or 0 for part in box)
        chunks.append(ChunkStorageMetadata(offsets, whole[box].shape))
        data = TensorWriteData(chunks[-1], properties, whole.shape)
        plan.items.append(
            WriteItem(MetadataIndex("w", offsets), WriteItemType.SHARD, tensor_data=data)
        )
        planner = dcp.DefaultSavePlanner()
        planner.resolve_data = lambda item, box=box: whole[box].clone()
        results.append(writer.write_data(plan, planner).wait())
    writer.finish(Metadata({"w": TensorStorageMetadata(properties, whole.shape, chunks)}), results)


S = slice
BOXES = {
    "rows": [(S(0, 400), S(None)), (S(400, 700), S(None)), (S(700, 700), S(None))],
    "columns": [(S(None), S(333, 500)), (S(None), S(0, 333))],
    "no grid": [
        (S(0, 9), S(0, 7)),
        (S(0, 9), S(7, 500)),
        (S(9, 700), S(0, 99)),
        (S(9, 700), S(99, 500)),
    ],
}


@pytest.mark.parametrize("boxes", BOXES.values(), ids=BOXES)
def test_chunks_join_as_torch_joins_them(tmp_path, boxes):
    save_in_boxes(folder := tmp_path / "step", whole := torch.randn(700, 500), boxes)
    hptio.convert(folder, tmp_path / "out.safetensors")
    assert_same_state(
        hptio.load(tmp_path / "out.safetensors", framework="torch"), as_torch_loads(folder)
    )
    with hptio.open(folder) as checkpoint:
        assert checkpoint["w"][5:500:3, 3:400].equal(whole[5:500:3, 3:400])


def test_a_distributed_checkpoint_that_is_not_whole_says_what_is_missing(tmp_path):
    save_in_boxes(tmp_path / "gap", torch.ones(4), [(S(0, 1),), (S(2, 4),)])
    with pytest.raises(CorruptError, match="lacks a part of 'w'"):
        hptio.open(tmp_path / "gap")
    save_in_boxes(folder := tmp_path / "step", torch.ones(4), [(S(0, 2),), (S(2, 4),)])
    with pytest.raises(FormatError, match="name its folder"):
        hptio.open(folder / "__0_0.distcp")
    (folder / "__1_0.distcp").rename(tmp_path / "__1_0.distcp")
    with pytest.raises(CorruptError, match=r"'__1_0\.distcp', which is missing"):
        hptio.open(folder)
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    list(metadata.storage_data.values())[1].relative_path = "../__1_0.distcp"
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(FormatError, match="outside its folder"):
        hptio.open(folder)
    (folder / ".metadata").unlink()
    with pytest.raises(FormatError, match=r"has no \.metadata"):
        hptio.open(folder)


def test_a_zero_checkpoint_that_is_not_whole_says_what_is_missing(tmp_path):
    folder = shutil.copytree(FIXTURES / "zero3" / "global_step1", tmp_path / "step")
    (folder / "zero_pp_rank_0_mp_rank_01_model_states.pt").touch()
    with pytest.raises(FormatError, match=r"mp_rank_01.*ds_to_universal"):
        hptio.open(folder)
    (folder / "zero_pp_rank_0_mp_rank_01_model_states.pt").unlink()
    for kind in "model", "optim":
        next(folder.glob(f"*rank_2_mp_rank_00_{kind}*")).unlink()
        with pytest.raises(CorruptError, match=f"lacks the {kind}_states.pt of rank 2"):
            hptio.open(folder)


def test_a_whole_model_beside_the_ranks_comes_first(tmp_path):
    folder = shutil.copytree(FIXTURES / "zero1", tmp_path / "checkpoint-1")
    hptio.save({"whole": weights(1)}, folder / "model.safetensors")
    assert list(hptio.load(folder)) == ["whole"]


def test_a_model_from_a_subfolder_goes_to_the_file_that_is_named(tmp_path):
    (tmp_path / "global_step1").mkdir()
    written = hptio.convert(FIXTURES / "zero1", tmp_path / "out.hpt")
    assert [path.name for path in tmp_path.rglob("*.hpt")] == written.files == ["out.hpt"]
    assert not hptio.diff(FIXTURES / "zero1", tmp_path / "out.hpt")


@pytest.fixture
def split(tmp_path):
    arrays = {name: weights(8, seed=ord(name)) for name in "abcde"}
    writers.split_gguf(arrays, tmp_path / "model")
    return sorted((tmp_path / "model").iterdir())


def test_any_part_of_a_split_gguf_gives_the_model(split):
    expected = {each.name: each.data for part in split for each in gguf.GGUFReader(part).tensors}
    for src in *split, split[0].parent:
        with hptio.open(src) as checkpoint:
            assert list(checkpoint) == list("abcde") and each(bits, checkpoint) == each(
                bits, expected
            )
            assert checkpoint.metadata == {"general.architecture": "llama"}


def test_parts_of_a_split_gguf_that_are_missing_or_mixed_up(split):
    shutil.copy(split[1], split[2])
    with pytest.raises(CorruptError, match="is not part"):
        hptio.open(split[0])
    split[2].unlink()
    with pytest.raises(FormatError, match=r"lacks the shard .m-00003-of-00003"):
        hptio.open(split[0].parent)
    with pytest.warns(HptioWarning, match="one of 3 parts"), hptio.open(split[0]) as part:
        assert list(part) == ["a", "b"] and split[2].name in str(part.omitted)
