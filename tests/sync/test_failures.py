"""Refusals, ranks that die or fall silent, and messages that make no sense."""

import itertools
import multiprocessing
import os
import random
import signal
import socket
from datetime import timedelta
from pathlib import Path

import pytest
import torch

import weightlib as wl
from tests.cluster.job import PRELOADED
from tests.support import tiny
from tests.sync.ranks import Ranks, Sync, free_address, fresh, nudge
from weightlib.sync import answering, deltas, fetching, schedule, sender
from weightlib.sync.link import Link

CONFIG = tiny.llama_config()
OLD, NEW = (tiny.llama_tensors(CONFIG, seed=seed) for seed in (0, 1))
DOWN = "model.layers.1.mlp.down_proj.weight"
SMALL_ROUNDS = 8000


def share(tensors, rank, **options):
    return fresh(tensors, CONFIG, tp_size=2, tp_rank=rank, layout="fused", **options)


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({name: tensor for name, tensor in NEW.items() if name != DOWN}, DOWN),
        (NEW | {DOWN: NEW[DOWN][:, :24]}, DOWN),
        (NEW | {"model.surplus.weight": NEW[DOWN]}, "surplus"),
        (NEW | {DOWN: NEW[DOWN].to("meta")}, "meta"),
    ],
    ids=["missing", "misshapen", "surplus", "without data"],
)
def test_a_refusal_reaches_every_rank_before_any_byte_moves_and_the_group_goes_on(wrong, cause):
    state, live = dict(NEW), [share(OLD, rank) for rank in range(2)]
    sync = Sync([state], 2)
    state.clear()
    state.update(wrong)
    for error in sync.errors(lambda receiver, n: live[n].reload(receiver)):
        assert type(error) is wl.CheckpointError and cause in str(error)
    assert sync.senders[0].bytes_sent == 0
    tiny.assert_same(live[0], share(OLD, 0))
    state.clear()
    state.update(NEW)
    sync.send(lambda receiver, n: live[n].reload(receiver))
    tiny.assert_same(live[1], share(NEW, 1))


def test_one_receivers_bad_option_stops_the_others_before_they_write():
    live, sync = share(OLD, 0), Sync([NEW], 2, config=CONFIG)
    for error in sync.errors(lambda receiver, n: wl.load(receiver, tp_size=3) if n else live.reload(receiver)):
        assert type(error) is wl.SplitError and "rank 2: " in str(error)
    tiny.assert_same(live, share(OLD, 0))


@pytest.mark.parametrize(
    ("models", "kind", "cause"),
    [
        ([NEW, NEW | {DOWN: NEW[DOWN][:16]}], wl.CheckpointError, "pass shards as DTensors"),
        ([NEW, "a path"], wl.ConfigError, "rank 1: Sender takes a module"),
        ([{}], wl.CheckpointError, "hold no tensors"),
    ],
)
def test_senders_are_checked_when_they_are_made(models, kind, cause):
    *sending, last = Ranks(len(models) + 1).groups
    calls = [lambda pair=pair: wl.Sender(*pair) for pair in zip(models, sending, strict=True)]
    for error in Ranks.outcomes(*calls, lambda: wl.Receiver(last)):
        assert type(error) is kind and cause in str(error)


def test_a_group_needs_both_sides():
    for error in Ranks.outcomes(*[lambda group=group: wl.Receiver(group) for group in Ranks(2).groups]):
        assert "no rank of the group is a Sender" in str(error)


def test_an_overflow_in_a_senders_cast_is_named_and_mended(monkeypatch):
    monkeypatch.setattr(schedule, "ROUND_BYTES", SMALL_ROUNDS)
    state, live = NEW | {DOWN: NEW[DOWN] * 1e9}, [share(OLD, rank, dtype="float16") for rank in range(2)]
    sync = Sync([state], 2)
    sent, staged, unstaged = sync.errors(lambda receiver, n: (live[n].reload if n else live[n].stage)(receiver))
    assert all("overflows torch.float16" in str(error) for error in (sent, staged, unstaged))
    assert DOWN in unstaged.stale and not isinstance(staged, wl.StaleWeightsError)
    tiny.assert_same(live[0], share(OLD, 0, dtype="float16"))
    state.update(NEW)
    sync.send(lambda receiver, n: live[n].reload(receiver))
    tiny.assert_same(live[1], share(NEW, 1, dtype="float16"))


def test_a_receiver_is_not_read_outside_a_send():
    (receiver,) = Sync([NEW], config=CONFIG).receivers
    with pytest.raises(wl.ConfigError, match="only while its senders are sending"):
        next(iter(wl.integrations.iter_weights(receiver)))


def stage_of(tensors, number):
    return {name: tensor for name, tensor in tensors.items() if (".0." in name) == bool(number)}


def take_part(address, rank, live):
    """Ranks 0 and 1 send, 2 stages, 3 reloads, and 4 loads."""
    group = wl.connect(address, rank=rank, world_size=5, timeout=60)
    if rank < 2:
        return wl.Sender(stage_of(NEW, rank), group, config=CONFIG, delta=True).send()
    receiver = wl.Receiver(group)
    if rank == 4:
        return wl.load(receiver)
    return live[0].stage(receiver).commit() if rank == 2 else live[1].reload(receiver)


def die_while_taking_part(address, rank, steps):
    """At a meeting, or between the messages of a round."""
    schedule.ROUND_BYTES, count = SMALL_ROUNDS, itertools.count()

    def mortal(method):
        return lambda *args: os.kill(os.getpid(), signal.SIGKILL) if next(count) == steps else method(*args)

    for name in ("gather", "post_send", "post_receive"):
        setattr(Link, name, mortal(getattr(Link, name)))
    take_part(address, rank, None)


@pytest.mark.parametrize("victim", [0, 4], ids=["sender", "receiver"])
@pytest.mark.parametrize("seed", range(3))
def test_a_killed_rank_leaves_nobody_waiting_and_a_new_group_resumes(monkeypatch, victim, seed):
    monkeypatch.setattr(schedule, "ROUND_BYTES", SMALL_ROUNDS)
    live, address = [share(OLD, rank) for rank in range(2)], free_address()
    steps = random.Random(seed + victim).randrange(15 * seed, 15 * seed + 15)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    process = context.Process(target=die_while_taking_part, args=(address, victim, steps), daemon=True)
    process.start()
    survivors = [rank for rank in range(5) if rank != victim]
    calls = [lambda rank=rank: take_part(address, rank, live) for rank in survivors]
    errors = dict(zip(survivors, Ranks.outcomes(*calls), strict=True))
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert all(isinstance(error, wl.ReadError) for error in errors.values()), errors

    assert not isinstance(errors[2], wl.StaleWeightsError)
    tiny.assert_same(live[0], share(OLD, 0))
    stale, old = getattr(errors[3], "stale", ()), share(OLD, 1)
    assert {name for name in old if not torch.equal(live[1][name], old[name])} <= set(stale)
    assert stale or not seed

    address = free_address()
    Ranks.run(*[lambda rank=rank: take_part(address, rank, live) for rank in range(5)])
    for rank in range(2):
        tiny.assert_same(live[rank], share(NEW, rank))


def test_a_silent_sender_is_given_up_at_the_timeout():
    live, sync = share(OLD, 0), Sync([NEW])
    (receiver,) = sync.receivers
    receiver._link._group._get_backend(torch.device("cpu"))._set_default_timeout(timedelta(seconds=0.1))
    with pytest.raises(wl.ReadError, match="within the group's timeout"):
        live.reload(receiver)
    tiny.assert_same(live, share(OLD, 0))


class TestMessagesThatMakeNoSense:
    """As from a rank that runs another version."""

    @pytest.mark.parametrize(
        ("old", "new"),
        [
            (b'"float32"', b'"Tensor"'),
            (b"[0,0]", b"[1,0]"),
            (b"[0,0]", b"[-1,0]"),
            (b"null]", b"[1,1,1]]"),
            (b"{", b""),
        ],
    )
    def test_a_list_of_tensors(self, monkeypatch, old, new):
        def publish(*args, honest=sender.publish):
            catalog, blocks = honest(*args)
            return catalog.replace(old, new, 1), blocks

        monkeypatch.setattr(sender, "publish", publish)
        with pytest.raises(wl.WeightlibError, match="one version of weightlib"):
            Sync([NEW])

    @pytest.mark.parametrize(
        "change",
        [{"block": 10**6}, {"offset": 10**6}, {"offset": -1}, {"strides": (1, 1, 1)}, {"dtype": "int32"}],
        ids=str,
    )
    def test_an_order(self, monkeypatch, change):
        sync, honest = Sync([NEW], config=CONFIG), schedule.Piece
        monkeypatch.setattr(schedule, "Piece", lambda *args: honest(*args)._replace(**change))
        for error in sync.errors(lambda receiver, _: wl.load(receiver)):
            assert "rank 1 sent an order" in str(error)
        assert sync.senders[0].bytes_sent == 0

    def test_a_size(self, monkeypatch):
        def post(self, receiver, header, _, device, honest=answering.Answering._post):
            honest(self, receiver, [header[0], *[1 << 40] * len(header[1:])], [], device)

        sync = Sync([NEW], config=CONFIG)
        monkeypatch.setattr(answering.Answering, "_post", post)
        for error in sync.errors(lambda receiver, _: wl.load(receiver)):
            assert "rank 0 sent a size" in str(error)

    @pytest.mark.parametrize("spoil", [lambda delta: delta[:-1], lambda delta: delta.clone().fill_(255)])
    def test_a_delta(self, monkeypatch, spoil):
        state = {name: tensor.clone() for name, tensor in NEW.items()}
        sync = Sync([state], config=CONFIG, delta=True)
        (weights,) = sync.send(lambda receiver, _: wl.load(receiver))
        nudge(state, 0.02, 0)
        monkeypatch.setattr(fetching, "apply_delta", lambda delta, *rest: deltas.apply_delta(spoil(delta), *rest))
        for error in sync.errors(lambda receiver, _: weights.reload(receiver)):
            assert "rank 0 sent a delta" in str(error)

    def test_a_place_outside_the_target(self):
        delta = torch.tensor([7, 1, 0, 0, 0, 4, 0], dtype=torch.uint8)  # One value, one change, at place 4.
        target = torch.zeros(5, dtype=torch.uint8)
        with pytest.raises(ValueError):
            deltas.apply_delta(delta, torch.uint8, target[:4], "short")
        deltas.apply_delta(delta, torch.uint8, target, "long enough")
        assert target.tolist() == [0, 0, 0, 0, 7]


class TestConnect:
    @staticmethod
    def listening():
        """The addresses of this process's own listening sockets."""
        found = set()
        for link in Path("/proc/self/fd").iterdir():
            if link.is_socket():
                with socket.socket(fileno=os.dup(int(link.name))) as own:
                    if own.family != socket.AF_UNIX and own.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                        found.add(own.getsockname()[:2])
        return found

    @pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="it reads /proc")
    def test_it_listens_only_on_the_address_given_and_leaves_the_default_group_alone(self):
        before, had_default = self.listening(), torch.distributed.is_initialized()
        ranks = Ranks(2)
        assert {host for host, _ in self.listening() - before} == {"127.0.0.1"}
        assert torch.distributed.is_initialized() == had_default and ranks.groups[1].rank() == 1

    @pytest.mark.parametrize(
        "wrong",
        [{"address": "127.0.0.1:1"}, {"address": "tcp://127.0.0.1"}, {"rank": 1}, {"backend": "mpi"}, {"timeout": 0}],
        ids=str,
    )
    def test_bad_arguments(self, wrong):
        with pytest.raises(wl.ConfigError, match=next(iter(wrong))):
            wl.connect(**{"address": free_address(), "rank": 0, "world_size": 1} | wrong)

    def test_a_taken_port_and_ranks_that_never_come(self):
        with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(wl.ReadError, match="a free port"):
            wl.connect(f"tcp://127.0.0.1:{taken.getsockname()[1]}", rank=0, world_size=1)
        with pytest.raises(wl.ReadError, match="within the timeout"):
            wl.connect(free_address(), rank=0, world_size=2, timeout=0.2)
