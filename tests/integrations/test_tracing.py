"""Whatever a loader does, tracing it gives what running it on real tensors gives."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.integrations.engines import Engine, assert_traces_exactly, blank
from tests.support.tiny import save
from weightlib import CheckpointError, DeclarationError, ReadError
from weightlib.integrations import load_traced
from weightlib.runtime.executor import Executor

_random = torch.Generator().manual_seed(0)
TENSORS = {
    "a": torch.randn(24, 6, generator=_random),
    "b": torch.randn(24, 6, generator=_random),
    "bytes": torch.randint(0, 100, (24, 6), generator=_random, dtype=torch.uint8),
    "scale": torch.tensor(1.5),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tmp_path_factory.mktemp("tensors"), TENSORS)


@pytest.fixture(params=[contextlib.nullcontext, torch.inference_mode], ids=["plain", "inference"])
def mode(request):
    with request.param():
        yield


def copying(view):
    like = view({name: tensor.clone() for name, tensor in TENSORS.items()})
    return Engine(lambda e, w: e.p.copy_(view(w)), p=blank(*like.shape, dtype=like.dtype))


TRACEABLE = {
    "rows": lambda w: w["a"].narrow(0, 12, 12),
    "columns": lambda w: w["a"].chunk(2, dim=1)[1],
    "transposed": lambda w: w["a"].t()[:3],
    "transposed in place": lambda w: w["a"][:4].t_(),
    "alternating": lambda w: w["a"][1::2],
    "one element": lambda w: w["a"][3, 2],
    "scalar": lambda w: w["scale"].reshape(1),
    "per head": lambda w: w["a"].view(4, 3, 2, 6)[2:, 1],
    "permuted and made contiguous": lambda w: w["a"].view(2, 12, 6)[:, 6:].permute(0, 2, 1).contiguous(),
    "regrouped, then cut": lambda w: w["a"].view(4, 3, 2, 6).transpose(0, 1).reshape(24, 6)[12:16],
    "cloned twice": lambda w: w["a"].t().contiguous()[2:].t().clone()[:5],
    "cast": lambda w: w["a"].to("cpu", torch.bfloat16)[:12],
    "cast twice": lambda w: w["a"].half()[4:].bfloat16().float()[:12],
    "scalar cast twice": lambda w: w["scale"].half().double(),
    "reinterpreted": lambda w: w["bytes"].view(torch.int8)[:12],
    "as a parameter": lambda w: nn.Parameter(w["a"], requires_grad=False).data[:2],
}


@pytest.mark.parametrize("view", TRACEABLE.values(), ids=TRACEABLE)
def test_views_and_clones_are_traced(folder, mode, view):
    report = assert_traces_exactly(copying(view), folder, TENSORS)
    assert (len(report.traced), report.fallbacks, len(report.unread)) == (1, {}, 3)


UNTRACEABLE = {
    "add": lambda w: w["a"][:3] + 1,
    "cat": lambda w: torch.cat([w["a"][:3], w["a"][6:]]),
    "index": lambda w: w["a"][torch.tensor([5, 1])],
    "mul_": lambda w: w["a"].mul_(2)[:3],
    "numpy": lambda w: torch.from_numpy(w["a"].numpy()),
    "tolist": lambda w: torch.tensor(w["a"].tolist()),
    "_local_scalar_dense": lambda w: torch.tensor(w["a"][2, 2].item()),
    "copy_": lambda w: w["a"].flatten()[4:9],
}


@pytest.mark.parametrize(("reason", "view"), UNTRACEABLE.items(), ids=UNTRACEABLE)
def test_the_rest_falls_back_and_is_reported(folder, mode, reason, view):
    report = assert_traces_exactly(copying(view), folder, TENSORS)
    assert report.fallbacks == {"a": reason}
    assert f"1 x a ({reason})" in str(report)


def overlapping(e, w):
    e.p.copy_(w["a"])
    e.p[4:20, 2:].copy_(w["b"][:16, :4])
    e.p[:8].copy_(w["a"][16:])
    e.p[18:, :3].copy_(w["b"][:6, 3:])


def zeroed_between(e, w):
    e.p.copy_(w["a"])
    e.p[10:].zero_()
    e.p[20:].copy_(w["b"][:4])


def read_back(e, w):
    e.p.copy_(w["a"])
    e.p.data.copy_(-torch.exp(e.p))


def read_back_raw(e, w):
    e.p.copy_(w["a"])
    e.p.add_(e.p.tolist()[3][3])


def array_taken_earlier(e, w):
    array = e.p.numpy()
    e.p.copy_(w["a"])
    array *= 2


def branches_on_data(e, w):
    e.p.copy_(w["a"] if w["scale"] > 1 else w["b"])


def branches_on_device(e, w):
    e.p.copy_(w["a"] if w["a"].is_cpu and not w["a"].is_meta else w["b"])


def source_changed_after_copy(e, w):
    e.p[:12].copy_(w["a"][:12])
    view, clone = w["a"][:6], w["a"][:6].clone()
    w["a"].neg_()
    e.p[12:18], e.p[18:] = view, clone


def source_overwritten(e, w):
    w["a"][:3] = w["b"][3:6]
    e.p.copy_(w["a"])


def through_a_buffer(e, w):
    padded = torch.zeros_like(w["a"])
    padded[:10] = w["a"][:10]
    e.p.copy_(padded)


def rounded_twice(e, w):
    e.p.copy_(w["a"].to(torch.bfloat16))


def rounded_then_widened(e, w):
    e.p.copy_(w["a"].half().float())


def bits_as_numbers(e, w):
    e.p.copy_(w["a"].view(torch.int32))


def wider_elements(e, w):
    e.p.copy_(w["bytes"].view(torch.int16).repeat(1, 2))


def broadcast(e, w):
    e.p[:12].copy_(w["a"][0])
    e.p[12:] = w["scale"]


def data_replaced(e, w):
    e.p.data = w["a"].t().contiguous()


def parameter_replaced(e, w):
    e.p = nn.Parameter(w["a"][:3], requires_grad=False)
    e.register_buffer("kept", w["b"].t())


def summed(e, w):
    total = w["bytes"][::2].sum()
    w["bytes"].zero_()
    e.p.copy_(w["a"] + total)
    e.p[0].copy_(w["bytes"].sum())


def indexed_by_a_parameter(e, w):
    e.p.copy_(w["bytes"])
    e.p[0].copy_(w["a"].narrow(0, e.p[2, 2].long() % 24, 1)[0])


def read_back_in_another_thread(e, w):
    e.p.copy_(w["a"])
    with ThreadPoolExecutor(1) as pool:
        pool.submit(e.p.data.neg_).result()


def in_another_thread(e, w):
    e.p.copy_(w["a"])
    thread = threading.Thread(target=lambda: e.p[:12].copy_(w["b"][12:]).add_(e.p[12:]))
    thread.start()
    thread.join()


LOADERS = [
    *(overlapping, zeroed_between, read_back, read_back_raw, array_taken_earlier, branches_on_data),
    *(branches_on_device, source_changed_after_copy, source_overwritten, through_a_buffer, rounded_twice),
    *(rounded_then_widened, bits_as_numbers, wider_elements, broadcast, data_replaced, parameter_replaced),
    *(summed, indexed_by_a_parameter, read_back_in_another_thread, in_another_thread),
]


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("trace", [True, False])
def test_order_aliasing_and_values_are_kept(folder, loader, trace):
    engine = Engine(loader, p=blank(24, 6))
    assert_traces_exactly(engine, folder, TENSORS, trace=trace)
    assert {type(tensor) for tensor in engine.state_dict().values()} == {torch.Tensor}


def test_a_source_in_memory_is_not_changed():
    source = {name: tensor.clone() for name, tensor in TENSORS.items()}
    assert_traces_exactly(Engine(source_changed_after_copy, p=blank(24, 6)), source, TENSORS)
    assert torch.equal(source["a"], TENSORS["a"])


def test_a_tensor_that_outlives_the_load_still_works(folder):
    kept = {}
    load_traced(Engine(lambda _, w: kept.update(w)), folder)
    assert torch.equal(blank(3, 6).copy_(kept["a"][:3]), TENSORS["a"][:3])
    assert torch.equal(kept["b"] * 2, TENSORS["b"] * 2)


def test_data_replaced_where_it_cannot_be_seen_is_refused(folder):
    with earlier_thread() as run, pytest.raises(DeclarationError, match=r"Engine\.p\.data .* trace=False"):
        load_traced(Engine(lambda e, w: run(setattr, e.p, "data", w["a"]), p=blank(24, 6)), folder)


@contextlib.contextmanager
def earlier_thread():
    """Gives a function that makes a call in a thread which is older than the load, and so is not followed."""
    with ThreadPoolExecutor(1) as pool:
        submit = pool.submit
        submit(int).result()
        yield lambda *call: submit(*call).result()


def test_a_thread_that_is_not_followed_still_reads_only_its_part(folder):
    with earlier_thread() as run:
        engine = Engine(lambda e, w: run(lambda: e.p.copy_(w["a"][:3])), p=blank(3, 6))
        assert assert_traces_exactly(engine, folder, TENSORS).bytes_read == engine.p.nbytes


@pytest.mark.parametrize("trace", [True, False])
@pytest.mark.parametrize("pool_is_older", [True, False])
def test_real_tensors_written_by_a_pool_count(folder, trace, pool_is_older):
    with ThreadPoolExecutor(2) as pool:
        if pool_is_older:
            pool.submit(int).result()

        def loader(e, w):
            pool.submit(e.p.data[:48].copy_, torch.cat([w["a"], w["b"]])).result()

        assert_traces_exactly(Engine(loader, p=blank(48, 6)), folder, TENSORS, trace=trace)
        with pytest.raises(CheckpointError, match="only 50% of p"):
            load_traced(Engine(loader, p=blank(96, 6)), folder, trace=trace)
        assert pool.submit(torch._C._len_torch_dispatch_stack).result() == 0
    assert ThreadPoolExecutor.submit.__name__ == "submit" and threading.Thread.start.__name__ == "start"


def test_copies_in_a_pool_are_read_together(folder, monkeypatch):
    def loader(e, w):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda row: e.p[row].copy_(w["a"][23 - row]), range(24)))

    batches, fill = [], Executor.fill
    monkeypatch.setattr(Executor, "fill", lambda e, fills: batches.append(len(fills)) or fill(e, fills))
    assert_traces_exactly(Engine(loader, p=blank(24, 6)), folder, TENSORS)
    assert [size for size in batches if size] == [24]


def test_touching_a_tensor_s_pages_reads_nothing(folder):
    """vLLM does this on integrated GPUs."""

    def loader(e, w):
        flat = w["a"][12:].reshape(-1).view(torch.uint8)
        flat[::64].sum()
        flat[-1:].sum()
        e.p.copy_(w["a"][12:])

    engine = Engine(loader, p=blank(12, 6))
    report = assert_traces_exactly(engine, folder, TENSORS)
    assert not report.fallbacks and report.bytes_read == engine.p.nbytes


@pytest.mark.parametrize("change", [lambda t: t.resize_(3), lambda t: setattr(t, "data", blank(3))])
def test_giving_a_loaded_tensor_other_memory_is_refused(folder, change):
    with pytest.raises(DeclarationError, match=r"tensor a .* trace=False"):
        load_traced(Engine(lambda _, w: change(w["a"])), folder)


@pytest.mark.parametrize(
    "loader",
    [
        lambda e, w: e.p.copy_(w["big"]),
        lambda e, w: (w["big"].max(), e.p.copy_(w["big"])),
        lambda e, w: e.p.copy_(w["big"].half() * 1),
        lambda e, w: e.p.copy_(w["big"].view(torch.uint8).clone().view(torch.float32).half() * 1),
    ],
    ids=["traced", "already read", "cast and read", "an untraceable cast"],
)
def test_a_cast_that_overflows_is_refused(loader):
    engine = Engine(loader, p=blank(2, dtype=torch.float16))
    with pytest.raises(ReadError, match="big: the value 100000 overflows"):
        load_traced(engine, {"big": torch.tensor([1.0, 1e5])})


@st.composite
def chains(draw):
    """A random series of views and copies that applies to a [24, 6] tensor."""
    steps, like = [], torch.empty(24, 6)
    for _ in range(draw(st.integers(1, 6))):
        axis = draw(st.integers(0, like.ndim - 1))
        size = like.shape[axis]
        start = draw(st.integers(0, size - 1))
        cut = slice(start, draw(st.integers(start + 1, size)), draw(st.integers(1, 3)))
        factor = draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0]))
        choices = [
            ("__getitem__", (*[slice(None)] * axis, cut)),
            ("narrow", axis, size - size // factor, size // factor),
            ("unflatten", axis, (factor, -1)),
            ("permute", draw(st.permutations(range(like.ndim)))),
            ("flatten", axis),
            ("contiguous",),
            ("clone",),
            ("to", draw(st.sampled_from([torch.float32, torch.bfloat16, torch.float16]))),
        ]
        steps.append(draw(st.sampled_from(choices)))
        like = apply(steps[-1:], like)
    return steps


def apply(steps, tensor):
    for method, *arguments in steps:
        tensor = getattr(tensor, method)(*arguments)
    return tensor


@settings(max_examples=200)
@given(chains(), st.booleans(), st.booleans())
def test_any_chain_of_views(folder, steps, reversed_axes, widen):
    like = apply(steps, TENSORS["a"])
    order = list(range(like.ndim))[:: -1 if reversed_axes else 1]
    target = blank(*like.permute(order).shape, dtype=torch.float32 if widen else like.dtype)
    engine = Engine(lambda e, w: e.p.permute(order).copy_(apply(steps, w["a"])), p=target)
    assert_traces_exactly(engine, folder, TENSORS)
