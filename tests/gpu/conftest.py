from types import SimpleNamespace

import pytest

from hptio.gpu import cuda, ring
from tests.support import MIB
from tests.support.emulator import Emulator


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def runtime(request):
    return Emulator() if request.param == "emulator" else cuda.gpu(0)


@pytest.fixture
def gpu(monkeypatch):
    """Makes the CPU pass for an accelerator with a small ring."""
    from tests.support.lazy_link import LazyLink  # It needs torch.

    gpu = SimpleNamespace(links=[], callers_work=[], pinned_bytes=0, most_in_flight=0)
    gpu.launched, gpu.any_thread, gpu.copied_by_core, gpu.status = [], False, 0, 0

    def link(device):
        gpu.links.append(LazyLink(gpu))
        return gpu.links[-1]

    monkeypatch.setitem(ring.LINKS, "cpu", link)
    monkeypatch.setattr(ring, "SLOTS", 3)
    monkeypatch.setattr(ring, "SLOT_BYTES", MIB // 2)
    yield gpu
    assert gpu.links
    assert not any(link.queue for link in gpu.links)
