"""The checkpoint layout is the fused layout's cut, under the stored names and in the stored order."""

import pytest
import torch

import weightlib as wl
from tests.models.stored import in_memory, read
from tests.support.models import MODELS
from tests.support.tiny import assert_same

RANKS = [
    {"tp_size": 2, "tp_rank": 1},
    {"tp_size": 4, "tp_rank": 2, "ep_size": 3, "ep_rank": 1, "moe_tp_size": 2, "pp_size": 2, "pp_rank": 1},
    {"tp_size": 2, "hidden_tp_size": 2, "hidden_tp_rank": 1, "ffn_tp_size": 5, "ffn_tp_rank": 4, "pad": True},
]


@pytest.mark.parametrize("name", MODELS)
def test_an_uncut_load_is_the_file(saved, name):
    folder = saved(name)[1]
    assert_same(wl.load(folder), read(folder)[0])


@pytest.mark.parametrize("rank", RANKS, ids=["tp", "ep and pp", "2d and padding"])
@pytest.mark.parametrize("name", MODELS)
def test_both_layouts_hold_the_same_elements(saved, name, rank):
    tensors, config = read(saved(name)[1])
    # Every element is its own number, and only padding is zero.
    start = 1
    for key, tensor in tensors.items():
        tensors[key] = torch.arange(start, start + tensor.numel()).float().view(tensor.shape)
        start += tensor.numel()
    # The layouts pad a vocabulary differently.
    options = rank | {"split_vocab": False}
    stored, fused = (
        wl.load(in_memory(tensors, config), layout=layout, **options) for layout in ("checkpoint", "fused")
    )
    assert torch.equal(_elements(stored), _elements(fused))
    assert stored.share == fused.share
    for key, share in stored.items():
        whole = tensors.get(key)
        if whole is None:
            assert key == "lm_head.weight" and config["tie_word_embeddings"]
            continue
        real = (share[share > 0] - whole.min()).long()
        kept = [index.unique() for index in torch.unravel_index(real, whole.shape)]
        expected = whole[torch.meshgrid(*kept, indexing="ij")]
        unpadded = share[torch.meshgrid(*(i.unique() for i in share.nonzero(as_tuple=True)), indexing="ij")]
        assert torch.equal(unpadded, expected), key


def _elements(weights):
    values = torch.cat([tensor.flatten() for tensor in weights.values()]).unique()
    return values[values > 0]
