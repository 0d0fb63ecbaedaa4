"""Azure and Google Cloud Storage, through their real clients and small servers on loopback."""

import fsspec
import numpy as np
import pytest

import hptio
from hptio.storage.locating import writable_folder
from tests.support import MIB, assert_same, saved, weights
from tests.support.clouds import Azure, Gcs
from tests.support.servers import HOST

OLD, NEW = ({name: weights((9,), seed=seed) for name in "ab"} for seed in (0, 1))


@pytest.fixture
def azure(monkeypatch):
    pytest.importorskip("adlfs")
    monkeypatch.setenv("no_proxy", HOST)

    async def no_pause(*arguments):
        pass

    monkeypatch.setattr("azure.storage.blob.aio.ExponentialRetry.sleep", no_pause)
    with Azure() as server:
        yield server


@pytest.fixture
def gcs(monkeypatch):
    monkeypatch.setenv("no_proxy", HOST)
    # The extended class also talks gRPC to a service of its own.
    plain = pytest.importorskip("gcsfs.core").GCSFileSystem
    fsspec.register_implementation("gs", plain, clobber=True)
    with Gcs() as server:
        yield server


@pytest.mark.parametrize("service", ["azure", "gcs"])
@pytest.mark.parametrize(("name", "limit"), [("m.hpt", None), ("m/", None), ("m/", 1)])
def test_saving_again_in_a_folder_named_like_a_glob(request, service, name, limit):
    cloud = request.getfixturevalue(service)
    url = f"{cloud.root}/lr=[1e-3]*/{name}"
    for model in (OLD, NEW):
        hptio.save(model, url, max_shard_size=limit, storage_options=cloud.options)
        assert_same(hptio.load(url, storage_options=cloud.options), model)
        assert len(cloud.files) == (3 if limit else 1)


@pytest.mark.parametrize("service", ["azure", "gcs"])
def test_packing_into_a_bucket_and_back(request, service, tmp_path):
    cloud = request.getfixturevalue(service)
    hptio.save(OLD, tmp_path / "m", format="safetensors", max_shard_size=1)
    hptio.pack(tmp_path / "m", url := f"{cloud.root}/[m]/", storage_options=cloud.options)
    hptio.unpack(url, tmp_path / "back", storage_options=cloud.options)
    before, after = (
        {f.name: f.read_bytes() for f in (tmp_path / n).iterdir()} for n in ("m", "back")
    )
    assert before == after


def test_a_blob_changes_only_once_all_blocks_are_there(azure):
    azure.files["m.hpt"] = old = saved(OLD)
    large = np.arange(18 * MIB, dtype=np.uint8)
    with hptio.Writer("az://box/m.hpt", storage_options=azure.options) as writer:
        writer.add("x", large, "none")
        assert azure.files == {"m.hpt": old}
    assert len(azure.waiting) == 3
    assert_same(hptio.load(azure.files["m.hpt"]), {"x": large})


@pytest.mark.parametrize("size", [4, 9 * MIB])
def test_azure_decides_whether_a_file_is_new(azure, monkeypatch, size):
    monkeypatch.setattr(
        "hptio.storage.remote.backend.Backend.check_absent", lambda store, path: None
    )
    folder, lost = writable_folder("az://box/m", azure.options), []
    azure.trouble = lambda _: azure.files and not lost and (lost.append(1) or "drop")
    with folder.new_file("x", False, replace=False) as sink:
        sink.write(b"a" * size)
    assert lost
    with pytest.raises(FileExistsError), folder.new_file("x", False, replace=False) as sink:
        sink.write(b"a" * (size - 1) + b"b")
    assert azure.files == {"m/x": b"a" * size}


def test_azure_is_not_written_through_a_chain(azure):
    azure.files["m.hpt"] = old = saved(OLD)
    with pytest.raises(OSError, match="without the chain"):
        hptio.save(NEW, "dir://m.hpt::az://box", storage_options={"az": azure.options})
    assert azure.files == {"m.hpt": old}
