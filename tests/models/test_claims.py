"""What a config merely claims costs no time, and what files merely repeat is loaded once."""

import pytest
import torch

import weightlib as wl
from tests.models.stored import assert_same_fused, in_memory
from tests.models.test_meta_llama import CONFIG, TENSORS, meta_tensors, save_meta


@pytest.mark.parametrize("model_type", ["llama", "mixtral", "meta_llama"])
def test_the_search_for_problems_stops(model_type):
    last = dict.fromkeys(["model.layers.4095.x", "layers.4095.x"], torch.ones(1))
    claims = {"model_type": model_type, "num_hidden_layers": 4096, "num_local_experts": 65536}
    with pytest.raises(wl.CheckpointError, match=r"At least \d+ problems") as caught:
        wl.plan(in_memory(TENSORS | last, CONFIG | claims))
    assert len(caught.value.problems) < 5000


def test_meta_files_that_outnumber_the_kv_heads_and_repeat_them(tmp_path):
    paths = sorted(save_meta(tmp_path, 4).glob("*.pth"))
    for n, path in enumerate(paths):
        heads = {k: t.chunk(2)[n // 2].clone() for k, t in meta_tensors().items() if ".wk." in k or ".wv." in k}
        torch.save(torch.load(path) | heads, path)
    for size, rank in [(1, 0), (2, 1), (4, 1), (4, 2)]:
        assert_same_fused(tmp_path, in_memory(TENSORS, CONFIG), tp_size=size, tp_rank=rank)
    torch.save(torch.load(paths[1]) | heads, paths[1])
    with pytest.raises(wl.CheckpointError, match=r"copies of layers\.\d\.attention\.w[kv]\.weight .* differ"):
        wl.load(tmp_path)
