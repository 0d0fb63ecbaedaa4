import gc
import tempfile

import pytest

from tests.integrations import models
from tests.support.servers import HOST


@pytest.fixture(autouse=True)
def temporaries(request, tmp_path_factory, monkeypatch):
    """Where mirrors go. Only the tests of real models may reach the real Hub."""
    constants = pytest.importorskip("huggingface_hub.constants")
    if not request.node.get_closest_marker("network"):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        monkeypatch.setenv("no_proxy", HOST)
    monkeypatch.setattr(tempfile, "tempdir", str(folder := tmp_path_factory.mktemp("temporaries")))
    yield folder
    if list(folder.glob("hptio-*")):
        gc.collect()
    assert not list(folder.glob("hptio-*"))


@pytest.fixture(scope="module")
def one_thread():
    """Tiny models train many times slower on several, when the cores are busy."""
    torch = pytest.importorskip("torch")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def saved(factory, make, **options):
    folder = factory.mktemp("plain")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        make(factory.mktemp("scratch")).save_pretrained(str(folder), **options)
    return folder


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    pytest.importorskip("transformers")
    return saved(tmp_path_factory, lambda scratch: models.llama())


@pytest.fixture(scope="session")
def shards(tmp_path_factory):
    pytest.importorskip("transformers")
    return saved(tmp_path_factory, lambda scratch: models.llama(), max_shard_size="40KB")


@pytest.fixture(scope="session")
def pipeline(tmp_path_factory):
    pytest.importorskip("diffusers")
    return saved(tmp_path_factory, models.pipeline)


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    pytest.importorskip("sentence_transformers")
    return saved(tmp_path_factory, models.embedder, create_model_card=False)
