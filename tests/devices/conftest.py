import pytest

from hptio.devices import cuda
from hptio.devices.emulator import Emulator


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def runtime(request):
    if request.param == "emulator":
        return Emulator()
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a GPU")
    return cuda.gpu(0)
