from contextlib import closing

import pytest
import torch

from tests.cluster.job import Job
from tests.cluster.shares import stored_bytes
from tests.gpu import inputs, ranks
from tests.lora import adapters
from tests.support import tiny

pytestmark = pytest.mark.gpu
NCCL = ["nccl", "cpu:gloo,cuda:nccl"]


@pytest.mark.parametrize("backend", [*NCCL, "gloo"])
def test_ranks_get_what_each_would_alone(tmp_path, backend):
    model, moe = tmp_path / "model", tmp_path / "moe"
    tensors = tiny.save_llama(model, shards=3, attention_bias=True)
    inputs.save_moe(moe)
    lora = adapters.save(tmp_path / "adapter", inputs.factors(tensors))
    # NCCL refuses two ranks on one GPU.
    size = 2 if backend == "gloo" else min(torch.cuda.device_count(), 2)
    with closing(Job(size, tmp_path, backend=backend)) as job:
        assert sum(job.run(ranks.load_together, model, dp_size=size)) == stored_bytes(model)
        job.run(ranks.load_together, model, tp_size=size, layout="fused", dtype="bfloat16")
        job.run(ranks.load_together, moe, tp_size=size, layout="fused")
        job.run(ranks.load_together, model, dp_size=size, quantize="fp8_channel")
        job.run(ranks.load_together, model, tp_size=size, lora=lora, compute="cpu")
        job.run(ranks.merge_on_the_cpu, model, tensors)


@pytest.mark.parametrize("backend", ["gloo", *NCCL * (torch.cuda.device_count() > 1)])
def test_a_server_gets_a_trainers_weights(tmp_path, backend):
    with closing(Job(2, tmp_path, backend=backend)) as job:
        job.run(ranks.sync)
        job.run(ranks.sync, delta=True, dtype="bfloat16", layout="fused")
        job.run(ranks.sync, quantize="int8_channel", layout="fused")
        job.run(ranks.sync, quantize="int8_channel", compute="cpu")


@pytest.mark.simulated
@pytest.mark.parametrize("backend", NCCL)
def test_each_range_is_uploaded_once_through_the_ranks_own_gpu(tmp_path, backend):
    tiny.save_llama(tmp_path / "model", **inputs.WIDE)
    with closing(Job(2, tmp_path, backend=backend)) as job:
        for options in ({"dp_size": 2}, {"tp_size": 2}):
            for rank, (read, uploaded, contexts) in enumerate(job.run(ranks.count, tmp_path / "model", **options)):
                assert read <= uploaded < 1.02 * read  # The ranks' messages make up the rest.
                assert contexts == 1 << rank
