"""Folders that torch.distributed.checkpoint itself wrote, from six real ranks."""

import json
import pickle
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import weightlib as wl
from tests.support import tiny
from weightlib.tools import inspect, shard, verify

CONFIG = tiny.llama_config(vocab_size=101)
WHOLE = tiny.llama_tensors(CONFIG, torch.bfloat16)
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def save_all(group, folder):
    mesh = init_device_mesh("cpu", (3, 2))
    by_rows = {n: distribute_tensor(t, mesh, [Shard(0), Shard(0)]) for n, t in WHOLE.items()}
    by_both = {
        n: distribute_tensor(t, mesh, [Shard(0), Shard(1) if t.ndim > 1 else Replicate()]) for n, t in WHOLE.items()
    }
    moments = {"state": {n: {"exp_avg": t * 2, "step": torch.ones(())} for n, t in by_rows.items()}, "lr": 0.1}
    dcp.save({"app": {"model": by_both, "optim": moments}, "step": torch.ones(())}, checkpoint_id=folder / "nested")
    dcp.save(
        {**by_rows, "optimizer": moments, "train_state": {"tokens": torch.ones(())}}, checkpoint_id=folder / "flat"
    )
    dcp.save({"model": by_both}, checkpoint_id=folder / "uncoordinated", use_collectives=False)
    for name, state in (("hf", by_both), ("hf_rows", by_rows)):
        dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(folder / name), save_distributed=True))


@pytest.fixture(scope="module")
def saves(job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dcp")
    job.run(save_all, folder)
    for save in folder.iterdir():
        (save / "config.json").write_text(json.dumps(CONFIG))
    return folder


@pytest.mark.parametrize("save", ["nested", "flat", "uncoordinated", "hf", "hf_rows"])
def test_any_rank_reads_only_its_share(saves, save):
    tiny.assert_same(wl.load(saves / save), WHOLE)
    options = {"tp_size": 2, "tp_rank": 1, "layout": "fused"}
    share, expected = wl.load(saves / save, **options), wl.load(wl.open_checkpoint(WHOLE, config=CONFIG), **options)
    tiny.assert_same(share, expected)
    assert share.stats.bytes_read < 0.8 * sum(tensor.nbytes for tensor in WHOLE.values())
    for partial in (False, True):
        for tensor in expected.values():
            tensor.zero_()
        tiny.assert_same(expected.reload(saves / save, partial=partial), share)


@pytest.mark.parametrize("save", ["nested", "hf"])
def test_the_tools_take_them(saves, save, tmp_path):
    assert verify(saves / save).ok
    assert sum(row.count for row in inspect(saves / save).tensors) == len(WHOLE)
    shard(saves / save, tmp_path / "out")
    tiny.assert_same(wl.load(tmp_path / "out"), WHOLE)


def test_tensors_keep_their_strides_and_odd_shapes(tmp_path):
    state = {"t": torch.arange(6.0).view(2, 3).T, "u": torch.rand(3, 2), "s": torch.tensor(3), "e": torch.ones(0, 2)}
    dcp.save({"net": state, "epoch": 3}, checkpoint_id=tmp_path, no_dist=True)
    tiny.assert_same(wl.load(tmp_path), state)


@pytest.mark.parametrize(
    ("kept", "has_config"), [([1], True), ([1], False), ([2], False), ([1, 3, 4], False), ([1, 2, 3], True)], ids=str
)
def test_some_ranks_files_are_not_the_model(saves, tmp_path, kept, has_config):
    for file in (saves / "hf_rows").iterdir():
        if int(file.name[6:11]) in kept if file.suffix == ".safetensors" else has_config:
            shutil.copy(file, tmp_path)
    with pytest.raises(wl.CheckpointError, match="distributed checkpoint"):
        wl.load(tmp_path, family="none")


@pytest.mark.parametrize("file", ["hf/shard-00001-model-00001-of-00001.safetensors", "flat/__0_0.distcp"])
def test_one_ranks_file_is_not_the_model(saves, file):
    with pytest.raises(wl.CheckpointError, match="Pass its folder"):
        wl.load(saves / file)


@pytest.mark.parametrize("distributed", [True, False])
def test_one_process_may_save_in_the_hugging_face_layout(tmp_path, distributed):
    writer = dcp.HuggingFaceStorageWriter(str(tmp_path), save_distributed=distributed)
    dcp.save(WHOLE, storage_writer=writer, no_dist=True)
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    tiny.assert_same(wl.load(tmp_path), WHOLE)


def test_two_models_are_not_chosen_between(tmp_path):
    dcp.save({"actor": {"w": torch.ones(2)}, "critic": {"w": torch.ones(2)}}, checkpoint_id=tmp_path, no_dist=True)
    with pytest.raises(wl.CheckpointError, match=r"several sets of weights .'actor', 'critic'"):
        wl.load(tmp_path)


def edit_index(folder, change):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    change(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def move_chunks(**changes):
    return lambda folder: edit_index(folder, lambda m: [vars(at).update(changes) for at in m.storage_data.values()])


DAMAGE = {
    "is missing": lambda folder: (folder / "__1_0.distcp").unlink(),
    "truncated": lambda folder: (folder / "__1_0.distcp").write_bytes(b"PK"),
    "is damaged": lambda folder: (folder / ".metadata").write_bytes((folder / ".metadata").read_bytes()[:999]),
    "holds code": lambda folder: edit_index(folder, lambda m: setattr(m, "version", print)),
    "outside its folder": move_chunks(relative_path="../__0_0.distcp"),
    "cannot be read by range": move_chunks(transform_descriptors=["stream.zstd/1"]),
    "norm.weight.* is missing from": lambda folder: edit_index(
        folder, lambda m: m.state_dict_metadata["model.norm.weight"].chunks.pop()
    ),
}


@pytest.mark.parametrize("words", DAMAGE)
def test_damage_is_named(saves, tmp_path, words):
    folder = shutil.copytree(saves / "flat", tmp_path / "save")
    DAMAGE[words](folder)
    with pytest.raises(wl.CheckpointError, match=words):
        wl.plan(folder)
