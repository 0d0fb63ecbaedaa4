from unittest import mock

import pytest

from hptio.storage import retries
from tests.support.servers import HOST, WebServer


@pytest.fixture
def pauses(monkeypatch):
    """The pauses between attempts, which are noted instead of made."""
    noted = []
    monkeypatch.setattr(retries, "INTERRUPTED", mock.Mock(wait=noted.append))
    return noted


@pytest.fixture
def web(monkeypatch, pauses):
    monkeypatch.setenv("no_proxy", HOST)
    with WebServer() as server:
        yield server
