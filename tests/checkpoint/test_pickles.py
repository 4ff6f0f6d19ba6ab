import argparse
import collections
import os
import pickle
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import weightlib as wl
from tests.checkpoint.files import CONFIG, assert_same, llama_tensors, read_all, refused, write_model
from weightlib.checkpoint import limits, open_checkpoint
from weightlib.errors import CheckpointError

RANK = {"tp_size": 2, "tp_rank": 1, "layout": "fused"}


@pytest.fixture(params=["zip", "pre-zip"])
def save(request):
    return lambda value, path, **options: torch.save(
        value, path, _use_new_zipfile_serialization=request.param == "zip", **options
    )


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.pt"


def _rezip(path, changes=(), **options):
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    records |= {f"{path.stem}/{name}": data for name, data in dict(changes).items()}
    with zipfile.ZipFile(path, "w", **options) as archive:
        for name, data in records.items():
            archive.writestr(name, data)


@pytest.mark.parametrize(
    ("stem", "suffix", "shards"),
    [
        ("pytorch_model", ".bin", 1),
        ("pytorch_model", ".bin", 3),
        ("w", ".pt", 2),
        ("w", ".pth", 1),
        ("last", ".ckpt", 1),
    ],
)
def test_a_rank_reads_the_same_bytes_as_from_safetensors(tmp_path, model, tensors, save, stem, suffix, shards):
    folder = write_model(tmp_path / "pickled", tensors, shards=shards, stem=stem, suffix=suffix, save=save)
    weights, expected = wl.load(folder, **RANK), wl.load(model, **RANK)
    assert_same(weights, expected)
    assert weights.stats.bytes_read == expected.stats.bytes_read < sum(t.nbytes for t in tensors.values())


def test_shared_and_strided_storage(tmp_path, model, tensors, save):
    flat = torch.cat([tensor.t().flatten() for tensor in tensors.values()]).repeat_interleave(2)[1::2]
    parts = flat.split([tensor.numel() for tensor in tensors.values()])
    views = {name: part.view(t.t().shape).t() for (name, t), part in zip(tensors.items(), parts, strict=True)}
    folder = write_model(tmp_path / "pickled", views, suffix=".bin", save=save)
    assert_same(wl.load(folder, **RANK), wl.load(model, **RANK))


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 9)), max_size=3), st.integers(0, 5), st.booleans())
def test_any_view_equals_torchs(tmp_path_factory, axes, offset, zipped):
    path = tmp_path_factory.getbasetemp() / "view.pt"
    view = torch.arange(200.0).as_strided([size for size, _ in axes], [step for _, step in axes], offset)
    torch.save({"view": view}, path, _use_new_zipfile_serialization=zipped)
    assert_same(wl.load(path), {"view": view})
    assert_same(wl.load(path, dtype="float64"), {"view": view.double()})


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_dtypes_parameters_and_protocols(path, save, protocol):
    dtypes = [torch.float64, torch.half, torch.bfloat16, torch.int8, torch.int16, torch.int64, torch.bool]
    dtypes += [torch.complex64, torch.uint16, torch.float8_e4m3fn, torch.float8_e5m2]
    tensors = collections.OrderedDict((str(dtype), torch.arange(6.0).to(dtype)[1:]) for dtype in dtypes)
    tensors |= {"parameter": torch.nn.Parameter(torch.randn(2)), "marked": torch.randn(2), "none": torch.ones(0)}
    tensors["parameter"].shard = tensors["marked"].shard = 3
    save(tensors, path, pickle_protocol=protocol)
    assert_same(read_all(open_checkpoint(path)), tensors)


@pytest.mark.parametrize("keys", [["state_dict"], ["model"], ["module"], ["model", "state_dict"], ["my_network"]])
def test_training_state_is_not_read(tmp_path, tensors, save, keys):
    parameter = torch.nn.Parameter(torch.randn(100_000))
    optimizer = torch.optim.SGD([parameter], momentum=0.9)
    optimizer.state[parameter]["momentum_buffer"] = parameter.detach()
    state = tensors
    for key in reversed(keys):
        state = {key: state}
    state |= {
        "optimizer_states": [optimizer.state_dict()],
        "optimizer": optimizer.state_dict(),
        "callbacks": {"ModelCheckpoint": {"best_model_score": torch.tensor(0.5), "dirpath": tmp_path}},
        "hyper_parameters": argparse.Namespace(lr=np.float64(0.1), layers={1, 2}),
        "rng": np.random.RandomState(0).get_state(),
        "version": torch.__version__,
    }
    save(state, tmp_path / "last.ckpt")
    weights = wl.load(open_checkpoint(tmp_path, config=CONFIG))
    assert_same(weights, tensors)
    assert weights.stats.bytes_read == sum(tensor.nbytes for tensor in tensors.values())


def test_a_training_loops_own_tensors_are_not_weights(path):
    progress = {"val_loss": torch.tensor(0.5), "rng_state": torch.get_rng_state(), "epochs": range(3)}
    torch.save({"net": ONE} | progress, path)
    assert_same(wl.load(path), ONE)
    torch.save({"net": ONE, "logit_scale": torch.tensor(0.5)} | progress, path)
    with refused("nested tensors under 'net'"):
        wl.plan(path)


def test_a_lightning_module_that_wraps_the_model(tmp_path, model, tensors):
    torch.save({"state_dict": {f"model.{name}": t for name, t in tensors.items()}}, tmp_path / "last.ckpt")
    assert_same(wl.load(open_checkpoint(tmp_path / "last.ckpt", config=CONFIG), **RANK), wl.load(model, **RANK))


def test_safetensors_win(model, tensors):
    write_model(model, llama_tensors(seed=1), stem="pytorch_model", suffix=".bin")
    assert_same(wl.load(model), tensors)


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("protocol", [2, 4])
def test_code_is_refused_and_never_run(path, tmp_path, save, protocol):
    state = {"model": {"w": torch.ones(1)}, "extra": MakesFolder(tmp_path / "ran")}
    save(state, path, pickle_protocol=protocol)
    with refused(path, "holds code", "mkdir", error=CheckpointError):
        wl.plan(path)
    path.write_bytes(pickle.dumps(state["extra"], protocol))
    with refused(path, "holds code", "mkdir", error=CheckpointError):
        wl.plan(path)
    assert not (tmp_path / "ran").exists()


class Settings:
    pass


def test_classes_declared_safe_to_torch_are_passed_over(path):
    torch.save({"model": {"w": torch.ones(1)}, "settings": Settings()}, path)
    with refused("holds code", "Settings"):
        wl.plan(path)
    with torch.serialization.safe_globals([Settings]):
        assert list(wl.load(path)) == ["w"]


ONE = {"w": torch.ones(1)}


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (torch.nn.Linear(1, 1), "holds code (torch.nn.modules.linear.Linear)"),
        (torch.ones(1), "does not hold a mapping"),
        ({"step": 3}, "holds no tensors"),
        ({"generator": ONE, "critic": ONE}, "several sets of weights ('generator', 'critic')"),
        ({"encoder": ONE, "upscaler": ONE}, "several sets of weights ('encoder', 'upscaler')"),
        ({"model": ONE, "state_dict": ONE}, "several sets of weights"),
        (ONE | {"more": [torch.ones(1)]}, "nested tensors under 'more'"),
        (ONE | {"array": np.ones(2)}, "under 'array'"),
        (ONE | {7: torch.ones(1)}, "not a string"),
        ({"w": torch.eye(2).to_sparse()}, "'w' as a sparse"),
        ({"w": torch.ones(1, device="meta")}, "meta"),
        ({"w": torch.ones(1, dtype=torch.complex64).conj()}, "conjugate"),
    ],
)
def test_what_is_not_a_state_dict(path, save, value, words):
    save(value, path)
    with refused(path, words):
        wl.plan(path)


def test_every_truncation_is_refused(path, save):
    save({"a": torch.ones(9), "b": torch.ones(2)}, path)
    for size in reversed(range(0, path.stat().st_size, 5)):
        os.truncate(path, size)
        with refused(path, error=CheckpointError):
            open_checkpoint(path)


def test_archives_that_were_packed_again(path):
    torch.save(ONE, path)
    _rezip(path)
    assert_same(wl.load(path), ONE)
    _rezip(path, compression=zipfile.ZIP_DEFLATED)
    with refused("was compressed"):
        wl.plan(path)


def test_an_archive_saved_without_checksums(path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(ONE, path)
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same(wl.load(path), ONE)


def test_a_record_with_no_name(path):
    """Found by fuzzing."""
    torch.save(ONE, path)
    start, _, end = path.read_bytes().rpartition(b"weights/data.pkl")
    path.write_bytes(start + b"\0eights/data.pkl" + end)
    with refused(path, "not one that torch.save wrote"):
        wl.plan(path)


def test_a_flipped_bit_in_the_pickle(path):
    torch.save({"weight": torch.ones(1)}, path)
    path.write_bytes(path.read_bytes().replace(b"\x06\0\0\0weight", b"\x06\0\0\0wfight"))
    with refused("damaged", "CRC"):
        wl.plan(path)


_DEEP_KEY = b"\x80\x02}N" + b"\x85" * 200_000 + b"Ns."
_DOUBLING_KEY = b"\x80\x02}N" + b"q\0h\0\x86" * 100 + b"Ns."


@pytest.mark.parametrize(
    ("record", "data", "words"),
    [
        ("byteorder", b"big", "big-endian"),
        ("data/0", b"\0", "the data of 'w' is missing or has the wrong size"),
        ("constants.pkl", b"", "TorchScript"),
        ("data.pkl", b"\x80\x02}r\xff\xff\xff\xff.", "holds no tensors"),
        ("data.pkl", b"\x80\x04\x8e" + (2**40).to_bytes(8, "little"), "damaged"),
        ("data.pkl", b"\x80\x02}q\0X\5\0\0\0modelh\0s.", "holds no tensors"),
        ("data.pkl", _DEEP_KEY, "holds no tensors"),
        ("data.pkl", _DOUBLING_KEY, "holds no tensors"),
    ],
    ids=["big-endian", "short data", "script", "huge memo", "huge bytes", "cycle", "deep key", "doubling key"],
)
def test_bad_records(path, record, data, words):
    torch.save(ONE, path)
    _rezip(path, {record: data})
    with refused(path, words):
        wl.plan(path)


def test_the_limit_on_steps(path, monkeypatch):
    torch.save(ONE | {"log": list(range(1000))}, path)
    monkeypatch.setattr(limits, "MAX_PICKLE_STEPS", 1000)
    with refused("limit of 1,000 steps"):
        wl.plan(path)
