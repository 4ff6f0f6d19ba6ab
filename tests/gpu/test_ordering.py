import pytest
import torch

import weightlib as wl
from tests.gpu import inputs, orderings
from tests.support import tiny

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("program", orderings.PROGRAMS)
def test_work_is_ordered_against_the_callers_stream(tmp_path, program):
    orderings.run(program, tmp_path)


@pytest.mark.real_gpu
def test_a_reload_from_the_gpu_keeps_a_cuda_graph_valid(tmp_path):
    tiny.save_llama(tmp_path)
    weights = wl.load(tmp_path, device="cuda", layout="fused")
    graph, norm = torch.cuda.CUDAGraph(), weights["model.norm.weight"]
    with torch.cuda.graph(graph):
        doubled = norm * 2
    new = tiny.llama_tensors(tiny.llama_config(), seed=1)
    weights.reload(inputs.on_gpu(new))
    graph.replay()
    assert torch.equal(doubled.cpu(), new["model.norm.weight"] * 2)
