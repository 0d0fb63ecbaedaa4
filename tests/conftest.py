import os
import sys
import tempfile

import pytest
from hypothesis import HealthCheck, settings

from hptio.runtime import _core

pytest_plugins = ["tests.support.light", "tests.support.windows"] if sys.platform == "win32" else []

# Before anything reads it, and for child processes too: no test sees the user's own tuning, or
# leaves notes on deltas in their state folder.
_cache = tempfile.TemporaryDirectory()
os.environ["HPTIO_CACHE"] = _cache.name
os.environ["XDG_STATE_HOME"] = _cache.name

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def own_state_folder(monkeypatch):
    """No test meets the notes that another has left on the same weights."""
    monkeypatch.setenv("XDG_STATE_HOME", state := tempfile.mkdtemp(dir=_cache.name))
    os.mkdir(os.path.join(state, "hptio"))


@pytest.fixture(params=_core.supported_isas())
def isa(request):
    before = _core.active_isa()
    _core.select_isa(request.param)
    yield request.param
    _core.select_isa(before)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.hpt"
