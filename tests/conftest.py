import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests import simcuda
from tests.support.samples import HAS_FULL_SET, is_absent
from weightlib import registry

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    """Leave out the tests for a device or a sample that is not here. Without a GPU, tests/simcuda runs the former."""
    absent = "real_gpu" if simcuda.is_active() else "simulated" if torch.cuda.is_available() else "gpu"

    def cannot_run(item):
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        needs_samples = item.get_closest_marker("full_samples") and not HAS_FULL_SET
        return item.get_closest_marker(absent) or needs_samples or any(map(is_absent, parameters))

    config.hook.pytest_deselected(items=list(filter(cannot_run, items)))
    items[:] = [item for item in items if not cannot_run(item)]


def _forgetting_classes():
    """The registry keeps a class for good, but one that a test defines must not reach the next."""
    before = dict(registry._classes)
    yield
    for key, kind in list(registry._classes.items()):
        is_local = "<locals>" in kind.__qualname__ or kind.__module__ not in sys.modules.keys() - {"__main__"}
        if is_local and key not in before:
            del registry._classes[key]
            registry._below.clear()


@pytest.fixture(autouse=True)
def forget_classes_of_the_test():
    yield from _forgetting_classes()


@pytest.fixture(autouse=True, scope="module")
def forget_classes_of_the_modules_fixtures():
    yield from _forgetting_classes()
