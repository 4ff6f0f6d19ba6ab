"""What the ranks of a `Job` run on their GPUs."""

import torch

import weightlib as wl
from tests.cluster.shares import compare_with_alone, config_for
from tests.gpu import inputs
from tests.support.tiny import assert_same


def own_gpu(group):
    """Under gloo, ranks can share one."""
    return f"cuda:{group.rank() % torch.cuda.device_count()}"


def load_together(group, source, **options):
    with torch.cuda.stream(torch.cuda.Stream(own_gpu(group))):
        return compare_with_alone(group, source, 3001, device=own_gpu(group), **options)


def merge_on_the_cpu(group, source, tensors):
    """The bytes arrive on the device, and are read from there by threads on other streams."""
    config = config_for(group, device=own_gpu(group), lora=inputs.adapter(tensors), compute="cpu")
    with torch.cuda.stream(torch.cuda.Stream(config.device)):
        assert_same(wl.load(source, config, group=group), wl.load(source, config, device="cpu"))


def count(group, source, **options):
    """The bytes read and uploaded, and the devices used, by a rank whose current device is not its own."""
    from tests.simcuda.device import state

    with torch.cuda.device(1 - group.rank()):
        state.reset()
        weights = wl.load(source, config_for(group, device=own_gpu(group), **options), group=group)
        return weights.stats.bytes_read, state.uploaded_bytes, state.contexts
