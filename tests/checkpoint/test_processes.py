"""A source from any place can be pickled, used after a fork, and interrupted while its server stalls."""

import os
import pickle
import shutil
import signal
import threading
import time

import fsspec
import pytest

import weightlib as wl
from tests.checkpoint.files import SHARD, assert_same, write_model
from tests.support import http_server as faults
from tests.support.s3_server import BUCKET, running_s3
from weightlib import tools
from weightlib.checkpoint.places import ranges
from weightlib.integrations import iter_weights

REMOTE = ["web", "s3", "hub", "hf"]


@pytest.fixture
def place(request, model, tmp_path):
    """A source that holds `model`, and its server."""
    kind = request.param
    if kind in ("hub", "hf"):
        hub = request.getfixturevalue("hub")
        hub.commit("acme/tiny", model)
        yield "hf://" * (kind == "hf") + "acme/tiny", hub
    elif kind in ("web", "s3"):
        with running_s3() if kind == "s3" else faults.WebServer() as server:
            for path in model.iterdir():
                server.put(f"m/{path.name}", path.read_bytes())
            yield f"s3://{BUCKET}/m" if kind == "s3" else f"{server.url}/m", server
    elif kind == "memory":
        fsspec.filesystem("memory").put(str(model), "/pickled/model", recursive=True)
        yield "memory://pickled/model", None
        fsspec.filesystem("memory").rm("/pickled", recursive=True)
    elif kind == "local":
        yield model, None
    else:
        yield f"{kind}://::{shutil.make_archive(str(tmp_path / 'm'), kind, model)}", None


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("place", [*REMOTE, "memory", "zip", "local"], indirect=True)
def test_a_checkpoint_survives_pickling_and_a_fork(place, tensors):
    checkpoint = wl.open_checkpoint(place[0])
    copy = pickle.loads(pickle.dumps(checkpoint))
    if not (child := os.fork()):
        try:
            signal.alarm(30)
            assert_same(wl.load(checkpoint), tensors)
            assert_same(wl.load(place[0]), tensors)
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert_same(wl.load(checkpoint), tensors)
    assert_same(wl.load(copy), tensors)
    assert_same(wl.load(pickle.loads(pickle.dumps(checkpoint))), tensors)


@pytest.fixture
def stall():
    """A fault that presses Ctrl-C and then withholds its reply, until the test is over."""
    pressed, over, replied = threading.Lock(), threading.Event(), threading.Event()

    def fault(request, honest):
        if pressed.acquire(blocking=False):
            fault.press()
        over.wait(20)
        replied.set()
        return faults.Reply(404)

    def interrupts(call):
        try:
            with pytest.raises(KeyboardInterrupt):
                call()
            assert not replied.is_set()
        finally:
            over.set()
            for thread in threading.enumerate():
                if thread.name == "weightlib-request":
                    thread.join()

    fault.interrupts = interrupts
    fault.press = lambda: os.kill(os.getpid(), signal.SIGINT)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield fault
    signal.signal(signal.SIGINT, handler)


@pytest.mark.parametrize("place", REMOTE, indirect=True)
@pytest.mark.parametrize("while_opening", [True, False])
def test_ctrl_c_does_not_wait_for_a_stalled_server(place, stall, while_opening):
    source, server = place
    opened = source if while_opening else wl.open_checkpoint(source)
    server.inject(stall, path=SHARD)
    stall.interrupts(lambda: wl.load(opened))


def test_ctrl_c_while_a_pickles_records_are_located(stall, tensors, tmp_path):
    folder = write_model(tmp_path / "bin", tensors, shards=2, stem="pytorch_model", suffix=".bin")

    def stall_on_a_record(request, honest):
        first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
        return stall(request, honest) if last - first + 1 == 30 else honest(request)

    with faults.WebServer() as server:
        for path in folder.iterdir():
            server.put(path.name, path.read_bytes())
        server.inject(stall_on_a_record, path="-of-")
        stall.interrupts(lambda: wl.open_checkpoint(server.url))


@pytest.mark.parametrize("place", ["web"], indirect=True)
def test_ctrl_c_does_not_wait_for_a_rate_limit(place, stall, monkeypatch):
    plan = wl.plan(place[0])
    place[1].inject(faults.status(429, RateLimit='"resolvers";r=0;t=200'), path=SHARD, times=1)
    sleep = time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: stall(None, None) if seconds > 200 else sleep(seconds))
    stall.interrupts(plan.run)


def test_a_reply_that_comes_after_ctrl_c_is_dropped():
    buffer = bytearray(4)
    filler = ranges.Filler(memoryview(buffer))
    filler.add(b"ab")
    filler.close()
    with pytest.raises(wl.ReadError):
        filler.add(b"cd")
    assert buffer == b"ab\0\0"


@pytest.mark.parametrize("place", ["web"], indirect=True)
@pytest.mark.parametrize("caller", ["iterator", "shard", "verify"])
def test_ctrl_c_in_other_readers(place, stall, tmp_path, caller):
    checkpoint = wl.open_checkpoint(place[0])
    place[1].inject(stall, path=SHARD)
    calls = {
        "iterator": lambda: list(iter_weights(checkpoint)),
        "shard": lambda: tools.shard(checkpoint, tmp_path / "out"),
        "verify": lambda: tools.verify(checkpoint),
    }
    stall.interrupts(calls[caller])


@pytest.mark.parametrize("place", ["web"], indirect=True)
@pytest.mark.parametrize("read", [wl.load, lambda checkpoint: list(iter_weights(checkpoint))], ids=["load", "iterator"])
def test_ctrl_c_that_the_system_hands_to_another_thread(place, stall, read):
    checkpoint = wl.open_checkpoint(place[0])
    stall.press = lambda: signal.raise_signal(signal.SIGINT)
    place[1].inject(stall, path=SHARD)
    stall.interrupts(lambda: read(checkpoint))
