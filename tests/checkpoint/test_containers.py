"""A file format that a plugin adds, with public names alone."""

import json
import struct

import pytest
import torch
from safetensors.torch import load_file

import weightlib as wl
from tests.checkpoint.files import assert_same
from tests.support import tiny
from weightlib.checkpoint import Container


class Slabs(Container):
    """A length, a JSON header, and float32 data."""

    suffixes = (".slabs",)

    def tensors(self):
        (length,) = struct.unpack("<I", self.read(0, 4))
        self.header = json.loads(self.read(4, length))
        for name, shape, offset in self.header["tensors"]:
            yield self.tensor(name, torch.float32, shape, 4 + length + offset)

    def config(self):
        return self.header["config"]


def write(path, tensors, config=None):
    entries, data = [], b""
    for name, tensor in tensors:
        entries.append((name, tensor.shape, len(data)))
        data += tensor.numpy().tobytes()
    header = json.dumps({"tensors": entries, "config": config}).encode()
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(struct.pack("<I", len(header)) + header + data)
    return path


def test_a_model_in_two_files_is_cut_like_its_safetensors(tmp_path):
    tiny.save_llama(tmp_path / "usual", torch.float32)
    tensors = list(load_file(tmp_path / "usual/model.safetensors").items())
    config = json.loads((tmp_path / "usual/config.json").read_text())
    write(tmp_path / "own/part-1-of-2.slabs", tensors[:5], config)
    last = write(tmp_path / "own/part-2-of-2.slabs", tensors[5:])
    options = {"tp_size": 2, "tp_rank": 1, "layout": "fused"}
    assert_same(wl.load(tmp_path / "own", **options), wl.load(tmp_path / "usual", **options))
    last.unlink()
    with pytest.raises(wl.CheckpointError, match=r"part-2-of-2\.slabs is missing"):
        wl.load(tmp_path / "own")


def test_damage_is_an_error_that_names_the_file(tmp_path):
    path = write(tmp_path / "a.slabs", [("w", torch.ones(4))])
    assert torch.equal(wl.load(path)["w"], torch.ones(4))
    whole = path.read_bytes()
    path.write_bytes(whole[:-1])
    with pytest.raises(wl.CheckpointError, match=r"a\.slabs is truncated.*'w'"):
        wl.open_checkpoint(path)
    path.write_bytes(whole.replace(b"{", b"?"))
    with pytest.raises(wl.CheckpointError, match=r"Slabs failed reading .*a\.slabs"):
        wl.open_checkpoint(path)
    with pytest.raises(wl.CheckpointError, match="lists 'w' twice"):
        wl.open_checkpoint(write(path, [("w", torch.ones(4))] * 2))
