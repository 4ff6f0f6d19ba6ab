"""Costly files in a process whose address space is capped: an error that names the file, and nothing worse."""

import json
import os
import shutil
import struct
import subprocess
import sys

import pytest
import torch

from tests.checkpoint import capped
from tests.checkpoint.files import INDEX, SHARD, safetensors_bytes

HEADROOM = 96 << 20
PICKLE = "weights.pt"


def _sparse(path, start, size):
    path.write_bytes(start)
    os.truncate(path, size)


def _zip_of_many_records(path):
    count = 400_000
    directory = struct.pack("<4s24xH16x", b"PK\1\2", 1) + b"x"
    end = struct.pack("<4s8xII2x", b"PK\5\6", len(directory) * count, 64)
    path.write_bytes(b"PK\3\4".ljust(64, b"\1") + directory * count + end)


def _one_tensor_under_many_names(path):
    torch.save(dict.fromkeys(map(str, range(200_001)), torch.ones(1)), path)


def _objects(count):
    return b'{"a":[' + b'{"b":1},' * count + b"0]}"


#: The file to replace, how to write it, and what the error must say.
CASES = [
    (SHARD, lambda path: _sparse(path, (2**40).to_bytes(8, "little") + b"{", 2**33), "over the limit"),
    (INDEX, lambda path: _sparse(path, b"{", 2**33), "over the limit"),
    (SHARD, lambda path: path.write_bytes(safetensors_bytes(_objects(1_000_000))), "over the limit"),
    ("config.json", lambda path: path.write_bytes(_objects(1_000_000)), "over the limit"),
    ("config.json", lambda path: path.write_bytes(b"[" * 500_000), "nested"),
    (PICKLE, _zip_of_many_records, "over the limit"),
    (PICKLE, _one_tensor_under_many_names, "over the limit"),
    # These are within the limits, but not within the cap.
    (SHARD, lambda path: _sparse(path, (99_000_000).to_bytes(8, "little") + b"{", 10**8), "more memory"),
    (INDEX, lambda path: _sparse(path, b"{", 99_000_000), "more memory"),
    ("config.json", lambda path: path.write_bytes(_objects(999_000)), "more memory"),
]


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces RLIMIT_AS")
def test_costly_files_are_refused_under_a_hard_cap(model, tmp_path):
    folders = [tmp_path / str(n) for n in range(len(CASES))]
    for folder, (filename, write, _) in zip(folders, CASES, strict=True):
        folder.mkdir() if filename == PICKLE else shutil.copytree(model, folder)
        write(folder / filename)
    # glibc would reserve an arena for each thread before the cap is set, and so widen it.
    environment = os.environ | {"MALLOC_ARENA_MAX": "1"}
    command = [sys.executable, capped.__file__, str(HEADROOM), model, *folders]
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True, timeout=120).stdout
    *refusals, afterwards = map(json.loads, output.splitlines())
    for folder, (filename, _, words), message in zip(folders, CASES, refusals, strict=True):
        assert str(folder / filename) in message and words in message, message
    assert afterwards == "planned"
