import pytest


@pytest.fixture
def like(tmp_path):
    return tmp_path / "like"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
