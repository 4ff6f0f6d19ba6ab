import gc
import sys
import threading

import pytest
import torch

from weightlib.errors import DeviceError
from weightlib.runtime import linux
from weightlib.runtime.memory import allocate

CPU = torch.device("cpu")
SIZES = [0, 100, 256 << 10, (1 << 20) + 2, 3 << 20, (9 << 20) + 6]
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="huge pages are used on Linux")


@pytest.mark.parametrize("nbytes", SIZES)
def test_a_tensor_is_ordinary_and_has_a_storage_of_its_own_size(nbytes):
    with torch.inference_mode():
        tensor = allocate((1, nbytes // 2), torch.bfloat16, CPU)
    assert tensor.shape == (1, nbytes // 2) and tensor.is_contiguous()
    assert not tensor.is_inference() and tensor._base is None
    assert tensor.untyped_storage().nbytes() == nbytes
    assert tensor.data_ptr() % 64 == 0


def test_freeing_tensors_leaves_their_neighbours_and_their_views_intact():
    tensors = [allocate((nbytes,), torch.uint8, CPU).fill_(n + 1) for n, nbytes in enumerate(SIZES[1:] * 20)]
    kept = {n + 1: tensor[1:] for n, tensor in enumerate(tensors) if n % 2}
    del tensors
    gc.collect()
    assert all(view.min() == value == view.max() for value, view in kept.items())


def test_threads_get_different_memory():
    found = []

    def take():
        found.extend(allocate((1 << 20,), torch.uint8, CPU) for _ in range(100))

    threads = [threading.Thread(target=take) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len({tensor.data_ptr() for tensor in found}) == 400


@on_linux
def test_freeing_one_tensor_returns_its_pages():
    before, tensor, after = (allocate((1 << 20,), torch.uint8, CPU).fill_(1) for _ in range(3))
    address = tensor.data_ptr()
    assert linux.is_resident(address)
    del tensor
    assert not linux.is_resident(address)
    assert linux.is_resident(before.data_ptr()) and linux.is_resident(after.data_ptr())


@on_linux
def test_too_much_memory_is_a_device_error():
    with pytest.raises(DeviceError, match="out of memory on cpu"):
        allocate((1 << 60,), torch.uint8, CPU)
