import pytest

from tests.checkpoint.files import llama_tensors, write_model
from tests.support.hub_server import running_hub
from weightlib.checkpoint.places import retry


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(retry, "_FIRST_WAIT", 0.001)


@pytest.fixture
def tensors():
    return llama_tensors()


@pytest.fixture
def model(tmp_path, tensors):
    """A clean folder of three shards and their index."""
    return write_model(tmp_path / "model", tensors, shards=3)


@pytest.fixture
def hub(tmp_path):
    with running_hub(tmp_path / "cache") as server:
        yield server
