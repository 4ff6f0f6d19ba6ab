import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

from weightlib import registry

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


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
