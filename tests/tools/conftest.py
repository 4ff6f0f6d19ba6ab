import pytest

from tests.support.tiny import save_llama


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    for name in ("RANK", "WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def model(tmp_path):
    save_llama(tmp_path / "model", shards=2, attention_bias=True)
    return tmp_path / "model"
