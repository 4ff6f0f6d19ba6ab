import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh

import weightlib as wl


@pytest.fixture
def launch(monkeypatch):
    def config(rank, world, gpus=0, **options):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        for name, value in {"RANK": rank, "WORLD_SIZE": world, "LOCAL_RANK": rank % 8}.items():
            monkeypatch.setenv(name, str(value))
        return wl.LoadConfig.from_env(**options)

    return config


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"tp_size": 16, "tp_rank": 13, "dp_size": 1}),
        ({"tp_size": 4}, {"tp_rank": 1, "dp_size": 4, "dp_rank": 3}),
        ({"pp_size": 2}, {"tp_size": 8, "tp_rank": 5, "pp_rank": 1}),
        ({"tp_size": 4, "pp_size": 2}, {"tp_rank": 1, "pp_rank": 1, "dp_size": 2, "dp_rank": 1}),
        ({"tp_size": 4, "pp_size": 2, "ep_size": 8}, {"ep_size": 8, "ep_rank": 5}),
        ({"tp_size": 1, "ep_size": 4, "moe_tp_size": 2}, {"dp_rank": 13, "ep_rank": 2, "moe_tp_rank": 1}),
        ({"tp_size": 2, "ffn_tp_size": 8, "layout": "fused"}, {"ffn_tp_rank": 5, "layout": "fused"}),
    ],
    ids=str,
)
def test_ranks_from_the_environment(launch, options, expected):
    config = launch(13, 16, **options)
    assert {name: getattr(config, name) for name in expected} == expected


def test_the_local_rank_picks_the_gpu(launch):
    assert launch(13, 16).device == torch.device("cpu")
    assert launch(13, 16, gpus=8).device == torch.device("cuda:5")
    assert launch(13, 16, gpus=1).device == torch.device("cuda:0")
    assert launch(13, 16, gpus=8, device="cpu").device == torch.device("cpu")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp_size": 3}, "WORLD_SIZE=16"),
        ({"tp_size": 2, "dp_size": 2}, "WORLD_SIZE=16"),
        ({"pp_size": 2, "ep_size": 16}, "must divide the 8"),
        ({"tp_size": 0}, "tp_size"),
        ({"pt_size": 2}, "unknown option"),
    ],
)
def test_sizes_that_do_not_fit(launch, options, message):
    with pytest.raises(wl.ConfigError, match=message):
        launch(0, 16, **options)


def test_no_launcher(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(wl.ConfigError, match=r"RANK is not set.*torchrun"):
        wl.LoadConfig.from_env()


def from_mesh(group, names, *fields):
    config = wl.LoadConfig.from_device_mesh(init_device_mesh("cpu", (2, 2), mesh_dim_names=names))
    return tuple(getattr(config, field) for field in fields)


def test_ranks_from_a_device_mesh(job):
    assert job.run(from_mesh, ("pp", "tp"), "pp_rank", "tp_rank") == [(0, 0), (0, 1), (1, 0), (1, 1)]
    replicas = job.run(from_mesh, ("dp_replicate", "dp_shard"), "dp_rank", "dp_size", "tp_size")
    assert replicas == [(rank, 4, 1) for rank in range(4)]


@pytest.mark.parametrize(("names", "message"), [(None, "named dimensions"), (("rows", "tp"), "['rows']")])
def test_a_mesh_whose_meaning_is_unknown(job, names, message):
    for error in job.outcomes(from_mesh, names):
        assert isinstance(error, wl.ConfigError)
        assert message in str(error)
