"""An overwrite takes effect or fails, whatever the file system's move does over a file."""

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import hptio
from hptio.storage.locating import writable_folder
from tests.support import assert_same, saved, weights
from tests.support.servers import HOST
from tests.support.webhdfs import WebHdfs

OLD, NEW = ({name: weights((9,), seed=seed) for name in "ab"} for seed in (0, 1))


@pytest.fixture
def hdfs(monkeypatch):
    monkeypatch.setenv("no_proxy", HOST)
    with WebHdfs() as server:
        yield server


@pytest.mark.parametrize(("name", "limit"), [("m.safetensors", None), ("m/", None), ("m/", 1)])
def test_saving_again_on_webhdfs(hdfs, name, limit):
    for model in (OLD, NEW):
        hptio.save(model, f"{hdfs.root}/{name}", max_shard_size=limit)
        assert_same(hptio.load(f"{hdfs.root}/{name}"), model)
        assert len(hdfs.files) == (3 if limit else 1)


@pytest.mark.parametrize("stays_down", [False, True])
@pytest.mark.parametrize("after_acting", [False, True])
@pytest.mark.filterwarnings("ignore:the new file is in place")
def test_a_failure_at_any_request_loses_nothing(hdfs, stays_down, after_acting):
    def fails(_):
        return len(hdfs.requests) >= number if stays_down else len(hdfs.requests) == number

    url, old, new = f"{hdfs.root}/m.hpt", saved(OLD), saved(NEW)
    hptio.save(OLD, url)
    hdfs.requests.clear()
    hptio.save(NEW, url)
    count, outcomes = len(hdfs.requests), set()
    if after_acting:
        hdfs.trouble = lambda request: (503, {}) if fails(request) else None
    else:
        hdfs.refuses = fails
    for number in range(1, count + 1):
        hdfs.files, hdfs.times, hdfs.requests = {"/m.hpt": old}, {"/m.hpt": 0}, []
        try:
            hptio.save(NEW, url)
        except OSError as error:
            if "/m.hpt" not in hdfs.files:
                (aside,) = (name for name, data in hdfs.files.items() if data == old)
                assert stays_down and aside in str(error.__notes__), number
            else:
                assert hdfs.files["/m.hpt"] in (old, new), number
        else:
            assert hdfs.files["/m.hpt"] == new, number
        outcomes.add(hdfs.files.get("/m.hpt"))
    assert outcomes >= {old, new}


def test_a_removal_that_does_nothing_is_reported(hdfs):
    hptio.save(OLD, f"{hdfs.root}/m/")
    hdfs.deletes = False
    with pytest.warns(hptio.HptioWarning, match=r"left behind.*\.old"):
        hptio.save(NEW, f"{hdfs.root}/m/")
    with pytest.raises(OSError, match=r"did not remove.*model\.hpt"):
        hptio.save(NEW, f"{hdfs.root}/m/", max_shard_size=1)


def test_a_file_that_appears_just_before_the_move_stays(hdfs):
    hdfs.refuses = lambda operation: operation == "RENAME" and hdfs.files.update({"/m/x": b"other"})
    folder = writable_folder(f"{hdfs.root}/m", None)
    with pytest.raises(FileExistsError), folder.new_file("x", False, replace=False) as sink:
        sink.write(b"ours")
    assert hdfs.files == {"/m/x": b"other"}


class Clockless(MemoryFileSystem):
    """Nothing tells two files of one size apart."""

    protocol, cachable = "clockless", False

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("clockless://"))

    def info(self, path, **options):
        return {key: value for key, value in super().info(path).items() if key != "created"}


class Refusing(Clockless):
    def mv(self, source, target):
        if self.exists(target):
            raise FileExistsError(target)
        super().mv(source, target)


class Skipping(Clockless):
    def cp_file(self, source, target):
        if not self.exists(target):
            super().cp_file(source, target)


@pytest.mark.parametrize("kind", [Clockless, Refusing, Skipping])
def test_a_file_of_the_same_size_and_time(kind, monkeypatch):
    monkeypatch.setattr(Clockless, "store", {})
    fsspec.register_implementation("clockless", kind, clobber=True)
    hptio.save(OLD, url := "clockless://m.safetensors")
    if kind is Skipping:
        with pytest.raises(OSError, match="kept the old file"):
            hptio.save(NEW, url)
    else:
        hptio.save(NEW, url)
    assert_same(hptio.load(url, framework="numpy"), OLD if kind is Skipping else NEW)
    assert list(Clockless.store) == ["/m.safetensors"]


def test_a_copy_that_has_only_begun_does_not_cost_the_new_file(monkeypatch):
    monkeypatch.setattr(Clockless, "store", {})
    fsspec.register_implementation("clockless", Clockless, clobber=True)
    hptio.save(OLD, url := "clockless://m.hpt")
    monkeypatch.setattr(Clockless, "cp_file", lambda fs, source, target: fs.pipe_file(target, b""))
    with pytest.raises(OSError, match="did not finish") as caught:
        hptio.save(NEW, url)
    (kept,) = (name for name, file in Clockless.store.items() if file.getvalue() == saved(NEW))
    assert kept in str(caught.value.__notes__)
