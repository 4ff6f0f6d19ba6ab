"""Single declarations, loaded without a family."""

import pytest
import torch
from safetensors.torch import save_file

import weightlib as wl
from tests.support import tiny
from weightlib import AtomicWeight, CkptWeightInfo, LoadConfig
from weightlib.splits import Even, Fused, Heads

A, B = torch.arange(24.0).view(4, 6), torch.arange(100.0, 124.0).view(4, 6)
RANK_1 = LoadConfig(tp_size=2, tp_rank=1)


def test_templates_and_spellings():
    weight = AtomicWeight("out.{i}", [CkptWeightInfo(["old.{i}", "new.{i_1}"])])
    tiny.assert_same(weight.load({"new.3": A, "new.2": B}, 2, "cpu", LoadConfig()), {"out.2": A})
    with pytest.raises(wl.DeclarationError, match="layer_id"):
        weight.load({"new.3": A})


def test_a_composite_loads_all_of_its_weights_and_skips_absent_optional_ones():
    block = wl.CompositeWeight(
        "block",
        [
            AtomicWeight("rows", [CkptWeightInfo("a")], split=(Even(), None)),
            wl.CompositeWeight("inner", [AtomicWeight("columns", [CkptWeightInfo("b")], split=(4, Even()))]),
            AtomicWeight("bias", [CkptWeightInfo("c", optional=True)]),
        ],
    )
    tiny.assert_same(block.load({"a": A, "b": B}, 0, "cpu", RANK_1), {"rows": A[2:], "columns": B[:, 3:]})


def test_any_axis_can_be_cut():
    cube = torch.arange(48.0).view(2, 4, 6)
    for axis in range(3):
        split = [Even() if n == axis else None for n in range(3)]
        found = AtomicWeight("x", [CkptWeightInfo("cube")], split=split).load({"cube": cube}, 0, "cpu", RANK_1)
        assert torch.equal(found["x"], cube.chunk(2, axis)[1])


def test_half_of_a_fused_weight_is_an_error_even_if_optional():
    weight = AtomicWeight("ab", [CkptWeightInfo("a"), CkptWeightInfo("b", optional=True)])
    with pytest.raises(wl.CheckpointError, match="b is missing"):
        weight.load({"a": A})


def test_parts_of_different_dtypes_lose_nothing():
    weight = AtomicWeight("ab", [CkptWeightInfo("a"), CkptWeightInfo("b")])
    a, b = (A * 1e30).bfloat16(), (B + 0.125).half()
    tiny.assert_same(weight.load({"a": a, "b": b}), {"ab": torch.cat([a.float(), b.float()])})


def test_experts_are_stacked_and_a_gap_is_an_error():
    weight = AtomicWeight("experts", [CkptWeightInfo("e.{expert_id}.weight")])
    stored = {f"e.{n}.weight": A + n for n in range(5)}
    found = weight.load(stored, 0, "cpu", LoadConfig(ep_size=2, ep_rank=1))
    tiny.assert_same(found, {"experts": torch.stack([A + 3, A + 4])})
    del stored["e.2.weight"]
    with pytest.raises(wl.CheckpointError, match=r"e\.2\.weight is missing"):
        weight.load(stored)


@pytest.mark.parametrize("rank", [0, 1])
def test_the_copy_tier_equals_the_whole_tensor_tier(tmp_path, rank):
    source = tiny.save(tmp_path, {"q": A.T.contiguous(), "k": B[:2].T.contiguous()})
    infos = [CkptWeightInfo(name, transposed=True) for name in "qk"]
    split = (Fused(q=Heads(2, 2), k=Heads(1, 2, replicate=True)), 6)
    options = LoadConfig(tp_size=2, tp_rank=rank, dtype="bfloat16")
    expected = {"qk": torch.cat([A.chunk(2)[rank], B[:2]]).bfloat16()}

    def by_hand(whole, config):
        return torch.cat([whole[:4].chunk(config.tp_size)[config.tp_rank], whole[4:]])

    for weight in (
        AtomicWeight("qk", infos, split=split),
        AtomicWeight("qk", infos, torch.cat, split=split),
        AtomicWeight("qk", infos, split_func=by_hand),
        AtomicWeight("qk", [CkptWeightInfo(n) for n in "qk"], lambda ts: torch.cat(ts, 1).T, split_func=by_hand),
    ):
        found = weight.load(source, 0, "cpu", options)
        tiny.assert_same(found, expected)
        assert found["qk"].is_contiguous()


def test_a_process_fun_runs_once_on_real_data_and_sees_every_expert():
    calls = []

    def largest(tensors):
        calls.append(len(tensors))
        return torch.tensor([max(tensor.item() for tensor in tensors)])

    weight = AtomicWeight("scale", [CkptWeightInfo("e.{expert_id}.scale")], largest)
    stored = {f"e.{n}.scale": torch.tensor(float(n)) for n in range(4)}
    assert weight.load(stored, 0, "cpu", LoadConfig(ep_size=2))["scale"].tolist() == [3.0]
    assert calls == [4]


def test_pieces_in_several_files_need_a_way_to_be_joined(tmp_path):
    save_file({"w": A}, tmp_path / "consolidated.00.safetensors")
    save_file({"w": B}, tmp_path / "consolidated.01.safetensors")
    expected = {"w": torch.cat([A, B], 1)[2:]}
    merged = AtomicWeight("w", [CkptWeightInfo("w", lambda pieces: torch.cat(pieces, 1))], split=(Even(), 12))
    tiny.assert_same(merged.load(tmp_path, 0, "cpu", RANK_1), expected)
    joined = AtomicWeight("w", [CkptWeightInfo("w", in_pieces=True)], split=(Even(4), 12))
    tiny.assert_same(joined.load(tmp_path, 0, "cpu", RANK_1), expected)
    with pytest.raises(wl.CheckpointError, match="duplicate"):
        AtomicWeight("w", [CkptWeightInfo("w")]).load(tmp_path)
    with pytest.raises(wl.CheckpointError, match=r"copies of w .* differ"):
        AtomicWeight("w", [CkptWeightInfo("w", in_pieces=True)], split=(4, 6)).load(tmp_path)


def test_the_device_hook_runs_last_on_the_share():
    block = wl.CompositeWeight(
        "linear",
        [
            AtomicWeight("up.weight", [CkptWeightInfo("a")], split=(Even(), None)),
            AtomicWeight("up.bias", [CkptWeightInfo("b")], split=(Even(),)),
        ],
    )

    def repack(module, tensors):
        return {f"{module}.packed": torch.cat([tensors["up.weight"], tensors["up.bias"][:, None]], 1)}

    found = block.load({"a": A, "b": B[:, 0]}, 0, "cpu", RANK_1.replace(dtype="float16"), post_process=repack)
    tiny.assert_same(found, {"up.packed": torch.cat([A[2:], B[2:, :1]], 1).half()})


def test_one_name_for_two_weights_is_an_error():
    twice = wl.CompositeWeight("twice", [AtomicWeight("x", [CkptWeightInfo(name)]) for name in "ab"])
    with pytest.raises(wl.DeclarationError, match="output name x"):
        twice.load({"a": A, "b": B})


@pytest.mark.parametrize(
    "declare",
    [
        lambda: AtomicWeight("x", ["a"]),
        lambda: AtomicWeight("x", CkptWeightInfo("a")),
        lambda: AtomicWeight("x", [CkptWeightInfo("a")], split=Even()),
        lambda: Fused(q=32),
        lambda: Even(over="tp_size"),
    ],
)
def test_a_mistaken_declaration_is_refused_when_it_is_made(declare):
    with pytest.raises(wl.DeclarationError):
        declare()
