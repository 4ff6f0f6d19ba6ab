"""S3 and plain HTTP on loopback, with faults, and fsspec's other back ends."""

import itertools
import logging
import shutil
import sys
import tarfile
import threading
import traceback

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from safetensors.torch import save

import weightlib as wl
from tests.checkpoint.files import (
    CONFIG,
    INDEX,
    SHARD,
    assert_same,
    llama_tensors,
    read_all,
    refused,
    write_model,
)
from tests.support import http_server as faults
from tests.support.s3_server import BUCKET, KEY, SECRET, running_s3
from weightlib.checkpoint import open_adapter_files, open_checkpoint
from weightlib.checkpoint.places import retry
from weightlib.errors import ReadError

_prefixes = itertools.count()
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
_EXPERT = {"w1": (256, 128), "w2": (128, 256), "w3": (256, 128)}


class Store:
    """A fresh prefix on a server."""

    def __init__(self, server, root):
        self.server, self.prefix = server, f"run-{next(_prefixes)}/model"
        self.url = f"{root}/{self.prefix}"

    def put(self, filename, data):
        self.server.put(f"{self.prefix}/{filename}", data)

    def upload(self, folder):
        for path in folder.iterdir():
            self.put(path.name, path.read_bytes())
        return self.url

    def inject(self, fault, path=SHARD, **options):
        self.server.inject(fault, path=f"{self.prefix}/{path}", **options)

    def deny(self, filename):
        for method in ("GET", "HEAD"):
            self.inject(faults.status(403), path=filename, method=method)


@pytest.fixture(scope="module")
def s3():
    with running_s3() as server:
        yield server


@pytest.fixture
def web():
    with faults.WebServer() as server:
        yield server


@pytest.fixture(params=["s3", "web"])
def store(request):
    server = request.getfixturevalue(request.param)
    return Store(server, f"s3://{BUCKET}" if request.param == "s3" else server.url)


def test_a_prefix_an_index_and_a_file(store, model, tensors):
    url = store.upload(model)
    for source in (url, f"{url}/", f"{url}/{INDEX}"):
        checkpoint = open_checkpoint(source)
        assert checkpoint.config.hidden_size == 32
        assert all(file.remote for file in checkpoint.files)
    assert_same(read_all(checkpoint), tensors)
    assert_same(read_all(open_checkpoint(f"{url}/{SHARD}")), read_all(open_checkpoint(model / SHARD)))


def test_a_rank_equals_the_local_load(store, model):
    options = {"tp_size": 2, "tp_rank": 1, "layout": "fused"}
    assert_same(wl.load(store.upload(model), **options), wl.load(model, **options))


def test_pickles_and_adapters(store, tensors, tmp_path):
    url = store.upload(write_model(tmp_path / "bin", tensors, stem="pytorch_model", suffix=".bin"))
    assert_same(read_all(open_checkpoint(url)), tensors)
    store.put("adapter_model.safetensors", save({"a": torch.ones(2)}))
    store.put("adapter_config.json", b'{"r": 4}')
    adapter = open_adapter_files(url)
    assert (list(adapter), adapter.read_json("adapter_config.json")) == (["a"], {"r": 4})
    assert adapter.read_json("absent.json") is None


def test_damage_is_named(store, model):
    with refused(store.url, "Check the URL"):
        open_checkpoint(store.url)
    (model / SHARD).unlink()
    with refused(SHARD, "is missing"):
        open_checkpoint(store.upload(model))
    store.put(SHARD, b"")
    with refused(SHARD, "is empty"):
        open_checkpoint(store.url)
    store.put("model.safetensors", b"")
    with refused("2 sets of weights"):
        open_checkpoint(store.url)


_TRANSIENT = {
    "throttled": faults.status(429),
    "slow down": faults.status(503),
    "dropped": faults.drop_connection,
    "dropped in the body": faults.drop_in_body,
    "short body": faults.short_body,
    "another range": faults.shift_range,
}


@pytest.mark.parametrize("fault", _TRANSIENT)
def test_transient_faults_are_retried_within_bounds(store, model, tensors, fault):
    checkpoint = open_checkpoint(store.upload(model))
    store.inject(_TRANSIENT[fault], times=3)
    assert_same(read_all(checkpoint), tensors)

    store.inject(_TRANSIENT[fault])
    store.server.requests.clear()
    with refused(SHARD, "after several attempts", error=ReadError):
        read_all(checkpoint)
    # aiohttp repeats a request once if its connection is dropped.
    assert retry.ATTEMPTS <= sum(SHARD in r.path for r in store.server.requests) <= 2 * retry.ATTEMPTS


def test_throttling_while_opening_is_retried(store, model, tensors):
    store.upload(model)
    for method in ("GET", "HEAD"):
        store.inject(faults.status(503), path=INDEX, method=method, times=2)
    assert_same(read_all(open_checkpoint(store.url)), tensors)


def test_retry_after_is_honoured_up_to_a_limit(web, model, monkeypatch):
    store, waits = Store(web, web.url), []
    checkpoint = open_checkpoint(store.upload(model))
    monkeypatch.setattr(retry.time, "sleep", waits.append)
    store.inject(faults.status(429, Retry_After="7"), times=1)
    store.inject(faults.status(429, Retry_After="86400"), times=1)
    read_all(checkpoint)
    assert waits == [7, 30]


def test_a_server_that_ignores_range(store, model):
    checkpoint = open_checkpoint(store.upload(model))
    store.inject(faults.ignore_range)
    with refused(SHARD, "ignores Range"):
        read_all(checkpoint)
    with refused(SHARD, "ignores Range"):
        open_checkpoint(store.url)


@pytest.mark.parametrize("honours_if_match", [True, False])
def test_an_object_replaced_in_mid_load(store, model, tmp_path, honours_if_match):
    plan, newer = wl.plan(store.upload(model)), llama_tensors(seed=1)
    write_model(tmp_path / "newer", newer, shards=3)

    def replace(request, honest):
        store.upload(tmp_path / "newer")
        if not honours_if_match:
            del request.headers["If-Match"]
        return honest(request)

    store.inject(replace, times=1)
    with refused("has changed", error=ReadError):
        plan.run()
    assert_same(wl.load(store.url), newer)


def test_denied_access_leaks_no_credentials(s3, model, caplog):
    store = Store(s3, f"s3://{BUCKET}")
    checkpoint = open_checkpoint(store.upload(model))
    caplog.set_level(logging.DEBUG, "weightlib")
    store.inject(faults.status(403))
    store.inject(faults.status(403), method="HEAD")
    for attempt in (lambda: read_all(checkpoint), lambda: open_checkpoint(f"{store.url}/{SHARD}")):
        with refused(SHARD, "credentials") as caught:
            attempt()
        assert KEY not in (text := "".join(traceback.format_exception(caught.value)) + caplog.text)
        assert SECRET not in text


@pytest.mark.parametrize("fault", [faults.status(403), faults.status(500), faults.drop_connection])
def test_secrets_in_a_url_are_sent_but_never_shown(web, model, tensors, fault):
    store = Store(web, web.url)
    url = store.upload(model).replace("://", "://alice:hunter2@") + "?signature=t0psecret"
    checkpoint = open_checkpoint(url)
    assert_same(read_all(checkpoint), tensors)
    assert all(r.query == "signature=t0psecret" and "Authorization" in r.headers for r in web.requests)
    shown = repr(checkpoint) + " ".join(file.name for file in checkpoint.files)
    web.inject(fault)
    for attempt in (lambda: read_all(checkpoint), lambda: open_checkpoint(url)):
        with refused(store.url) as caught:
            attempt()
        shown += "".join(traceback.format_exception(caught.value))
    assert not any(secret in shown for secret in ("alice", "hunter2", "t0psecret"))


def test_credentials_that_may_read_but_not_list(s3, model, tensors):
    store = Store(s3, f"s3://{BUCKET}")
    store.upload(model)
    store.inject(faults.status(403), path="quant", method="HEAD")
    checkpoint = open_checkpoint(f"{store.url}/{INDEX}")
    assert checkpoint.read_json("quantize_config.json") is None
    assert_same(wl.load(checkpoint), tensors)


def test_a_files_version_follows_its_contents(store, model):
    before = open_checkpoint(f"{store.upload(model)}/{SHARD}").files[0].version
    assert open_checkpoint(f"{store.url}/{SHARD}").files[0].version == before
    store.put(SHARD, (model / SHARD).read_bytes()[:-2] + b"\1\2")
    assert open_checkpoint(f"{store.url}/{SHARD}").files[0].version != before


def test_a_url_signed_for_one_file(web, tensors):
    web.put("m/model.safetensors", save(tensors))
    web.inject(faults.status(403), path=".json")
    checkpoint = open_checkpoint(f"{web.url}/m/model.safetensors?signature=x")
    assert checkpoint.config is None
    assert_same(read_all(checkpoint), tensors)


@pytest.fixture
def gptq(tmp_path):
    """Version 2, which only its side file tells from version 1."""
    tensors = {
        "fc.qweight": torch.arange(32, dtype=torch.int32).view(4, 8),
        "fc.qzeros": torch.full((1, 1), 0x12345678, dtype=torch.int32),
        "fc.scales": torch.ones(1, 8, dtype=torch.float16),
    }
    folder = write_model(tmp_path / "gptq", tensors, config={"quantization_config": _GPTQ})
    (folder / "quantize_config.json").write_text('{"checkpoint_format": "gptq_v2"}')
    return folder


@pytest.mark.parametrize("hidden", ["quantize_config.json", "config.json"])
def test_a_denied_file_that_may_say_how_to_decode_the_weights(store, gptq, hidden):
    url, expected = f"{store.upload(gptq)}/model.safetensors", wl.load(gptq, dequantize=True)
    assert_same(wl.load(url, dequantize=True), expected)
    store.deny(hidden)
    with refused(hidden, "access was denied", "fc.qweight", "config="):
        wl.plan(url, dequantize=True)
    complete = {"quantization_config": _GPTQ | {"checkpoint_format": "gptq_v2"}}
    assert_same(wl.load(open_checkpoint(url, config=complete), dequantize=True), expected)


def test_a_denied_index_does_not_let_a_stale_file_pass_for_the_model(store, model):
    store.upload(model)
    store.put("model.safetensors", save(llama_tensors(seed=1)))
    store.deny(INDEX)
    with refused(INDEX, "access was denied"):
        wl.plan(store.url)


def test_a_denied_adapter_config(store, model):
    name = "base_model.model.model.layers.0.self_attn.q_proj"
    factors = {f"{name}.lora_A.weight": torch.ones(2, 32), f"{name}.lora_B.weight": torch.ones(32, 2)}
    store.put("adapter_model.safetensors", save(factors))
    store.put("adapter_config.json", b'{"peft_type": "LORA", "r": 2, "lora_alpha": 8}')
    store.deny("adapter_config.json")
    for source in (store.url, f"{store.url}/adapter_model.safetensors"):
        with refused("adapter_config.json"):
            wl.plan(model, lora=source)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://key:se/cr+et@bucket/m", "s3://bucket/m"),
        ("ftp://me:p@ss@host/m", "ftp://host/m"),
        ("https://token@host:8080/a@b?sig=1", "https://host:8080/a@b"),
        ("https://host:8080/a@b", "https://host:8080/a@b"),
        ("zip://m::https://me:pw@host/a.zip?sig=1", "zip://m::https://host/a.zip"),
        ("hf://acme/tiny@v2/m", "hf://acme/tiny@v2/m"),
    ],
)
def test_redaction(url, shown):
    assert retry.redact(url) == shown


@pytest.mark.parametrize(("scheme", "module", "extra"), [("gs", "gcsfs", "gcs"), ("az", "adlfs", "azure")])
def test_a_missing_back_end_names_its_extra(monkeypatch, scheme, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setattr(sys.modules["fsspec.registry"], "registry", {})  # Even if it has been imported.
    with refused(f"weightlib[{extra}]"):
        open_checkpoint(f"{scheme}://bucket/model")


def test_an_unknown_scheme():
    with refused("s4://bucket/model", "Check the URL"):
        open_checkpoint("s4://bucket/model")


@pytest.fixture
def in_memory(model):
    filesystem = fsspec.filesystem("memory")
    filesystem.put(str(model), "/weights/model", recursive=True)
    yield "memory://weights/model"
    filesystem.rm("/weights", recursive=True)


def test_any_back_end_notices_a_replaced_object(in_memory, tensors, tmp_path):
    assert_same(wl.load(in_memory), tensors)
    plan = wl.plan(in_memory)
    newer = write_model(tmp_path / "newer", llama_tensors(seed=1), shards=3)
    fsspec.filesystem("memory").pipe(f"{in_memory}/{SHARD}", (newer / SHARD).read_bytes())
    with refused(SHARD, "has changed"):
        plan.run()


def test_any_back_end_that_ignores_ranges(in_memory, monkeypatch):
    whole = MemoryFileSystem.cat_file
    monkeypatch.setattr(MemoryFileSystem, "cat_file", lambda self, path, **_: whole(self, path))
    with refused("ignores Range"):
        open_checkpoint(in_memory)


def test_archives_and_file_urls(model, tensors, tmp_path):
    with tarfile.open(tmp_path / "m.tar", "w") as archive:
        archive.add(model, "model")
    zipped = shutil.make_archive(str(tmp_path / "m"), "zip", model)
    spaced = shutil.copytree(model, tmp_path / "my model")
    for url in (f"tar://model::{tmp_path}/m.tar", f"zip://::{zipped}", spaced.as_uri(), f"file://{spaced}"):
        assert_same(wl.load(url), tensors)


def test_an_expert_rank_fetches_little_more_than_it_keeps(s3, tmp_path):
    sizes = {"hidden_size": 128, "head_dim": 32, "intermediate_size": 256}
    tensors = {name: t for name, t in llama_tensors(**sizes).items() if ".mlp." not in name}
    for layer in range(2):
        prefix = f"model.layers.{layer}.block_sparse_moe"
        tensors[f"{prefix}.gate.weight"] = torch.randn(16, 128).bfloat16()
        for expert, (name, shape) in itertools.product(range(16), _EXPERT.items()):
            tensors[f"{prefix}.experts.{expert}.{name}.weight"] = torch.randn(shape).bfloat16()
    config = CONFIG | sizes | {"model_type": "mixtral", "architectures": None, "num_local_experts": 16}
    model = write_model(tmp_path / "moe", tensors, shards=2, config=config)
    store, options = Store(s3, f"s3://{BUCKET}"), {"ep_size": 8, "ep_rank": 3, "layout": "fused"}
    weights = wl.load(store.upload(model), **options)
    assert_same(weights, wl.load(model, **options))
    assert s3.bytes_sent(store.prefix) <= 1.1 * weights.stats.bytes_kept


def test_s3_has_a_connection_for_each_request_in_flight(s3, tmp_path):
    store = Store(s3, f"s3://{BUCKET}")
    tensors = {f"w{n}": torch.full((3,), n) for n in range(16)}
    plan = wl.plan(store.upload(write_model(tmp_path / "many", tensors, shards=16, config=None)))
    together = threading.Barrier(16, timeout=10)
    store.inject(lambda request, honest: (together.wait(), honest(request))[1], path="model-", times=16)
    assert_same(plan.run(), tensors)
    assert not together.broken


class HttpError(Exception):
    """As gcsfs has it."""

    code = 401


@pytest.mark.parametrize("error", [OSError("Forbidden: b/weights/o/model\nNo storage.objects.get access"), HttpError()])
def test_gcsfs_denials_are_final(in_memory, monkeypatch, error):
    checkpoint, calls = open_checkpoint(f"{in_memory}/{SHARD}"), []

    def deny(*_, **__):
        calls.append(1)
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(MemoryFileSystem, "cat_file", deny)
        patch.setattr(MemoryFileSystem, "info", deny)
        for attempt in (lambda: read_all(checkpoint), lambda: open_checkpoint(in_memory)):
            with refused("credentials"):
                attempt()
    assert len(calls) == 2
