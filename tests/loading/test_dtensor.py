"""DTensor parameters. One process plays each rank in turn, over torch's fake process group."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing._internal.distributed.fake_pg import FakeStore

import weightlib as wl
from tests.support import tiny


@pytest.fixture(params=range(4))
def mesh(request):
    dist.init_process_group("fake", rank=request.param, world_size=4, store=FakeStore())
    # Names of its own keep torch's caches from handing this rank an earlier one's mesh.
    yield init_device_mesh("cpu", (2, 2), mesh_dim_names=(f"dp{request.param}", "tp"))
    dist.destroy_process_group()


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_each_rank_reads_what_torch_would_give_it(tmp_path, mesh, device):
    cases = {
        "uneven": ((7, 5), [Shard(0), Shard(1)]),
        "nested": ((3, 4), [Shard(0), Shard(0)]),
        "replicated": ((4, 6), [Replicate(), Shard(1)]),
        "strided": ((8, 2), [_StridedShard(0, split_factor=2), Shard(0)]),
    }
    tensors = {
        name: torch.arange(1.0, 1 + rows * columns).view(rows, columns) for name, ((rows, columns), _) in cases.items()
    }
    module, expected = nn.Module(), {}
    for name, (shape, placements) in cases.items():
        expected[name] = distribute_tensor(tensors[name], mesh, placements, src_data_rank=None).to_local()
        local = torch.zeros_like(expected[name], device=device)
        empty = DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=(shape[1], 1))
        module.register_parameter(name, nn.Parameter(empty))
    report = wl.load_into(module, tiny.save(tmp_path, tensors))
    tiny.assert_same({name: found.to_local().detach() for name, found in module.named_parameters()}, expected)
    assert [list(found.placements) for found in module.parameters()] == [placements for _, placements in cases.values()]
    assert report.stats.bytes_kept == sum(tensor.nbytes for tensor in expected.values())


def test_a_partial_placement_is_refused(mesh):
    module = nn.Module()
    module.weight = nn.Parameter(DTensor.from_local(torch.zeros(2), mesh, [Partial(), Replicate()]))
    with pytest.raises(wl.SplitError, match="Shard or Replicate"):
        wl.load_into(module, {"weight": torch.ones(2)})
