import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests import simcuda
from weightlib import registry

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    """Leave out the tests for a device that this process lacks. Without a GPU, tests/simcuda runs them."""
    absent = "real_gpu" if simcuda.is_active() else "simulated" if torch.cuda.is_available() else "gpu"
    config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(absent)])
    items[:] = [item for item in items if not item.get_closest_marker(absent)]


@pytest.fixture(autouse=True)
def forget_classes_of_the_test():
    """The registry keeps a class for good, but one that a test defines must not reach the next."""
    before = dict(registry._classes)
    yield
    for key, kind in list(registry._classes.items()):
        is_local = "<locals>" in kind.__qualname__ or kind.__module__ not in sys.modules.keys() - {"__main__"}
        if is_local and key not in before:
            del registry._classes[key]
            registry._below.clear()
