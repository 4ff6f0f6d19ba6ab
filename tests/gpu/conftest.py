import gc

import pytest

from tests.gpu import inputs


@pytest.fixture
def small_slots():
    with inputs.small_slots():
        yield


@pytest.fixture
def state():
    """What the simulator counts from here on, and the limits that it imposes until the test ends."""
    from tests.simcuda.device import state

    gc.collect()
    state.reset()
    yield state
    state.reset()
