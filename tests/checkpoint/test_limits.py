import json
import tracemalloc

import pytest
import torch

import weightlib as wl
from tests.checkpoint.files import CONFIG, INDEX, SHARD, refused, safetensors_bytes, write_model
from weightlib.checkpoint import limits
from weightlib.checkpoint.patterns import matches
from weightlib.errors import ConfigError


def _huge(path, start):
    with open(path, "wb") as file:
        file.write(start)
        file.truncate(2**33)


_DOCUMENTS = {
    "nested": lambda: b'{"a":' * 100_000 + b"1" + b"}" * 100_000,
    "limit of 1,000,000 arrays": lambda: b'{"a":[' + b"[]," * 1_000_000 + b"0]}",
    "limit of 1,500,000 values": lambda: b'{"a":[' + b"0," * 1_500_001 + b"0]}",
    "digits": lambda: b'{"a":' + b"9" * 1_000_000 + b"}",
}


@pytest.fixture(autouse=True)
def _little_memory():
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 64 << 20


@pytest.mark.parametrize("filename", ["config.json", INDEX, SHARD])
@pytest.mark.parametrize("words", _DOCUMENTS)
def test_documents_that_would_be_costly_to_parse(model, filename, words):
    text = _DOCUMENTS[words]()
    (model / filename).write_bytes(safetensors_bytes(text) if filename == SHARD else text)
    with refused(filename, words):
        wl.plan(model)


@pytest.mark.parametrize("filename", ["config.json", INDEX, SHARD])
def test_size(model, filename):
    _huge(model / filename, (100_000_001).to_bytes(8, "little") + b"{")
    with refused(filename, "limit of 100,000,000"):
        wl.plan(model)


def test_the_depth_limit_is_exact(model):
    def nest(depth):
        (model / "config.json").write_text(json.dumps(CONFIG)[:-1] + ',"a":' + "[" * depth + "]" * depth + "}")

    nest(limits.MAX_JSON_DEPTH - 1)
    assert wl.open_checkpoint(model).config.hidden_size == 32
    nest(limits.MAX_JSON_DEPTH)
    with refused("nested more than 64"):
        wl.plan(model)


@pytest.mark.parametrize(
    ("shards", "suffix", "indexed"), [(1, ".safetensors", 0), (1, ".pt", 0), (3, ".pt", 0), (3, ".pt", 1)]
)
def test_tensor_count(tmp_path, tensors, monkeypatch, shards, suffix, indexed):
    write_model(tmp_path, tensors, shards=shards, suffix=suffix)
    if not indexed:
        (tmp_path / f"model{suffix}.index.json").unlink(missing_ok=True)
    monkeypatch.setattr(limits, "MAX_TENSORS", 20)
    with refused("limit of 20"):
        wl.plan(tmp_path)


@pytest.mark.parametrize("field", [field for field in limits.MAX_SIZES if field in CONFIG])
def test_the_largest_sizes_are_refused_from_the_headers(tmp_path, tensors, field):
    with refused():
        wl.plan(write_model(tmp_path, tensors, config=CONFIG | {field: limits.MAX_SIZES[field]}), tp_size=2)


def test_a_name_that_claims_a_billion_shards(tmp_path):
    (tmp_path / "model-1-of-999999999.safetensors").touch()
    with refused("model-2-of-999999999.safetensors is missing"):
        wl.plan(tmp_path)


def test_a_tiny_pickle_that_claims_a_petabyte(tmp_path):
    torch.save({"w": torch.ones(1).expand(2**24, 2**24)}, tmp_path / "w.pt")
    with refused():
        wl.load(tmp_path)


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        ("(a|aa)+(?<!a)", "takes over"),
        ("((a{999}){999}){999}", "repeat counts"),
        ("(" * 5000 + ")" * 5000, "not a usable"),
        ("a" * 100_001, "longer than"),
        ("*.q_proj", "nothing to repeat"),
    ],
    ids=range(5),
)
def test_patterns_that_are_slow_or_invalid(monkeypatch, pattern, words):
    monkeypatch.setattr(limits, "MAX_PATTERN_SECONDS", 0.05)
    with refused("rank_pattern", words, error=ConfigError):
        matches(pattern, "a" * 80, where="rank_pattern")


def test_patterns_match_as_re_does():
    results = [matches(r"\d{1,2}\.q", "layers.12.q_proj", where="", mode=m) for m in ("fullmatch", "match", "search")]
    assert results == [False, False, True]
