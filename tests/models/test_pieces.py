"""Each shared piece gives transformers' logits from the ranks' shares, and does not with two segments swapped."""

import copy
from functools import cache

import pytest
import torch

import weightlib as wl
from tests.lora.adapters import assert_close, train
from tests.models.pieces import OTHERS, PIECES, build
from tests.models.stored import assert_same_fused, in_memory, read
from tests.support.lockstep import lockstep_error
from tests.support.tiny import assert_same

EVERY_TYPE = [*PIECES, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    @cache
    def get(name):
        model, folder = build(name), tmp_path_factory.mktemp(name)
        model.save_pretrained(folder)
        return model, folder

    return get


@pytest.mark.parametrize("name", EVERY_TYPE)
def test_logits(built, name):
    model, folder = built(name)
    assert lockstep_error(model, folder, tp_size=4) < 1e-4
    assert lockstep_error(model, folder, tp_size=2, ep_size=2) < 1e-4


@pytest.mark.parametrize("name", EVERY_TYPE)
def test_the_comparison_notices_neighbouring_segments_being_swapped(built, name):
    model, folder = built(name)
    counts = {}

    def count(tensor, segments):
        counts[tensor.split(".", 3)[-1]] = len(segments)
        return segments

    lockstep_error(model, folder, tp_size=2, tamper=count)
    # The FFN's segments are the same in every family, so they count only where there are no others.
    counts = {kind: total for kind, total in counts.items() if not kind.startswith("mlp.")} or counts
    assert counts
    for kind, first in ((kind, n) for kind, total in counts.items() for n in range(total - 1) if "bias" not in kind):

        def swap(tensor, segments, kind=kind, first=first):
            if tensor.split(".", 3)[-1] != kind:
                return segments
            axis, pair = int(".experts." in tensor), segments[first : first + 2]
            swapped = torch.cat(pair[::-1], axis).split([segment.shape[axis] for segment in pair], axis)
            return [*segments[:first], *swapped, *segments[first + 2 :]]

        assert not lockstep_error(model, folder, tp_size=2, tamper=swap) < 1e-3, (kind, first)


@pytest.mark.parametrize("name", EVERY_TYPE)
def test_the_saved_and_the_live_names_give_the_same(built, name):
    model, folder = built(name)
    tensors, config = read(folder)
    assert_same(wl.load(folder), tensors)
    assert_same_fused(in_memory(model.state_dict(), config), folder, vision=False, pp_size=2, pp_rank=1)


@pytest.mark.parametrize(
    ("name", "tp_size", "modules", "ranks"),
    [
        ("minimax_m2", 4, {"self_attn.q_norm", "self_attn.k_norm"}, range(4)),
        ("minimax_m2", 1, set(), None),
        ("nemotron_h", 4, {"mamba.norm"}, range(2, 4)),
        ("nemotron_h", 2, set(), None),
        ("qwen3_next", 4, set(), None),
    ],
)
def test_reductions_name_the_norms_that_span_ranks(built, name, tp_size, modules, ranks):
    options = {"tp_size": tp_size, "tp_rank": tp_size - 1}
    reductions = wl.plan(built(name)[1], layout="fused", **options).share.reductions
    assert {module.split(".", 3)[-1]: group for module, group in reductions.items()} == dict.fromkeys(modules, ranks)
    stored = wl.plan(built(name)[1], **options)
    assert len(stored.share.reductions) == len(reductions)
    assert {f"{module}.weight" for module in stored.share.reductions} <= set(stored.names)


def test_values_that_are_keys_follow_an_update_and_an_adapter(built, tmp_path):
    model, folder = built("gemma4_text")
    options = {"layout": "fused", "tp_size": 2, "tp_rank": 1}
    adapted = train(copy.deepcopy(model), tmp_path / "adapter", target_modules=["k_proj"])
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    expected = wl.load(tmp_path / "merged", **options)
    assert_close(wl.load(folder, lora=tmp_path / "adapter", **options), expected)
    weights = wl.load(folder, **options)
    weights.reload({name: t for name, t in read(tmp_path / "merged")[0].items() if "k_proj" in name}, partial=True)
    assert_same(weights, expected)
