"""A Hub that is slow, down or limiting requests, with caches that other tools have filled in part."""

import hashlib
import json
import os
import threading
import time

import pytest
import torch
from huggingface_hub import ResolvedRevision, constants, errors, hf_hub_download, resolve_revision, snapshot_download

import weightlib as wl
from tests.checkpoint.files import INDEX, SHARD, assert_same, llama_tensors, refused, write_model
from tests.support import http_server as faults

REPO = "acme/tiny"
SIDE_FILE = "quantize_config.json"
LIMITED = faults.status(429, RateLimit='"api";r=0;t=240', RateLimit_Policy='"fixed window";"api";q=500;w=300')


@pytest.fixture
def commit(hub, model):
    return hub.commit(REPO, model)


@pytest.fixture
def waits(monkeypatch):
    monkeypatch.setattr(time, "sleep", (waits := []).append)
    return waits


def fetch(*filenames):
    """As transformers does, which leaves no listing."""
    for filename in filenames:
        hf_hub_download(REPO, filename)


def test_a_resolved_revision_keeps_its_commit(hub, commit, tensors, tmp_path):
    revision, newer = resolve_revision(REPO), llama_tensors(seed=1)
    hub.commit(REPO, write_model(tmp_path / "newer", newer))
    assert_same(wl.load(REPO), newer)
    for source in (REPO, f"hf://{REPO}", f"hf://{REPO}@main"):
        assert_same(wl.load(source, revision=revision), tensors)
    assert_same(wl.load(REPO, wl.LoadConfig(revision=revision).replace(tp_size=1), progress=False), tensors)
    assert next((tmp_path / "cache").glob("models--*/refs/main")).read_text() != commit


def test_a_revision_that_was_resolved_for_another_repository(hub, commit):
    revision = ResolvedRevision("b" * 40, repo_id="acme/other")
    assert wl.open_checkpoint(REPO, revision=revision).revision == commit


@pytest.mark.parametrize("path", ["/revision/", "/tree/", SHARD])
def test_a_rate_limit_is_waited_out(hub, commit, tensors, waits, caplog, path):
    hub.inject(LIMITED, path=path, times=1)
    assert_same(wl.load(REPO), tensors)
    assert waits == [241] and "rate limit" in caplog.text


def test_a_lasting_rate_limit_is_named(hub, commit, waits):
    hub.inject(LIMITED)
    with refused("rate limit", "HF_TOKEN"):
        wl.load(REPO)


@pytest.mark.parametrize("cached", [[], ["config.json"]])
def test_a_mirror_that_lists_no_files_is_not_taken_for_a_missing_model(hub, commit, cached):
    fetch(*cached)
    hub.inject(faults.status(404), path="/tree/")
    with refused("does not list the files", commit, "HF_ENDPOINT"):
        wl.load(REPO)


def test_a_mirror_that_lists_only_branches_serves_the_commit(hub, commit, tensors):
    hub.inject(faults.status(404), path=f"/tree/{commit}")
    assert_same(wl.load(REPO), tensors)
    assert all(commit in request.path for request in hub.requests if "/resolve/" in request.path)


def test_the_list_of_a_branch_that_has_moved_is_not_taken_for_the_commits(hub, commit):
    def after_a_push(request, honest):
        hub.commit(REPO, {"config.json": b"{}"})
        return honest(request)

    hub.inject(faults.status(404), path=f"/tree/{commit}")
    hub.inject(after_a_push, path="/tree/main")
    with refused("does not list the files", commit):
        wl.load(REPO)


def test_a_cached_model_does_not_wait_for_a_rate_limit(hub, commit, model, tensors, waits):
    fetch(*(path.name for path in model.iterdir()))
    hub.inject(LIMITED)
    assert_same(wl.load(REPO), tensors)
    assert_same(wl.load(REPO, revision=commit), tensors)
    assert not waits


@pytest.mark.parametrize("cached", [["config.json"], ["config.json", INDEX]])
def test_a_partly_cached_model_does(hub, commit, tensors, waits, cached):
    fetch(*cached)
    hub.inject(LIMITED, path="/tree/", times=2)
    assert_same(wl.load(REPO), tensors)
    assert waits == [241]


def test_huggingface_hubs_own_listing_is_used(hub, commit, model, tensors):
    snapshot_download(REPO, ignore_patterns=SHARD)
    hub.requests.clear()
    checkpoint = wl.open_checkpoint(REPO, revision=commit)
    assert_same(wl.load(checkpoint), tensors)
    assert not any("/api/" in request.path for request in hub.requests)
    assert checkpoint.folder.sha256(SHARD) == hashlib.sha256((model / SHARD).read_bytes()).hexdigest()


def test_a_listing_that_never_comes(hub, commit, model, tensors, monkeypatch):
    fetch(*(path.name for path in model.iterdir()))
    over = threading.Event()
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
    hub.inject(lambda request, honest: faults.Reply(200 if over.wait(20) else 404), path="/tree/")
    try:
        assert_same(wl.load(REPO, revision=commit), tensors)
    finally:
        over.set()


def test_a_listing_of_several_pages(hub, commit, tensors):
    def paged(request, honest):
        items, first = json.loads(honest(request).body), "cursor" not in request.query
        link = {"Link": f'<{hub.url}{request.path}?cursor=2>; rel="next"'} if first else {}
        return faults.Reply.json(items[:2] if first else items[2:], headers=link)

    hub.inject(paged, path="/tree/")
    assert_same(wl.load(REPO), tensors)


@pytest.mark.parametrize("cached", [[], ["config.json"], ["config.json", INDEX]])
def test_offline_without_the_weights(hub, commit, monkeypatch, cached):
    fetch(*cached)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    for revision in (None, commit):
        with refused("is not in the local cache", "offline mode is on"):
            wl.load(REPO, revision=revision)
    assert not hub.requests


@pytest.fixture
def gptq(hub, tmp_path):
    """Version 2, which only its side file tells from version 1."""
    tensors = {
        "fc.qweight": torch.arange(32, dtype=torch.int32).view(4, 8),
        "fc.qzeros": torch.full((1, 1), 0x12345678, dtype=torch.int32),
        "fc.scales": torch.ones(1, 8, dtype=torch.float16),
    }
    config = {"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}}
    folder = write_model(tmp_path / "gptq", tensors, config=config)
    (folder / SIDE_FILE).write_text('{"checkpoint_format": "gptq_v2"}')
    return folder


@pytest.mark.parametrize("has_listing", [True, False])
@pytest.mark.parametrize("is_offline", [True, False])
def test_a_side_file_that_was_never_fetched(hub, gptq, monkeypatch, is_offline, has_listing):
    hub.commit(REPO, gptq)
    fetch("config.json", "model.safetensors")
    if has_listing:
        snapshot_download(REPO, allow_patterns="*.safetensors")
    hub.inject(faults.status(503), times=0 if is_offline else 3)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
    with pytest.warns(UserWarning, match=f"fc.qweight may be decoded wrongly.*{SIDE_FILE} is not in the local cache"):
        wl.load(REPO, dequantize=True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert_same(wl.load(REPO, dequantize=True), wl.load(gptq, dequantize=True))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("record", ["listing", "an earlier question"])
def test_a_side_file_that_is_known_not_to_exist(hub, gptq, monkeypatch, record):
    (gptq / SIDE_FILE).unlink()
    hub.commit(REPO, gptq)
    fetch("config.json", "model.safetensors")
    if record == "listing":
        snapshot_download(REPO)
    else:
        with pytest.raises(errors.EntryNotFoundError):
            fetch(SIDE_FILE)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_same(wl.load(REPO, dequantize=True), wl.load(gptq, dequantize=True))


def test_an_open_checkpoint_is_not_at_a_later_commit_of_its_branch(hub, commit, model):
    checkpoint = wl.open_checkpoint(REPO)
    assert wl.open_checkpoint(checkpoint, revision=resolve_revision(REPO)) is checkpoint
    hub.commit(REPO, model)
    with refused("is not the one"):
        wl.plan(checkpoint, revision=resolve_revision(REPO))


def test_the_remedy_for_a_damaged_cached_file_works(hub, commit, tensors):
    os.truncate(hf_hub_download(REPO, SHARD), 2000)
    with refused(f"`hf download {REPO} {SHARD} --revision {commit} --force-download`"):
        wl.load(REPO)
    hf_hub_download(REPO, SHARD, revision=commit, force_download=True)
    assert_same(wl.load(REPO), tensors)
