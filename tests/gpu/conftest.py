import weakref
from types import SimpleNamespace

import pytest

from hptio.gpu import cuda, ring
from tests.support import MIB
from tests.support.emulator import Emulator


class GpuWithMemory(cuda.Gpu):
    """A real GPU with the emulator's `allocate`, `upload` and `download`, on the default stream."""

    def _call(self, name, *arguments):
        with self._in_context():
            return cuda._driver(name, *arguments, 0)

    def allocate(self, size):
        address = int(self._call("cuMemAllocAsync", max(size, 1)))
        memory = cuda.DeviceMemory(address, size)
        weakref.finalize(memory, self._call, "cuMemFreeAsync", address).atexit = False
        return memory

    def upload(self, target, data):
        assert len(data) <= target.size
        # From pageable memory, this returns once the driver has its own copy.
        self._call("cuMemcpyHtoDAsync", target.address, data, len(data))

    def download(self, source):
        data = bytearray(source.size)
        self._call("cuMemcpyDtoHAsync", data, source.address, source.size)
        self._call("cuStreamSynchronize")
        return bytes(data)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def runtime(request):
    return Emulator() if request.param == "emulator" else GpuWithMemory(0)


@pytest.fixture
def gpu(monkeypatch):
    """Makes the CPU pass for an accelerator with a small ring."""
    from tests.support.lazy_link import LazyLink  # It needs torch.

    gpu = SimpleNamespace(links=[], callers_work=[], pinned_bytes=0, most_in_flight=0)
    gpu.launched, gpu.any_thread, gpu.copied_by_core, gpu.status = [], False, 0, 0

    def link(device):
        gpu.links.append(LazyLink(gpu))
        return gpu.links[-1]

    monkeypatch.setitem(ring.STREAM_CLASSES, "cpu", link)
    monkeypatch.setattr(ring, "SLOTS", 3)
    monkeypatch.setattr(ring, "SLOT_BYTES", MIB // 2)
    yield gpu
    assert gpu.links
    assert not any(link.queue for link in gpu.links)
