import contextlib
import errno
import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.runtime.files import Recorded, expected, mappings_of, need_disk, noise, noise_file, read, view_of
from weightlib.errors import ReadError
from weightlib.lazy.views import Copy
from weightlib.runtime import linux, reader
from weightlib.runtime.disk import DiskFile
from weightlib.runtime.memory import Scratch

METHODS = ("auto", "pread", "direct", "mapped")
SIZE = (1 << 20) + 123
COLUMNS = {"start": 1001, "shape": (2000, 128), "strides": (512, 1)}
WHOLE = {"start": 1001, "shape": (SIZE - 1001,), "strides": (1,)}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return noise_file(tmp_path_factory.mktemp("reader") / "noise", SIZE)


@pytest.fixture
def disk(tmp_path, monkeypatch):
    for variable in ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(reader, "_FAST_LOAD", 0)
    file, data = noise_file(tmp_path / "noise", SIZE)
    need_disk(file)
    return file, data


@pytest.fixture
def calls(monkeypatch):
    """The names of the reading methods that get tried."""
    seen = set()

    def spy(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: seen.add(name) or original(*args))

    for name in ("read_into", "read_direct", "read_in_place", "mapped"):
        spy(DiskFile, name)
    return seen


def pretend_cold(monkeypatch):
    monkeypatch.setattr(linux, "is_resident", lambda address: False)


@st.composite
def layouts(draw):
    """A shape and descending strides, with gaps, overlaps or neither."""
    shape, strides = [], []
    stride = draw(st.sampled_from([1, 1, 1, 2, 0]))
    for size in draw(st.lists(st.integers(1, 24), max_size=3)):
        shape.insert(0, size)
        strides.insert(0, stride)
        stride = max(stride * size + draw(st.sampled_from([0, 0, 1, 7, 100, -1])), stride)
    return shape, strides


@pytest.mark.parametrize("method", [*METHODS, "network", "remote"])
@settings(max_examples=150)
@given(
    layout=layouts(),
    start=st.integers(0, 9000) | st.none(),
    dtypes=st.sampled_from(
        [
            (torch.uint8, torch.uint8),
            (torch.bfloat16, torch.bfloat16),
            (torch.int64, torch.int64),
            (torch.bfloat16, torch.float32),
            (torch.float32, torch.bfloat16),
        ]
    ),
    transposed=st.booleans(),
    cached=st.booleans(),
    tiny=st.fixed_dictionaries(
        {},
        optional={
            "BUFFER_BYTES": st.just(1000),
            "_TILE": st.sampled_from([300, 1000]),
            "_MAPPED_BYTES": st.just(2000),
            "_REMOTE_REQUEST": st.just(333),
            "_LOCAL_GAP": st.just(8),
            "_REMOTE_GAP": st.just(8),
            "_SHORT_RUN": st.just(1),
            "_RUNS_PER_GATHER": st.just(20),
            "_SMALL_READ": st.just(1),
        },
    ),
)
def test_every_method_gives_the_same_bits(shared, method, layout, start, dtypes, transposed, cached, tiny):
    file, data = shared
    storage = file if method in METHODS else Recorded(data, remote=method == "remote")
    view = view_of(storage, 0, *layout, dtypes[0])
    # With no start, the view ends with the file.
    view = view_of(storage, SIZE - view.span if start is None else start, *layout, dtypes[0])
    target = torch.zeros(view.shape[::-1] if transposed else view.shape, dtype=dtypes[1])
    target = target.permute(list(range(target.ndim))[::-1]) if transposed else target
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader, "_TILE", 1000 if "BUFFER_BYTES" in tiny else reader._TILE)
        for name, value in tiny.items():
            patch.setattr(reader, name, value)
        if not cached:
            pretend_cold(patch)
        read(view, method if method in METHODS else "auto", target)
    assert torch.equal(target, expected(data, view).to(dtypes[1]))


@pytest.mark.parametrize(
    ("method", "cached", "layout", "used"),
    [
        ("auto", True, WHOLE, "read_into"),
        ("auto", False, WHOLE, "read_in_place"),
        ("auto", True, COLUMNS, "mapped"),
        ("auto", False, COLUMNS, "mapped"),
        ("auto", False, {"start": 0, "shape": (8, 4096), "strides": (100_000, 1)}, "read_into"),
        ("auto", True, {"start": 0, "shape": (100_000,), "strides": (2,)}, "read_into"),
        ("pread", False, WHOLE, "read_into"),
        ("pread", True, COLUMNS, "read_into"),
        ("direct", True, COLUMNS, "read_direct"),
        ("mapped", True, WHOLE, "mapped"),
    ],
)
def test_the_choice_of_method(disk, calls, monkeypatch, method, cached, layout, used):
    file, data = disk
    if not cached:
        pretend_cold(monkeypatch)
    view = view_of(file, **layout)
    assert torch.equal(read(view, method)[0], expected(data, view))
    assert calls == {used}


@settings(max_examples=200)
@given(
    start=st.sampled_from([0, 8, 4095, 4096, 4097]) | st.integers(0, 9000) | st.none(),
    address=st.sampled_from([0, 8, 64, 4095]) | st.integers(0, 4095),
    nbytes=st.sampled_from([4096, 8192, 12288]) | st.integers(1, 40_000),
)
def test_a_direct_read_at_any_alignment_fills_its_target_and_nothing_else(shared, start, address, nbytes):
    file, data = shared
    view = view_of(file, SIZE - nbytes if start is None else start, (nbytes,), (1,))
    around = Scratch(64 << 10).bytes
    target = around[4096 + address :][:nbytes]
    read(view, "direct", target)
    assert torch.equal(target, expected(data, view))
    assert around.count_nonzero() == nbytes


def test_an_old_kernel_reads_directly_through_a_buffer(disk, monkeypatch):
    file, data = disk
    monkeypatch.setattr(linux, "DIRECT_READS_SURVIVE_FORK", False)
    target, preadv, pieces = torch.zeros(SIZE - 1001, dtype=torch.uint8), os.preadv, []
    monkeypatch.setattr(os, "preadv", lambda fd, into, at: pieces.append(len(into)) or preadv(fd, into, at))
    read(view_of(file, **WHOLE), "direct", target)
    assert set(pieces) == {1} and torch.equal(target, data[1001:])


def test_a_column_cut_reads_only_its_share(disk):
    view = view_of(disk[0], **COLUMNS)
    assert read(view)[1].bytes_read == view.nbytes


def test_ranks_on_one_host_share_the_page_cache(disk, calls, monkeypatch):
    pretend_cold(monkeypatch)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    read(view_of(disk[0], **WHOLE))
    assert calls == {"read_into"}


def test_a_slow_load_fills_the_page_cache(disk, calls, monkeypatch):
    pretend_cold(monkeypatch)
    monkeypatch.setattr(reader, "_FAST_LOAD", 1e15)
    monkeypatch.setattr(reader, "_TRIAL_SECONDS", 0)
    read(view_of(disk[0], **WHOLE))
    assert calls == {"read_into"}


@pytest.mark.parametrize("method", METHODS)
def test_a_network_filesystem_is_never_mapped_and_gets_many_threads(disk, monkeypatch, method):
    file, data = disk
    monkeypatch.setattr(linux, "is_on_local_filesystem", lambda fd: False)
    monkeypatch.setattr(linux, "map_file", lambda *args: pytest.fail("mapped"))
    view = view_of(file, **COLUMNS)
    found, used = read(view, method)
    assert torch.equal(found, expected(data, view))
    assert used.threads == reader.MAX_THREADS


@pytest.mark.parametrize("refused", ["direct open", "direct read", "mapping", "gather"])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("layout", [WHOLE, COLUMNS])
def test_a_refused_method_falls_back(disk, monkeypatch, refused, method, layout):
    file, data = disk
    real_open = os.open

    def refusing_open(path, flags, *args, **kwargs):
        if flags & os.O_DIRECT and refused == "direct open":
            raise OSError(errno.EINVAL, "Invalid argument")
        # Reading a descriptor that is open for nothing fails too.
        return real_open(path, os.O_PATH if flags & os.O_DIRECT else flags, *args, **kwargs)

    pretend_cold(monkeypatch)
    if refused.startswith("direct"):
        monkeypatch.setattr(os, "open", refusing_open)
    else:
        monkeypatch.setattr(linux, "map_file" if refused == "mapping" else "gather", lambda *args: None)
    view = view_of(file, **layout)
    assert torch.equal(read(view, method)[0], expected(data, view))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("layout", [WHOLE, COLUMNS])
@pytest.mark.parametrize("lost", [1, 500_000])
def test_truncation_in_mid_read_is_an_error_and_leaves_nothing_open(disk, monkeypatch, method, layout, lost):
    file, _ = disk
    view = view_of(file, **layout)
    descriptors = len(os.listdir("/proc/self/fd"))

    def truncate_before(owner, name):
        original = getattr(owner, name)
        size = view.start + view.span - lost
        monkeypatch.setattr(owner, name, lambda *args: os.truncate(file.path, size) or original(*args))

    truncate_before(linux, "gather")
    truncate_before(os, "preadv")
    with pytest.raises(ReadError, match="truncated"):
        read(view, method)
    assert not mappings_of(file)
    assert len(os.listdir("/proc/self/fd")) == descriptors


def test_the_page_cache_is_seen(disk):
    file, _ = disk
    with contextlib.closing(DiskFile(handle := file.open(), file.size)) as opened:
        assert opened.is_cached(0, SIZE)
        # A hole has never been cached, on any filesystem.
        os.truncate(file.path, 0)
        os.truncate(file.path, SIZE)
        assert not opened.is_cached(0, SIZE)
    assert handle.fd == -1


def test_remote_gaps_are_skipped_only_when_large():
    storage = Recorded(noise(9 << 20), remote=True)
    read(view_of(storage, 0, (4, 100), (2 << 20, 1)))
    assert storage.requests == [(n << 21, 100) for n in range(4)]
    storage.requests.clear()
    read(view_of(storage, 0, (4, 100), (1000, 1)))
    assert storage.requests == [(0, 3100)]


def test_a_read_outside_the_held_range_does_not_spoil_the_next():
    data = noise(10_000)
    storage = Recorded(data, remote=True)
    with contextlib.closing(reader.Reader([storage])) as shared, shared.buffering(storage, 100, 1000):
        for start in (200, 5000, 300):
            view, target = view_of(storage, start, (10, 10), (20, 1)), torch.zeros(10, 10, dtype=torch.uint8)
            shared.read(Copy(view, target))
            assert torch.equal(target, expected(data, view))


@pytest.mark.parametrize("method", METHODS)
def test_staging_is_one_buffer_a_thread_however_large_the_read(tmp_path, monkeypatch, method):
    file, data = noise_file(tmp_path / "noise", 12 << 20)
    sizes, scratch = [], reader.Scratch
    monkeypatch.setattr(reader, "Scratch", lambda nbytes: sizes.append(nbytes) or scratch(nbytes))
    view = view_of(file, 2, (3000, 1500), (2000, 1), torch.bfloat16)
    found, _ = read(view, method, torch.zeros(view.shape))
    assert torch.equal(found, expected(data, view).float())
    assert sum(sizes) * reader.MAX_THREADS <= 33 << 20
