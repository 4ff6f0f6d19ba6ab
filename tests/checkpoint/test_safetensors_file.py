"""The header and index parsers against safetensors: both accept and agree, or weightlib refuses."""

import json

import pytest
import safetensors
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import weightlib as wl
from tests.checkpoint.files import INDEX, assert_same, read_all, refused, safetensors_bytes
from weightlib.checkpoint import open_checkpoint
from weightlib.checkpoint.containers.safetensors_file import DTYPES
from weightlib.errors import WeightlibError

ENTRY = '{"dtype":"U8","shape":[2],"data_offsets":[0,2]}'

_names = st.text(max_size=6).filter(lambda name: name != "__metadata__")
_shapes = st.lists(st.integers(0, 3), max_size=3)
_dtypes = st.sampled_from([dtype for code, dtype in DTYPES.items() if code not in ("F4", "BOOL")])
_json = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 9) | st.sampled_from([2.0, 2**63, 2**64, "U8", "F4", ""]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_names, inner, max_size=2),
    max_leaves=4,
)


@st.composite
def _tensors(draw):
    tensors = {}
    for name, (dtype, shape) in draw(
        st.dictionaries(_names, st.tuples(_dtypes, _shapes), min_size=1, max_size=4)
    ).items():
        nbytes = torch.Size(shape).numel() * dtype.itemsize
        data = torch.tensor(list(draw(st.binary(min_size=nbytes, max_size=nbytes))) + [0] * 8, dtype=torch.uint8)
        tensors[name] = data[:nbytes].view(dtype).view(shape)
    return tensors


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("headers") / "model.safetensors"


def _agrees_or_refuses(path):
    try:
        checkpoint = open_checkpoint(path)
    except WeightlibError:
        return
    assert_same(read_all(checkpoint), load_file(path))


@given(_tensors(), st.none() | st.dictionaries(_names, st.text(max_size=6), min_size=1, max_size=2))
def test_whatever_safetensors_writes_is_read(path, tensors, metadata):
    save_file(tensors, path, metadata)
    assert_same(wl.load(path), tensors)


@settings(max_examples=200)
@given(_tensors(), st.data())
def test_edited_entries(path, tensors, data):
    contents = safetensors.torch.save(tensors)
    end = 8 + int.from_bytes(contents[:8], "little")
    header = json.loads(contents[8:end])
    target = header
    while True:
        key = data.draw(st.sampled_from([*target, "__metadata__"] if isinstance(target, dict) else range(len(target))))
        child = target.get(key) if isinstance(target, dict) else target[key]
        if not child or not isinstance(child, dict | list) or not data.draw(st.integers(0, 4)):
            break
        target = child
    target[key] = data.draw(_json)
    path.write_bytes(safetensors_bytes(dict(data.draw(st.permutations(list(header.items())))), contents[end:]))
    _agrees_or_refuses(path)


@settings(max_examples=200)
@given(st.integers(0, 150), st.integers(0, 2), st.binary(max_size=2) | st.sampled_from([b" ", b"-", b"1", b"\\"]))
def test_edited_bytes(path, position, removed, added):
    header = f'{{"__metadata__":{{"a":"b"}},"w":{ENTRY},"x":{{"dtype":"F16","shape":[1,1],"data_offsets":[2,4]}}}}'
    edited = header[:position].encode() + added + header[position + removed :].encode()
    path.write_bytes(safetensors_bytes(edited, b"\1\2\3\4"))
    _agrees_or_refuses(path)


@given(st.dictionaries(st.sampled_from("abcd"), st.sampled_from(["1.st", "./2.st", "3.st", "../1.st"]) | _json))
def test_any_index(path, weight_map):
    folder = path.parent
    for number, names in ((1, "ab"), (2, "bc")):
        save_file({name: torch.tensor(number) for name in names}, folder / f"{number}.st")
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    try:
        tensors = read_all(open_checkpoint(folder / INDEX))
    except WeightlibError:
        usable = {"1.st": "ab", "./2.st": "bc"}
        assert not weight_map or any(name not in usable.get(str(file), "") for name, file in weight_map.items())
        return
    assert_same(
        {name: tensors[name] for name in weight_map}, {n: load_file(folder / f)[n] for n, f in weight_map.items()}
    )


def test_two_values_to_a_byte_and_booleans(path):
    tensors = {"f4": torch.arange(6, dtype=torch.uint8).view(2, 3).view(torch.float4_e2m1fn_x2)}
    tensors["mask"] = torch.tensor([True, False])
    save_file(tensors, path)
    assert_same(wl.load(path), tensors)


def _entry(**changes):
    return json.dumps({"w": json.loads(ENTRY) | changes})


@pytest.mark.parametrize(
    ("header", "words"),
    [
        (f'\ufeff{{"w":{ENTRY}}}', "BOM"),
        ("[]", "not a JSON object"),
        (f'{{"w":{ENTRY}}}\0', "Extra data"),
        (f'{{"\\ud800":{ENTRY}}}', "surrogate"),
        (f'{{"__metadata__":{{"step":1}},"w":{ENTRY}}}', "strings to strings"),
        (f'{{"w":{ENTRY},"x":{ENTRY}}}', "'x' overlaps that of 'w'"),
        ('{"w":{"dtype":"U8","dtype":"I8","shape":[2],"data_offsets":[0,2]}}', "'dtype' is given twice"),
        (_entry().replace("[0,", "[-0,"), "negative zero"),
        (_entry(shape=[1], data_offsets=[1, 2]), "hole of 1 bytes"),
        (_entry(shape=[3]), "or 3 bytes, but has bytes 0 to 2"),
        (_entry(shape=[-1, -2]), "impossible shape"),
        (_entry(shape=[2.0]), "shape of integers"),
        (_entry(shape=[True, 2]), "shape of integers"),
        (_entry(data_offsets=[0, 2, 2]), "two data_offsets"),
        (_entry(dtype="u8"), "unknown dtype 'u8'"),
        (_entry(shape=[2**40], data_offsets=[0, 2**40]), "truncated"),
    ],
)
def test_what_both_refuse(path, header, words):
    path.write_bytes(safetensors_bytes(header.encode(), b"\1\2"))
    with refused(path, words):
        open_checkpoint(path)
    with pytest.raises(safetensors.SafetensorError):
        safetensors.deserialize(path.read_bytes())


@pytest.mark.parametrize(
    ("header", "size", "words"),
    [
        (f'{{"w":{ENTRY},"\\u0077":{ENTRY}}}', 2, "'w' is given twice"),
        (f'{{"__metadata__":{{"a":"1","a":"2"}},"w":{ENTRY}}}', 2, "'a' is given twice"),
        (_entry(order="F"), 2, "exactly a dtype"),
        ('{"w":["U8",[2],[0,2]]}', 2, "exactly a dtype"),
        (_entry(dtype="F6_E2M3", shape=[4], data_offsets=[0, 3]), 3, "torch cannot hold"),
        (_entry(dtype="F4", shape=[4, 1]), 2, "even last axis"),
        (_entry(shape=[1] * 64 + [2]), 2, "impossible shape"),
        (_entry(shape=[0, 2**63], data_offsets=[0, 0]), 0, "impossible shape"),
        ("{}", 0, "no tensors"),
    ],
)
def test_deliberate_differences(path, header, size, words):
    """docs/errors.md lists these."""
    path.write_bytes(safetensors_bytes(header.encode(), bytes(size)))
    safetensors.deserialize(path.read_bytes())
    with refused(path, words):
        open_checkpoint(path)
