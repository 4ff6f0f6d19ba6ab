"""A pre-sharded folder in a group, and as the source of a reload."""

import shutil

import pytest

import weightlib as wl
from tests.cluster.shares import compare_with_alone, config_for, stored_bytes
from tests.cluster.test_loading import filling
from tests.cluster.test_resources import over_http
from tests.support.http_server import WebServer
from tests.support.samples import DATA
from tests.support.tiny import assert_same, save_llama
from weightlib.tools import shard

ALONE = {"rank": 0, "world_size": 1}


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    """Two steps of one training run, each also sharded for TP 2."""
    root = tmp_path_factory.mktemp("steps")
    for seed in (0, 1):
        save_llama(root / f"step{seed}", seed=seed, attention_bias=True)
        shard(root / f"step{seed}", root / f"tp{seed}", tp_size=2, **ALONE)
    return root


@pytest.mark.parametrize("quota", [None, 5001])
def test_replicas_read_their_file_once(job, steps, quota):
    assert sum(job.run(compare_with_alone, steps / "tp0", quota, tp_size=2)) == stored_bytes(steps / "tp0")


def test_expert_ranks_share_the_dense_files(job):
    folder = DATA / "presharded-v1"
    assert sum(job.run(compare_with_alone, folder, tp_size=2, ep_size=2)) == stored_bytes(folder)


def test_from_a_server(job, llama, tmp_path):
    shard(llama, tmp_path, tp_size=2, layout="fused", **ALONE)
    with WebServer() as server:
        for file in tmp_path.iterdir():
            server.put(f"model/{file.name}", file.read_bytes())
        assert sum(job.run(over_http, f"{server.url}/model", tmp_path, tp_size=2)) == stored_bytes(tmp_path)


def from_own_folder(group, folders, **options):
    return compare_with_alone(group, folders[group.rank()], **options)


@pytest.mark.parametrize("mmap", [False, True])
def test_a_host_needs_only_its_own_files(job, steps, tmp_path, mmap):
    folders = [shutil.copytree(steps / "tp0", tmp_path / str(rank)) for rank in (0, 1)]
    for rank, folder in enumerate(folders):
        (folder / f"dense-tp{1 - rank}.safetensors").unlink()
    counts = job.run(from_own_folder, folders, size=2, mmap=mmap)
    assert sum(counts) == (0 if mmap else stored_bytes(steps / "tp0"))


@pytest.mark.parametrize(("other", "message"), [("tp1", "differ in their checksums"), ("step0", "is pre-sharded")])
def test_shares_of_different_models_are_refused(job, steps, other, message):
    for error in job.outcomes(from_own_folder, [steps / "tp0", steps / other], size=2):
        assert isinstance(error, wl.WeightlibError) and message in str(error)


def test_load_into(job, steps):
    assert sum(job.run(filling, steps / "tp0", "cpu")) == stored_bytes(steps / "tp0")


def reloading(group, steps, first):
    config = config_for(group, tp_size=2)
    weights = wl.load(steps / first, config, group=group).reload(steps / "tp1", group=group)
    assert_same(weights, wl.load(steps / "step1", config))
    return weights.stats.bytes_read


@pytest.mark.parametrize("first", ["step0", "tp0"])
def test_reload(job, steps, first):
    assert sum(job.run(reloading, steps, first)) == stored_bytes(steps / "tp1")


@pytest.mark.parametrize(
    "other", [{"bias_on_rank0": True}, {"dtype": "float16"}, {"expert_placement": [[1], [0]]}], ids=str
)
def test_a_reload_never_takes_on_the_folders_options(tmp_path, other):
    source, options = DATA / "checksums-v1", {"tp_size": 2, "ep_size": 2, "layout": "fused"}
    shard(source, tmp_path, **options, **other, **ALONE)
    weights = wl.load(source, **options)
    with pytest.raises(wl.ConfigError, match=f"pre-sharded with {next(iter(other))}="):
        weights.reload(tmp_path)
    assert_same(weights, wl.load(source, **options))
