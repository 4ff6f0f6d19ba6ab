"""The real client, against a stand-in on loopback."""

import pytest

import weightlib as wl
from tests.support.hub_server import hub_error, running_hub
from tests.support.tiny import assert_same, save_llama
from tests.tools.helpers import assert_loads_like
from tests.tools.upload_server import UploadServer
from weightlib.checkpoint.places import retry
from weightlib.errors import WriteError
from weightlib.tools import publish, shard, verify

REPO = "acme/tiny"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(retry, "_FIRST_WAIT", 0.001)
    with running_hub(tmp_path / "cache", UploadServer()) as server:
        yield server


def test_a_branch_reads_back_and_repeating_changes_nothing(hub, model):
    (model / ".env").write_text("SECRET=1")
    first = publish(model, REPO, branch="step/100", collection="Runs")
    assert_same(wl.load(REPO, revision="step/100"), wl.load(model))
    assert hub.private[REPO] and list(hub.files(REPO, "main")) == [".gitattributes"]
    assert ".env" not in hub.files(REPO, "step/100")
    hub.requests.clear()
    assert publish(model, REPO, branch="step/100", collection="Runs") == first
    assert not [request for request in hub.requests if request.method == "PUT" or "/commit/" in request.path]
    assert hub.collections == {first.collection: [REPO]}


def test_a_branch_does_not_inherit_mains_weights(tmp_path, hub, model):
    save_llama(tmp_path / "old", seed=1)
    (tmp_path / "old/LICENSE").write_text("terms")
    publish(tmp_path / "old", REPO)
    assert publish(model, REPO, branch="new").removed == ("model.safetensors",)
    assert "LICENSE" in hub.files(REPO, "new")
    assert_same(wl.load(REPO, revision="new"), wl.load(model))
    assert_same(wl.load(REPO), wl.load(tmp_path / "old"))


def test_a_rank_downloads_only_its_own_presharded_file(tmp_path, hub, model):
    shard(model, tmp_path / "out", tp_size=2)
    publish(tmp_path / "out", REPO)
    wl.load(REPO, tp_size=2, tp_rank=1)
    assert {name for name in hub.downloads() if name.endswith(".safetensors")} == {"dense-tp1.safetensors"}
    assert_loads_like(REPO, model, tp_size=2)
    assert verify(REPO).ok


def test_busy_servers_and_a_lost_reply_are_retried_without_a_second_commit(hub, model):
    def lost_reply(request, honest):
        honest(request)
        return hub_error(503, "Busy")

    hub.inject(lambda *_: hub_error(429, "Busy"), path="/repos/create", method="POST", times=2)
    hub.inject(lambda *_: hub_error(502, "Busy"), path="/branch/", method="POST", times=2)
    hub.inject(lost_reply, path="/commit/", method="POST", times=1)
    assert publish(model, REPO, branch="b").commit == hub.repos[REPO].refs["b"]
    assert len(hub.repos[REPO].commits) == 2


@pytest.mark.parametrize(("status", "attempts", "remedy"), [(401, 1, "hf auth login"), (503, 6, "again")])
def test_failures_end_in_one_error(hub, model, status, attempts, remedy):
    hub.inject(lambda *_: hub_error(status, "No"), path="/repos/create", method="POST")
    with pytest.raises(WriteError, match=f"cannot create {REPO}.*{remedy}"):
        publish(model, REPO)
    assert sum(request.method == "POST" for request in hub.requests) == attempts


def test_other_ranks_bad_names_and_incomplete_folders_send_nothing(tmp_path, hub, model, monkeypatch):
    shard(model, tmp_path / "out", tp_size=2, rank=0, world_size=2)
    with pytest.raises(wl.CheckpointError, match="is incomplete"):
        publish(tmp_path / "out", REPO)
    with pytest.raises(wl.ConfigError, match="a/b/c"):
        publish(model, "a/b/c")
    monkeypatch.setenv("RANK", "1")
    assert publish(model, REPO).commit is None
    assert hub.requests == []
