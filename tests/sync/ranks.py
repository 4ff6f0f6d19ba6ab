"""Ranks as threads, each with its own connection on loopback. They start far sooner than processes."""

import socket
from concurrent.futures import ThreadPoolExecutor

import torch

import weightlib as wl


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"tcp://127.0.0.1:{probe.getsockname()[1]}"


class Ranks:
    def __init__(self, size, timeout=60):
        address = free_address()
        self.groups = self.run(
            *[lambda n=n: wl.connect(address, rank=n, world_size=size, timeout=timeout) for n in range(size)]
        )

    @staticmethod
    def outcomes(*calls):
        with ThreadPoolExecutor(len(calls)) as pool:
            futures = [pool.submit(call) for call in calls]
        return [future.exception() or future.result() for future in futures]

    @classmethod
    def run(cls, *calls):
        outcomes = cls.outcomes(*calls)
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome.__cause__ if type(outcome) is wl.WeightlibError and outcome.__cause__ else outcome
        return outcomes


class Sync:
    """A `Sender` for each of `models`, and some `Receiver`s."""

    def __init__(self, models, receivers=1, **options):
        groups = Ranks(len(models) + receivers).groups
        sides = Ranks.run(
            *[lambda n=n: wl.Sender(models[n], group=groups[n], **options) for n in range(len(models))],
            *[lambda group=group: wl.Receiver(group) for group in groups[len(models) :]],
        )
        self.senders, self.receivers = sides[: len(models)], sides[len(models) :]

    def send(self, receive):
        """What `receive(receiver, number)` returns on each receiver."""
        return Ranks.run(*self._calls(receive))[len(self.senders) :]

    def errors(self, receive):
        outcomes = Ranks.outcomes(*self._calls(receive))
        assert all(isinstance(outcome, wl.WeightlibError) for outcome in outcomes), outcomes
        return outcomes

    def _calls(self, receive):
        receiving = [lambda n=n: receive(self.receivers[n], n) for n in range(len(self.receivers))]
        return [*(sender.send for sender in self.senders), *receiving]


def fresh(tensors, config, **options):
    """The reference: a first load of the full state."""
    return wl.load(wl.open_checkpoint({n: t.detach().clone() for n, t in tensors.items()}, config=config), **options)


def nudge(tensors, fraction, seed):
    """Flip the last bit of this part of the elements."""
    generator = torch.Generator().manual_seed(seed)
    for tensor in {id(tensor): tensor for tensor in tensors.values()}.values():
        lowest = tensor.detach().view(torch.uint8)[..., :: tensor.itemsize]
        lowest ^= torch.rand(tensor.shape, generator=generator) < fraction
