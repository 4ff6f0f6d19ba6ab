import hashlib
import shutil
import time

import pytest
from huggingface_hub import constants, scan_cache_dir, snapshot_download
from safetensors.torch import save

import weightlib as wl
from tests.checkpoint.files import INDEX, SHARD, assert_same, llama_tensors, read_all, refused, write_model
from tests.support import http_server as faults
from weightlib.checkpoint import open_adapter_files, open_checkpoint
from weightlib.checkpoint.places import retry

REPO = "acme/tiny"


@pytest.fixture
def commit(hub, model):
    (model / "pytorch_model.bin").write_bytes(b"never read")
    (model / "tokenizer.json").write_text("{}")
    return hub.commit(REPO, model)


def test_opening_downloads_only_the_config_and_the_index(hub, commit, tensors):
    checkpoint = open_checkpoint(REPO)
    assert (checkpoint.name, checkpoint.revision, checkpoint.config.hidden_size) == (REPO, commit, 32)
    assert hub.downloads() == {"config.json", INDEX}
    assert hub.bytes_sent(SHARD) <= 4096
    assert_same(read_all(checkpoint), tensors)


def test_a_stage_fetches_only_its_files_and_starts_again_offline(hub, commit, model, monkeypatch):
    expected = wl.load(model, pp_size=2, pp_rank=0)
    assert_same(wl.load(REPO, pp_size=2, pp_rank=0), expected)
    assert hub.downloads() == {"config.json", INDEX, "model-00001-of-00003.safetensors", SHARD}

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    assert_same(wl.load(REPO, pp_size=2, pp_rank=0), expected)
    with refused("model-00003-of-00003.safetensors", "offline mode", "HF_HUB_OFFLINE"):
        wl.load(REPO, pp_size=2, pp_rank=1)
    assert not hub.requests


def test_all_files_come_from_one_commit(hub, commit, tensors, tmp_path):
    checkpoint = open_checkpoint(REPO)
    newer = llama_tensors(seed=1)
    hub.commit(REPO, write_model(tmp_path / "newer", newer, shards=3))
    assert_same(read_all(checkpoint), tensors)
    assert_same(read_all(open_checkpoint(REPO)), newer)
    assert_same(read_all(open_checkpoint(REPO, revision=commit)), tensors)


@pytest.mark.parametrize("branch", ["v2", "refs/pr/1"])
def test_revisions(hub, commit, tmp_path, branch):
    other = llama_tensors(seed=1)
    sha = hub.commit(REPO, write_model(tmp_path / "other", other), branch)
    for checkpoint in (open_checkpoint(f"hf://{REPO}@{branch}"), open_checkpoint(REPO, revision=branch)):
        assert checkpoint.revision == sha
        assert_same(read_all(checkpoint), other)
    with refused("no revision 'v3'"):
        open_checkpoint(REPO, revision="v3")


def test_a_pinned_commit_in_the_cache_needs_no_request(hub, commit, tensors):
    read_all(open_checkpoint(REPO))
    hub.requests.clear()
    assert_same(read_all(open_checkpoint(REPO, revision=commit)), tensors)
    assert not hub.requests


def test_a_cache_that_huggingface_hub_filled_works_offline(hub, commit, tensors, model, monkeypatch):
    snapshot = snapshot_download(REPO)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    checkpoint = open_checkpoint(REPO)
    assert_same(read_all(checkpoint), tensors)
    assert checkpoint.folder.sha256(SHARD) == hashlib.sha256((model / SHARD).read_bytes()).hexdigest()
    assert_same(read_all(open_checkpoint(snapshot)), tensors)


def test_huggingface_hub_accepts_the_cache_afterwards(hub, commit):
    read_all(open_checkpoint(REPO))
    cache = scan_cache_dir(constants.HF_HUB_CACHE)
    assert not cache.warnings
    assert [set(repo.refs) for repo in cache.repos] == [{"main"}]


def test_the_hubs_checksums(hub, commit, model):
    folder = open_checkpoint(REPO).folder
    assert folder.sha256(SHARD) == hashlib.sha256((model / SHARD).read_bytes()).hexdigest()
    assert folder.sha256("config.json") is None
    assert set(folder.filenames()) == {path.name for path in model.iterdir()}


def test_gated_private_missing_and_offline_each_have_a_message(hub, commit, tensors, monkeypatch):
    with refused("acme/absent was not found on the Hub", "local path acme/absent does not exist"):
        open_checkpoint("acme/absent")
    hub.repos[REPO].token = "hf_dummy"
    with refused("or is private", "HF_TOKEN"):
        open_checkpoint(REPO)
    hub.repos[REPO].gated = True
    for source in (REPO, f"hf://{REPO}"):
        with refused("is gated", "Request access"):
            open_checkpoint(source)
    monkeypatch.setenv("HF_TOKEN", "hf_dummy")
    assert_same(read_all(open_checkpoint(REPO)), tensors)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with refused("acme/other is not in the local cache", "offline mode is on"):
        open_checkpoint("acme/other")


@pytest.mark.parametrize("path", ["/revision/", SHARD])
@pytest.mark.parametrize("fault", [faults.status(503), faults.status(429), faults.drop_connection, faults.drop_in_body])
def test_transient_failures_are_retried(hub, commit, tensors, path, fault):
    hub.inject(fault, path=path, times=2)
    assert_same(read_all(open_checkpoint(REPO)), tensors)


@pytest.mark.parametrize(("method", "path"), [("GET", "/tree/"), ("HEAD", SHARD), ("GET", SHARD)])
def test_listings_and_downloads_are_retried(hub, commit, tensors, monkeypatch, method, path):
    def fail_unless_ranged(request, honest):
        return honest(request) if "Range" in request.headers else faults.Reply(503)

    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    hub.inject(fail_unless_ranged, path=path, method=method, times=3)
    assert_same(read_all(open_checkpoint(REPO)), tensors)


def test_retries_are_bounded(hub, commit):
    hub.inject(faults.status(503), path="/api/models")
    with refused(REPO, "cannot be reached", "503"):
        open_checkpoint(REPO)
    assert sum("/api/models" in request.path for request in hub.requests) == retry.ATTEMPTS


def test_the_cache_serves_when_the_hub_is_down(hub, commit, tensors, caplog):
    read_all(open_checkpoint(REPO))
    hub.inject(faults.drop_connection)
    assert_same(read_all(open_checkpoint(REPO)), tensors)
    assert commit in caplog.text


def test_a_hub_that_ignores_range_is_downloaded_from(hub, commit, tensors):
    hub.inject(faults.ignore_range, path=".safetensors")
    with refused("ignores Range"):
        open_checkpoint(f"hf://{REPO}")
    assert_same(read_all(open_checkpoint(REPO)), tensors)


def test_a_signed_address_is_used_until_it_expires_and_gets_no_token(hub, commit, model, tensors, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_dummy")
    with faults.WebServer() as cdn:
        cdn.put(SHARD, (model / SHARD).read_bytes())
        hub.inject(faults.status(302, Location=f"{cdn.url}/{SHARD}?signature=x"), path=SHARD)
        checkpoint = open_checkpoint(f"hf://{REPO}")
        assert_same(read_all(checkpoint), tensors)
        cdn.inject(faults.status(403), times=1)
        assert_same(read_all(checkpoint), tensors)
    assert sum(SHARD in request.path for request in hub.requests) == 2
    assert not any("Authorization" in request.headers for request in cdn.requests)


def test_an_open_checkpoint_keeps_its_revision(hub, commit):
    checkpoint = open_checkpoint(REPO)
    assert all(open_checkpoint(checkpoint, revision=same) is checkpoint for same in (None, "main", commit))
    with refused("revision='v2'"):
        open_checkpoint(checkpoint, revision="v2")


def test_a_shard_that_the_commit_lacks(hub, model):
    (model / SHARD).unlink()
    hub.commit(REPO, model)
    with refused(SHARD, "is missing at commit"):
        open_checkpoint(REPO)


def test_pickles_and_adapters(hub, tensors, tmp_path):
    hub.commit(REPO, write_model(tmp_path / "bin", tensors, shards=2, stem="pytorch_model", suffix=".bin"))
    checkpoint = open_checkpoint(REPO)
    assert hub.downloads() == {"config.json", "pytorch_model.bin.index.json"}
    assert_same(read_all(checkpoint), tensors)

    hub.commit("acme/lora", {"adapter_model.safetensors": save(tensors), "adapter_config.json": b'{"r": 4}'})
    assert open_adapter_files("acme/lora").read_json("adapter_config.json") == {"r": 4}
    with refused("lora="):
        open_checkpoint("acme/lora")


def test_an_hf_url_is_read_in_place(hub, model, tensors, tmp_path):
    shutil.copytree(model, tmp_path / "repo" / "step 2")
    hub.commit(REPO, tmp_path / "repo")
    for source in (f"hf://{REPO}/step 2", f"hf://{REPO}@main/step 2/{INDEX}"):
        assert_same(read_all(open_checkpoint(source)), tensors)
    assert not hub.downloads()
    assert not list((tmp_path / "cache").glob("models--*"))


@pytest.mark.parametrize(
    "source", ["./modle", "modle", "model/sub", "../x/y", "a/b/c", "modle.safetensors", "~/no such"]
)
def test_a_mistyped_path_never_reaches_the_network(hub, model, monkeypatch, source):
    monkeypatch.chdir(model.parent)
    with refused(f"the local path {source} does not exist") as caught:
        open_checkpoint(source)
    assert ("did you mean 'model'" in str(caught.value)) == source.endswith("modle")
    open_checkpoint("model")
    assert not hub.requests


def test_a_revision_makes_a_hub_id_of_a_near_path(hub, commit, tmp_path, monkeypatch):
    (tmp_path / "acme").mkdir()
    monkeypatch.chdir(tmp_path)
    with refused("revision='main'"):
        open_checkpoint(REPO)
    assert open_checkpoint(REPO, revision="main").revision == commit
