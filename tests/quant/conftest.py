import pytest

from weightlib.quant import quantize
from weightlib.runtime import tasks


@pytest.fixture
def small_tiles(monkeypatch):
    """Even a tiny matrix is then computed in several tasks of several tiles."""
    monkeypatch.setattr(tasks, "TILE_ELEMENTS", 3000)
    monkeypatch.setattr(tasks, "TASK_ELEMENTS", 10000)
    monkeypatch.setattr(quantize, "_SLAB_ELEMENTS", 3000)
