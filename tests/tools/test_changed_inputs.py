"""A rerun of `shard` keeps an output only if its inputs would still give it."""

import json
import os
import shutil
import socket
import sys
import time

import pytest
import torch

import weightlib as wl
from tests.support.tiny import save, save_llama
from tests.tools.helpers import assert_loads_like, contents
from weightlib.tools import inputs, shard, verify

SHARD = "model-00002-of-00002.safetensors"


def flip_a_bit(model):
    """Keeping the file's size and date."""
    path, before = model / SHARD, (model / SHARD).stat()
    data = bytearray(path.read_bytes())
    data[-1000] ^= 1
    time.sleep(0.02)
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def model(model):
    (model / "tokenizer.json").write_text('{"v": 1}')
    return model


@pytest.fixture
def remade(monkeypatch):
    """The sizes of the files that were made in memory."""
    sizes, digest_of = [], inputs.digest_of

    def counting(chunks):
        sizes.append(sum(map(len, chunks := list(chunks))))
        return digest_of(chunks)

    monkeypatch.setattr(inputs, "digest_of", counting)
    return sizes


def drop_stamps(out):
    """As release 0.1.0 wrote it."""
    (path,) = out.glob("weightlib-*.json")
    manifest = json.loads(path.read_text())
    for record in manifest["files"].values():
        del record["inputs"]
    path.write_text(json.dumps(manifest))


CHANGES = {
    "weights": flip_a_bit,
    "a side file": lambda model: (model / "tokenizer.json").write_text('{"v": 2}'),
    "a removed file": lambda model: (model / "tokenizer.json").unlink(),
}


@pytest.mark.parametrize("stamped", [True, False])
@pytest.mark.parametrize("tp_size", [1, 2])
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_input_needs_overwrite(tmp_path, model, change, tp_size, stamped):
    shard(model, out := tmp_path / "out", tp_size=tp_size)
    if not stamped:
        drop_stamps(out)
    before = contents(out)
    (model / SHARD).chmod(0o640)
    assert shard(model, out, tp_size=tp_size).complete
    CHANGES[change](model)
    with pytest.raises(wl.ConfigError, match=r"another version of the source.*overwrite"):
        shard(model, out, tp_size=tp_size)
    assert contents(out) == before
    assert shard(model, out, tp_size=tp_size, overwrite=True).complete
    assert_loads_like(out, model, tp_size=tp_size)
    assert contents(out).get("tokenizer.json") == contents(model).get("tokenizer.json")


def test_a_side_file_that_is_read_and_not_copied(tmp_path):
    tensors = {
        "fc.qweight": torch.arange(32, dtype=torch.int32).view(4, 8),
        "fc.qzeros": torch.full((1, 1), 0x12345678, dtype=torch.int32),
        "fc.scales": torch.ones(1, 8, dtype=torch.float16),
    }
    side = save(model := tmp_path / "gptq", tensors, {}) / "quantize_config.json"
    side.write_text('{"bits": 4, "group_size": 32, "sym": false, "checkpoint_format": "gptq"}')
    shard(model, tmp_path / "out", dequantize=True)
    side.write_text(side.read_text().replace("gptq", "gptq_v2"))
    for rank in range(3):
        with pytest.raises(wl.ConfigError, match="another version"):
            shard(model, tmp_path / "out", dequantize=True, rank=rank, world_size=3)


def test_an_untouched_source_is_not_read_again(tmp_path, model, remade):
    for _ in range(2):
        shard(model, tmp_path / "out", tp_size=2)
    assert max(remade) < 1000


def test_processes_do_not_mix_two_versions(tmp_path, model):
    out = tmp_path / "out"
    shard(model, out, rank=0, world_size=2)
    flip_a_bit(model)
    assert not shard(model, out, rank=1, world_size=2).complete
    assert shard(model, out, rank=0, world_size=2).complete
    assert_loads_like(out, model)


def test_hosts_with_their_own_copies_do_not_repeat_each_others_work(tmp_path, model, remade, monkeypatch):
    copy = shutil.copytree(model, tmp_path / "elsewhere" / model.name)
    shard(model, tmp_path / "out", tp_size=2, rank=0, world_size=2)
    monkeypatch.setattr(socket, "gethostname", lambda: "another")
    assert shard(copy, tmp_path / "out", tp_size=2, rank=1, world_size=2).complete
    assert max(remade) < 1000


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_names_that_are_not_utf_8(tmp_path):
    save_llama(tmp_path / "model")
    model = (tmp_path / "model").rename(tmp_path / (name := os.fsdecode(b"caf\xe9")))
    (model / f"{name}.txt").write_text("notes")
    for _ in range(2):
        assert shard(model, tmp_path / "out", tp_size=2).complete
    assert verify(tmp_path / "out").ok


def test_a_damaged_manifest_is_not_a_dead_end(tmp_path, model):
    shard(model, out := tmp_path / "out", tp_size=2)
    (out / "weightlib-shards.json").write_text("{")
    with pytest.raises(wl.CheckpointError, match=r"remove .*out, or choose another folder"):
        shard(model, out, tp_size=2, overwrite=True)
