"""What the ranks of a `Job` run on their GPUs."""

import torch

import weightlib as wl
from tests.cluster.shares import compare_with_alone, config_for
from tests.gpu import inputs, orderings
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


def sync(group, delta=False, **options):
    """Rank 0 trains on its GPU, and rank 1 serves on its own."""
    options, found = options | {"tp_size": 2, "tp_rank": 1}, []
    with torch.cuda.stream(torch.cuda.Stream(own_gpu(group))):
        trained = {name: tensor.to(own_gpu(group)) for name, tensor in orderings.tensors().items()}
        if group.rank() == 0:
            sender = wl.Sender(trained, group=group, config=orderings.CONFIG, delta=delta)
        else:
            receiver = wl.Receiver(group)
        for step in range(3):
            inputs.keep_busy()
            for tensor in trained.values():
                tensor[-1].fill_(step)
            if group.rank() == 0:
                sender.send()
                continue
            expected = wl.load(wl.open_checkpoint(trained, config=orderings.CONFIG), **options)
            if not step:
                weights = wl.load(receiver, device=own_gpu(group), **options)
            else:
                weights.reload(receiver)
            with torch.cuda.stream(torch.cuda.Stream(own_gpu(group))):
                found.append(({name: tensor.cpu() for name, tensor in weights.items()}, expected))
    # Only now, since the sender would wait for a receiver that had failed.
    for pair in found:
        assert_same(*pair)


def count(group, source, **options):
    """The bytes read and uploaded, and the devices used, by a rank whose current device is not its own."""
    from tests.simcuda.device import state

    with torch.cuda.device(1 - group.rank()):
        state.reset()
        weights = wl.load(source, config_for(group, device=own_gpu(group), **options), group=group)
        return weights.stats.bytes_read, state.uploaded_bytes, state.contexts
