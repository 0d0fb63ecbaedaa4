"""A packed folder knows its files, and hptio's own writes keep that true."""

import hashlib
import json
import os
import shutil

import pytest

import hptio
from hptio import CorruptError, FormatError, HptioWarning
from tests.cli.test_cli import run
from tests.support.folders import MANIFEST, assert_equal_states, build, snapshot, state

FILES = {
    "model.safetensors": state(),
    "config.json": '{"rope_theta": 10000}',
    "vae/model.safetensors": state(1),
    "tokenizer/vocab.txt": "a",
    "tokenizer/merges.txt": "",
}


@pytest.fixture(params=["in place", "copied"])
def packed(request, tmp_path):
    source = build(tmp_path / "source", FILES)
    hptio.pack(source, dest := source if request.param == "in place" else tmp_path / "packed")
    return dest


def test_it_has_the_digests_of_the_originals(tmp_path):
    source = build(tmp_path, FILES)
    digests = {n: hashlib.sha256((source / n).read_bytes()).hexdigest() for n in FILES}
    hptio.pack(source)
    assert json.loads((source / MANIFEST).read_text()) == {
        "version": 1,
        "packed": {"model.safetensors.hpt": digests["model.safetensors"]},
        "files": {name: digests[name] for name in FILES if "safetensors" not in name},
    }
    assert sorted(source.rglob(MANIFEST)) == [source / MANIFEST, source / "vae" / MANIFEST]


@pytest.mark.parametrize("name", ["model.safetensors.hpt", "vae/model.safetensors.hpt"])
@pytest.mark.parametrize("damage", [None, b"", bytes(9000), "cut"])
def test_a_lost_packed_file_fails_verify_unpack_and_a_copy(packed, tmp_path, name, damage):
    content = (path := packed / name).read_bytes()
    path.unlink() if damage is None else path.write_bytes(
        content[:999] if damage == "cut" else damage
    )
    hptio.pack(packed)  # It does not forget the loss.
    before, result = snapshot(packed), run("verify", packed)
    assert result.exit_code == 1 and name in result.output
    for command, dest in (hptio.unpack, None), (hptio.unpack, "out"), (hptio.pack, "out"):
        with pytest.raises(CorruptError, match=name):
            command(packed, dest and tmp_path / dest)
    assert snapshot(packed) == before and not (tmp_path / "out").exists()


@pytest.mark.parametrize("command", [hptio.pack, hptio.unpack])
def test_force_accepts_a_loss(packed, command):
    (packed / "vae/model.safetensors.hpt").unlink()
    command(packed, force=True)
    assert hptio.verify(packed).tensors == 3


@pytest.mark.parametrize("name", ["config.json", "tokenizer/vocab.txt"])
@pytest.mark.parametrize("word", ["has changed", "is missing"])
def test_verify_fails_on_another_file_until_it_is_packed_again(packed, name, word):
    (packed / name).unlink() if word == "is missing" else (packed / name).write_text("{}")
    with pytest.raises(CorruptError, match=f"'{name}' {word}"):
        hptio.verify(packed)
    with pytest.warns(HptioWarning, match=f"'{name}' {word}"):
        hptio.pack(packed)
    hptio.verify(packed)


def test_verify_fails_on_another_packed_file_of_the_same_name(packed):
    shutil.copy(packed / "vae/model.safetensors.hpt", packed)
    with pytest.raises(CorruptError, match=r"'model\.safetensors\.hpt' has changed"):
        hptio.verify(packed)


def test_folders_may_be_removed_or_moved_and_files_added_or_renamed(packed, tmp_path):
    shutil.rmtree(packed / "tokenizer")
    (packed / "model.safetensors.hpt").rename(packed / "best.safetensors.hpt")
    (packed / "notes.txt").touch()
    for folder in ((packed / "vae").rename(tmp_path / "vae"), packed):
        hptio.verify(folder)
        hptio.unpack(folder)
    assert not list(tmp_path.rglob(MANIFEST))


@pytest.mark.parametrize(
    "write",
    [
        lambda at, new: hptio.save(state(5), at, format="safetensors", max_shard_size=7000),
        lambda at, new: hptio.save(state(5), at / "model.safetensors.hpt"),
        lambda at, new: hptio.convert(new, at, force=True),
        lambda at, new: hptio.merge([new, new], at, force=True),
        lambda at, new: hptio.pack(new, at, force=True),
        lambda at, new: hptio.pack(new / "model.safetensors", at, force=True),
    ],
)
def test_our_own_writes_keep_it_true(packed, tmp_path, write):
    new = {"model.safetensors": state(5), "config.json": "{}", "tokenizer/merges.txt": "new"}
    write(packed, build(tmp_path / "new", new))
    assert_equal_states(hptio.load(packed, framework="torch"), state(5))
    hptio.verify(packed)
    (packed / "tokenizer/vocab.txt").write_text("b")
    with pytest.raises(CorruptError, match="vocab"):
        hptio.verify(packed)


def test_one_file_may_be_unpacked_and_packed_again(packed):
    hptio.unpack(packed / "model.safetensors.hpt")
    hptio.verify(packed)
    hptio.pack(packed / "model.safetensors")
    (packed / "model.safetensors.hpt").unlink()
    with pytest.raises(CorruptError, match="is missing"):
        hptio.verify(packed)


def test_it_is_checked_in_a_store_too(packed):
    import fsspec

    store, url = fsspec.filesystem("memory"), f"memory://{packed.parent.name}"
    store.put(str(packed), url, recursive=True)
    hptio.verify(url)
    store.pipe(f"{url}/config.json", b"{}")
    with pytest.raises(CorruptError, match="has changed"):
        hptio.verify(url)


@pytest.mark.parametrize(
    ("text", "error"),
    [("", CorruptError), ('{"version": 1}', CorruptError), ('{"version": 2}', FormatError)],
)
def test_a_manifest_that_cannot_be_read_stops_verify_and_no_load(packed, text, error):
    (packed / MANIFEST).write_text(text)
    with pytest.raises(error, match=MANIFEST):
        hptio.verify(packed)
    assert_equal_states(hptio.load(packed, framework="torch"), state())


@pytest.mark.parametrize("name", ["optimizer.pt", "last.ckpt", "training_args.bin"])
@pytest.mark.parametrize("size", [0, 5000])
def test_verify_fails_on_a_checkpoint_that_is_cut_off(tmp_path, name, size):
    os.truncate(build(tmp_path, {"model.safetensors": state(), name: state()}) / name, size)
    if size or not name.endswith(".bin"):
        with pytest.raises(CorruptError, match=name):
            hptio.verify(tmp_path)
    else:
        assert hptio.verify(tmp_path).skipped == [name]


def test_diff_reports_a_config_or_a_tokenizer_that_differs(packed, tmp_path):
    other = build(tmp_path / "other", FILES | {"config.json": '{\r\n"rope_theta": 10000}'})
    assert hptio.diff(packed, other).same
    build(other, {"config.json": '{"rope_theta": 500000}', "tokenizer/vocab.txt": "b"})
    values = hptio.diff(packed, other).values
    assert list(values) == ["config.json:rope_theta", "tokenizer/vocab.txt"]
    assert values["config.json:rope_theta"] == (10000, 500000)
    assert run("diff", packed, other).exit_code == 1
