"""Fuzzes the parsers of headers, pickles, indexes and configs. Any error but a `WeightlibError` is a finding.

    pip install atheris
    python fuzz/parsers.py {safetensors,zip,pickle,stream,index,config} [libFuzzer flags]

It runs for a minute unless `-max_total_time=SECONDS` is given.
"""

import contextlib
import io
import json
import sys
import tempfile
import warnings
import zipfile
from pathlib import Path

import atheris
import safetensors
import safetensors.torch
import torch

with atheris.instrument_imports(include=["weightlib"]):
    from weightlib.checkpoint import Folder, Handle, Storage, open_checkpoint
    from weightlib.checkpoint.containers.headers import read_header
    from weightlib.errors import CheckpointError, WeightlibError


class Bytes(Storage, Handle):
    name = "input"

    def __init__(self, data):
        self.data, self.size = data, len(data)

    def open(self):
        return self

    def read_into(self, offset, buffer):
        assert 0 <= offset <= self.size - len(buffer), "read outside the file"
        buffer[:] = self.data[offset : offset + len(buffer)]


class Files(Folder):
    name = "folder"
    contents = None

    @classmethod
    def claims(cls, source):
        return source == "fuzz://"

    @classmethod
    def locate(cls, source, revision):
        return cls(), None

    def filenames(self):
        return self.contents

    def file(self, filename):
        if filename not in self.contents:
            raise CheckpointError(f"{filename} is missing")
        return Bytes(self.contents[filename])


def saved(**options):
    state = {
        "w": torch.nn.Parameter(torch.ones(2, 3)),
        "t": torch.ones(2, 3).t()[1:],
        "u": torch.ones(2).to(torch.uint16),
    }
    torch.save({"model": state, "optimizer": {0: [torch.ones(1)]}}, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


WEIGHTS = safetensors.torch.save({"a": torch.ones(2), "b": torch.ones(1, 2).half()}, {"format": "pt"})
ARCHIVE = zipfile.ZipFile(io.BytesIO(saved()))
RECORDS = {name: ARCHIVE.read(name) for name in ARCHIVE.namelist()}


def check_file(data):
    """Every tensor of a file that is accepted lies inside it."""
    tensors = read_header(Bytes(data))
    for tensor in tensors.values():
        view = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        if view.numel():
            last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.strides or view.stride(), strict=True))
            assert 0 <= tensor.offset <= len(data) - (last + 1) * tensor.dtype.itemsize
    return tensors


def check_safetensors(header):
    """safetensors accepts whatever weightlib does, and finds the same bytes."""
    data = len(header).to_bytes(8, "little") + header + WEIGHTS[-12:]
    ours = {name: data[t.offset : t.offset + t.nbytes] for name, t in check_file(data).items()}
    assert ours == {name: bytes(entry["data"]) for name, entry in safetensors.deserialize(data)}


def check_pickle(pickled):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, data in (RECORDS | {"archive/data.pkl": pickled}).items():
            archive.writestr(name, data)
    check_file(buffer.getvalue())


def check_folder(files):
    Files.contents = {"1.safetensors": WEIGHTS, **files}
    config = open_checkpoint("fuzz://").config
    if config is not None:
        config.with_defaults({"head_dim": 8})


def check_config(data):
    for filename in ("config.json", "params.json"):
        check_folder({filename: data})


CONFIG = {"dim": 8, "n_heads": 2, "multiple_of": 4, "ffn_dim_multiplier": 1.3, "architectures": ["A"]}
CONFIG |= {"text_config": {"n_layer": "2", "dtype": "bf16", "tie_word_embeddings": 1, "quantization_config": {}}}
#: Each target's check, and the sound input that it starts from.
TARGETS = {
    "safetensors": (check_safetensors, WEIGHTS[8:-12]),
    "zip": (check_file, saved()),
    "pickle": (check_pickle, RECORDS["archive/data.pkl"]),
    "stream": (check_file, saved(_use_new_zipfile_serialization=False, pickle_protocol=4)),
    "index": (
        lambda data: check_folder({"model.safetensors.index.json": data}),
        b'{"weight_map": {"a": "1.safetensors", "b": "./1.safetensors"}}',
    ),
    "config": (check_config, json.dumps(CONFIG).encode()),
}


def main():
    if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        sys.exit(__doc__)
    check, seed = TARGETS[sys.argv[1]]
    check(seed)
    warnings.simplefilter("ignore")

    def run(data):
        with contextlib.suppress(WeightlibError):
            check(data)

    work = Path(tempfile.mkdtemp(prefix="weightlib-fuzz-"))
    (work / "corpus").mkdir()
    (work / "corpus" / "seed").write_bytes(seed)
    flags = ["-max_total_time=60", "-timeout=5", "-rss_limit_mb=2048", f"-artifact_prefix={work}/"]
    atheris.Setup([sys.argv[0], *flags, *sys.argv[2:], str(work / "corpus")], run)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
