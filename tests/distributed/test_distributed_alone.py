"""`hptio.distributed` in one process, with no process group."""

import dataclasses
import enum
import os

import pytest
import torch
import torch.distributed.checkpoint as dcp

import hptio
import hptio.distributed as hd
from tests.support.ranks import assert_equal, tensors

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def failure_of(call, *args, **options):
    with pytest.raises(dcp.CheckpointException) as caught:
        call(*args, **options)
    return str(caught.value.failures[0][0])


def test_torchs_planners_and_ours_do_not_mix(tmp_path):
    state, writer = {"a": torch.ones(2), "step": 1}, hd.StorageWriter(tmp_path)
    assert "pickle" in failure_of(dcp.save, state, storage_writer=writer)
    planner = hd.SavePlanner()
    assert "needs storage_w" in failure_of(dcp.save, state, checkpoint_id=tmp_path, planner=planner)
    with pytest.raises(ValueError, match="use_collectives"):
        dcp.save(state, storage_writer=writer, planner=planner, use_collectives=False)
    assert not os.listdir(tmp_path)

    hd.save(state, tmp_path)
    reader = hd.StorageReader(tmp_path)
    assert "LoadPlanner" in failure_of(dcp.load, {"a": torch.ones(2)}, storage_reader=reader)


def test_errors_keep_their_types(tmp_path):
    with pytest.raises(FileNotFoundError):
        hd.load({"a": 1}, tmp_path / "missing")
    with pytest.raises(hptio.FormatError, match="only read from"):
        hd.StorageWriter("hf://org/name")


def test_a_state_that_contains_itself(tmp_path):
    hd.save({"a": 1}, tmp_path)
    state = {"a": []}
    state["a"].append(state)
    for call in (hd.save, hd.load):
        with pytest.raises(hptio.LimitError):
            call(state, tmp_path)


class Phase(enum.Enum):
    WARM = 1
    COOL = 2


@dataclasses.dataclass
class Progress:
    phase: Phase
    seen: torch.Tensor
    history: list


def test_what_the_caller_holds_is_updated_in_place(tmp_path):
    saved = Progress(Phase.COOL, torch.ones(2), [1, 2, 3])
    hd.save({"progress": saved, "log": {"lr": 0.1, "more": (1,)}, "free": {4: {}}}, tmp_path)
    progress, log, free = Progress(Phase.WARM, torch.zeros(2), [0]), {"lr": 0}, {}
    seen = progress.seen
    hd.load({"progress": progress, "log": log, "free": free}, tmp_path)
    assert (progress.phase, progress.history, seen.tolist()) == (Phase.COOL, [1, 2, 3], [1, 1])
    assert (log, free) == ({"lr": 0.1, "more": (1,)}, {4: {}})


def test_one_container_at_two_places_gives_each_its_own_values(tmp_path):
    saved = {"a": [1], "b": [2], "logs": [{"x": 1}, {"y": 2}]}
    hd.save(saved, tmp_path)
    shared = []
    state = {"a": shared, "b": shared, "logs": [{}] * 2}
    hd.load(state, tmp_path)
    assert state == saved


def test_a_cast_that_overflows_is_refused(tmp_path):
    values = torch.tensor([1e30, 0.1])
    hd.save({"a": values, "scalar": values[1]}, tmp_path)
    state = {"a": torch.zeros(2).half(), "scalar": torch.zeros(()).bfloat16()}
    with pytest.raises(hptio.SchemaError, match="--allow overflow"):
        hd.load(state, tmp_path)
    with pytest.warns(hptio.HptioWarning, match="'a' has values that float16 cannot hold"):
        hd.load(state, tmp_path, allow="overflow")
    assert_equal(state, {"a": values.half(), "scalar": values[1].bfloat16()})


def test_a_fresh_optimizer_of_an_unsharded_model_gets_its_state(tmp_path):
    model = torch.nn.Linear(2, 2)
    used, fresh = (torch.optim.Adam(model.parameters()) for _ in range(2))
    model(torch.ones(2)).sum().backward()
    used.step()
    hd.save({"optimizer": used}, tmp_path)
    hd.load({"optimizer": fresh}, tmp_path)
    torch.testing.assert_close(fresh.state_dict()["state"], used.state_dict()["state"])


def test_targets_of_any_layout_and_float_type_from_any_format(tmp_path):
    values = torch.randn(3, 4)
    hptio.save({name: values.clone() for name in "abcd"}, tmp_path / "model.safetensors")
    tied = torch.nn.Parameter(torch.zeros(3, 4))
    state = {"a": torch.zeros(4, 3).T, "b": torch.zeros(3, 4).half(), "c": tied, "d": tied}
    hd.load(state, tmp_path)
    assert_equal(state, {"a": values, "b": values.half(), "c": values, "d": values})


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"absent": 1}, "'absent': is not in the checkpoint"),
        ({"a": torch.zeros(2, dtype=torch.int32)}, "expected a int32 tensor"),
        ({"step": torch.zeros(())}, "found the int 1"),
        (dict.fromkeys("ab", torch.zeros(2)), "'b' is tied to 'a'"),
        ({"model": {"w": torch.nn.PReLU()}}, r"'model\.w\.weight': is not in the checkpoint"),
        ((torch.zeros(2), 0), "'1': cannot be changed where it is"),
    ],
)
def test_a_state_that_does_not_fit(tmp_path, state, message):
    hd.save({"a": torch.ones(2), "b": torch.zeros(2), "step": 1, "model": {"w": {}}}, tmp_path)
    with pytest.raises(hptio.SchemaError, match=message):
        hd.load(state, tmp_path)


def test_tensors_that_no_rank_takes_are_refused(tmp_path):
    hd.save({"model": tensors(), "optimizer": tensors()}, tmp_path)
    state = {"model": tensors(1)}
    del state["model"]["cube"]
    with pytest.raises(hptio.SchemaError, match="--allow drop"):
        hd.load(state, tmp_path)
    with pytest.warns(hptio.HptioWarning, match=r"no rank has: 'model\.cube'$"):
        hd.load(state, tmp_path, allow="drop")
    assert "cube" not in state["model"]


def test_stale_weights_never_win(tmp_path):
    old, new = {"a": torch.zeros(2)}, {"a": torch.ones(2)}
    hptio.save(old, tmp_path)
    with pytest.warns(hptio.HptioWarning, match=r"also holds 'model\.hpt'"):
        hd.save(new, tmp_path)
    for load in (hptio.load, lambda folder: hd.load(dict(old), folder)):
        with pytest.raises(hptio.FormatError, match="several checkpoints"):
            load(tmp_path)
    assert_equal(hptio.load(tmp_path / "ranks.manifest"), new)

    (tmp_path / "model.hpt").unlink()
    for format in ("torch", "hpt"):
        with pytest.raises(hptio.FormatError, match="could take for the new"):
            hptio.save(old, tmp_path, format=format)
    assert_equal(hptio.load(tmp_path), new)


def test_one_ranks_file_does_not_pass_for_the_checkpoint(tmp_path):
    hd.save(tensors(), tmp_path)
    (file,) = tmp_path.glob("rank-*.hpt")
    with pytest.raises(hptio.FormatError, match="name its folder"):
        hptio.load(file)
