"""Declarations in rtp-llm's style. The weights are those of docs/rtp-llm.md."""

from functools import partial, partialmethod
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

import weightlib as wl
from tests.support import tiny
from tests.test_docs import BLOCK, ROOT
from weightlib import AtomicWeight, CkptWeightInfo, LoadConfig, MMAtomicWeight
from weightlib.splits import Even, Fused, Heads

CONFIG = {"hidden_size": 256, "num_attention_heads": 8, "num_key_value_heads": 2, "num_experts": 4}
SHAPES = {"self_attn.q_proj": (256, 256), "self_attn.k_proj": (64, 256), "self_attn.v_proj": (64, 256)}
SHAPES |= {"self_attn.o_proj": (256, 256), "moe.gate": (4, 256)}
for _owner, _width in [("mlp", 512), *((f"moe.experts.{n}", 128) for n in range(4))]:
    SHAPES |= {f"{_owner}.{x}_proj": (_width, 256) for x in ("gate", "up")} | {f"{_owner}.down_proj": (256, _width)}
MESHES = [
    {},
    *({"tp_size": size, "tp_rank": rank} for size in (2, 4) for rank in range(size)),
    *({"tp_size": 4, "tp_rank": r, "ffn_tp_size": 2, "ep_size": 4, "ep_rank": r} for r in range(4)),
]
W = torch.arange(24.0).view(4, 6)
RANK_1 = LoadConfig(tp_size=2, tp_rank=1)
O_PROJ = "model.layers.0.self_attn.o_proj.weight"


@pytest.fixture(scope="module")
def page():
    code = "".join(BLOCK.findall((ROOT / "docs/rtp-llm.md").read_text()))
    namespace = {"__name__": "rtp_page"}
    exec(code.partition("\nconfig = ")[0], namespace)
    return SimpleNamespace(**namespace)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    tensors = {f"model.layers.0.{name}.weight": torch.randn(shape).bfloat16() for name, shape in SHAPES.items()}
    return wl.open_checkpoint(tensors, config=CONFIG)


def adapter(*modules, **config):
    generator, tensors = torch.Generator().manual_seed(1), {}
    for module in modules:
        rank = config.get("rank_pattern", {}).get(module.rpartition(".")[2], 4)
        for factor, shape in ("A", (rank, SHAPES[module][1])), ("B", (SHAPES[module][0], rank)):
            # Small integers, so that sums are exact in any order.
            values = torch.randint(-4, 5, shape, generator=generator).float()
            tensors[f"base_model.model.model.layers.0.{module}.lora_{factor}.weight"] = values
    return wl.Adapter(tensors, config={"r": 4, "lora_alpha": 8, **config})


def group(parts):
    return wl.CompositeWeight("layer", {name: wl.CompositeWeight(name, weights) for name, weights in parts.items()})


@pytest.mark.parametrize("mesh", MESHES, ids=str)
@pytest.mark.parametrize("more", [{}, {"dtype": "float16"}, {"dtype": "float32", "lora": adapter(*SHAPES)}], ids=len)
def test_both_ways_give_the_same_bits(page, model, mesh, more):
    theirs = group(page.with_callables).load(model, 0, "cpu", LoadConfig(**mesh, **more))
    ours = group(page.with_strategies).load(model, 0, "cpu", LoadConfig(**mesh, **more, layout="rtp"))
    tiny.assert_same(theirs, ours)
    assert len(ours) == 8 and ours["router.weight"].dtype == torch.float32


@pytest.mark.parametrize("mesh", MESHES, ids=str)
def test_factors_made_by_functions_add_up_to_the_merged_share(page, model, mesh):
    lora = adapter("self_attn.q_proj", "self_attn.v_proj", rank_pattern={"v_proj": 2})
    weight, config = page.with_callables["attention"][0], LoadConfig(**mesh, dtype="float32")
    factors = weight.load_lora(model, 0, "cpu", config, lora)["qkv"][""]
    base, merged = (weight.load(model, 0, "cpu", config.replace(lora=one))["qkv.weight"] for one in (None, lora))
    assert torch.equal(base + factors.scale * factors.a @ factors.b, merged)


def test_experts_factors_come_in_the_order_of_a_process_fun(page, model):
    weight = MMAtomicWeight(
        "w2.weight",
        page.stored("moe.experts.{expert_id}.down_proj"),
        torch.stack,
        split_func=page.sp_moe_neg1,
        lora_a_process_func=torch.stack,
        lora_b_process_func=torch.stack,
        lora_a_split_func=page.sp_moe_neg1,
        lora_b_split_func=lambda tensor, config: tensor,
    )
    lora, config = adapter("moe.experts.1.down_proj", "moe.experts.3.down_proj"), RANK_1.replace(dtype="float32")
    factors = weight.load_lora(model, 0, "cpu", config, lora)["w2"][""]
    base, merged = (weight.load(model, 0, "cpu", config.replace(lora=one))["w2.weight"] for one in (None, lora))
    assert torch.equal(base + factors.scale * factors.b @ factors.a, merged)


def test_factors_follow_functions_that_change_nothing_and_no_others(page, model):
    lora, infos = adapter("self_attn.o_proj"), page.stored("self_attn.o_proj")
    plain = AtomicWeight("o.weight", [CkptWeightInfo(O_PROJ)], split=(None, Even()))
    expected = plain.load_lora(model, 0, "cpu", RANK_1, lora)["o"][""]
    for weight in (
        AtomicWeight("o.weight", infos, split=(None, Even())),
        AtomicWeight("o.weight", infos, page.identity, split=(None, Even())),
        MMAtomicWeight(
            "o.weight",
            infos,
            page.identity,
            split_func=page.ffn_sp_neg1,
            lora_a_split_func=page.ffn_sp_neg1,
            lora_b_split_func=page.sp_id,
        ),
    ):
        found = weight.load_lora(model, 0, "cpu", RANK_1, lora)["o"][""]
        assert found.a.equal(expected.a) and found.b.equal(expected.b) and found.scale == expected.scale
    for weight, remedy in (
        (AtomicWeight("o.weight", infos, lambda ts: ts[0].flip(0)), "lora_a_process_func"),
        (AtomicWeight("o.weight", [CkptWeightInfo(O_PROJ, lambda ts: ts[0].T)]), "lora_a_process_func"),
        (MMAtomicWeight("o.weight", infos, page.identity, split_func=page.sp_0), "lora_a_split_func"),
        (AtomicWeight("o.weight", infos, split=(None, Even()), lora_a_process_func=page.identity), "lora_a_split_func"),
    ):
        with pytest.raises(wl.AdapterError, match=remedy):
            weight.load_lora(model, 0, "cpu", RANK_1, lora)


def test_an_adapter_applies_to_what_a_merge_fun_joins(tmp_path, model):
    whole = wl.load(model)[O_PROJ]
    for n, piece in enumerate(whole.chunk(2, 1)):
        save_file({O_PROJ: piece.contiguous()}, tmp_path / f"consolidated.0{n}.safetensors")
    lora = adapter("self_attn.o_proj")
    joined = AtomicWeight("o.weight", [CkptWeightInfo(O_PROJ, partial(torch.cat, dim=1))], split=(Even(), None))
    plain = AtomicWeight("o.weight", [CkptWeightInfo(O_PROJ)], split=(Even(), None))
    config = RANK_1.replace(lora=lora)
    tiny.assert_same(joined.load(tmp_path, 0, "cpu", config), plain.load(model, 0, "cpu", config))
    found, expected = (w.load_lora(s, 0, "cpu", RANK_1, lora)["o"][""] for w, s in ((joined, tmp_path), (plain, model)))
    assert found.a.equal(expected.a) and found.b.equal(expected.b)


@pytest.mark.parametrize("scheme", ["fp8_tensor", "fp8_channel", "int4_group32"])
def test_quantizing_after_callables(page, model, scheme):
    config = RANK_1.replace(quantize=scheme, lora=adapter("self_attn.q_proj"))
    names = [f"model.layers.0.self_attn.{x}_proj.weight" for x in "qkv"]
    split = (Fused(q=Heads(8, 32), k=Heads(2, 32), v=Heads(2, 32)), None)
    expected = AtomicWeight("qkv.weight", [*map(CkptWeightInfo, names)], split=split).load(model, 0, "cpu", config)
    infos = [CkptWeightInfo(name, page.identity) for name in names]
    tiny.assert_same(AtomicWeight("qkv.weight", infos, split=split).load(model, 0, "cpu", config), expected)
    if scheme != "fp8_tensor":  # One scale would then span the three segments.
        by_hand = MMAtomicWeight("qkv.weight", infos, torch.cat, split_func=lambda t, **k: page.sp_head(t.T, **k).T)
        tiny.assert_same(by_hand.load(model, 0, "cpu", config), expected)
        config = RANK_1.replace(quantize=scheme, ep_size=2, ep_rank=1)
        theirs, ours = (
            way["moe"][1].load(model, 0, "cpu", config) for way in (page.with_callables, page.with_strategies)
        )
        tiny.assert_same(theirs, ours)


def test_a_weights_own_dtype():
    config = LoadConfig(dtype="float16", quantize="int8_channel")
    own = AtomicWeight("x.weight", [CkptWeightInfo("w")], data_type=torch.float64)
    tiny.assert_same(own.load({"w": W}, 0, "cpu", config), {"x.weight": W.double()})
    small = torch.full((2,), 2.0**-10).bfloat16()
    shifted = AtomicWeight("x", [CkptWeightInfo("w")], lambda ts: ts[0] + 1, torch.float32)
    tiny.assert_same(shifted.load({"w": small}, 0, "cpu", config), {"x": small.float() + 1})
    # Stating the stored dtype is how to take packed bits as they are.
    words = {"m.qweight": W.int()}
    raw = AtomicWeight("x", [CkptWeightInfo("m.qweight")], data_type=torch.int32, split=(Even(), None))
    tiny.assert_same(raw.load(words, 0, "cpu", RANK_1), {"x": W[2:].int()})
    with pytest.raises(wl.QuantError):
        AtomicWeight("x", [CkptWeightInfo("m.qweight")], data_type=torch.float32).load(words)


def test_a_generated_weight(page):
    for weight in (
        AtomicWeight("slopes", [], lambda _: torch.arange(4.0), torch.float64, split=(Heads(4),)),
        MMAtomicWeight("slopes", [], lambda _: torch.arange(4.0), torch.float64, page.sp_0),
    ):
        tiny.assert_same(weight.load({"w": W}, 0, "cpu", RANK_1), {"slopes": torch.tensor([2.0, 3.0]).double()})
        assert "slopes" in weight.load({"w": W}, 0, "cpu", LoadConfig(ignore="other"))
        assert not weight.load({"w": W}, 0, "cpu", LoadConfig(ignore="slopes"))
    with pytest.raises(wl.DeclarationError, match="process_fun"):
        AtomicWeight("slopes", [])


def test_the_keywords_of_a_split_function():
    seen = {}

    def record(t, **kwargs):
        seen.update(kwargs)
        return t

    quantized = CONFIG | {"quantization_config": {"quant_method": "gptq", "bits": 4}}
    config = LoadConfig(tp_size=4, tp_rank=3, ffn_tp_size=2, ep_size=8, ep_rank=5, dp_size=7, dp_rank=6)
    source = wl.open_checkpoint({"w": W}, config=quantized)
    MMAtomicWeight("x", [CkptWeightInfo("w")], split_func=partial(record, head_num=16)).load(source, 0, "cpu", config)
    ranks = {"tp": 4, "tp_rank": 3, "ep": 8, "ep_rank": 5, "dp": 7, "dp_rank": 6, "ffn_tp_size": 2, "ffn_tp_rank": 1}
    assert seen == ranks | {"hidden_size": 256, "head_num": 16, "head_num_kv": 2, "size_per_head": 32, "bits": 4}
    with pytest.raises(wl.ConfigError, match="needs head_num,"):
        MMAtomicWeight("x", [CkptWeightInfo("w")], split_func=lambda t, head_num: t[:head_num]).load({"w": W})
    with pytest.raises(wl.DeclarationError, match="by keyword"):
        MMAtomicWeight("x", [CkptWeightInfo("w")], split_func=lambda t, use_stack_weight: t)
    with pytest.raises(wl.DeclarationError, match="MMAtomicWeight"):
        AtomicWeight("x", [CkptWeightInfo("w")], split_func=lambda t, tp, tp_rank: t)


def test_get_split_func_is_used(page):
    class Rows(AtomicWeight):
        def _get_split_func(self):
            return page.sp_0

    tiny.assert_same(group({"g": [Rows("x", [CkptWeightInfo("w")])]}).load({"w": W}, 0, "cpu", RANK_1), {"x": W[2:]})


def scaled(self, tensor, device, load_config, factor):
    return {name: value * factor for name, value in tensor.items()}


METHODS = {
    "plain": lambda self, tensor, load_config: tensor,
    "partialmethod": partialmethod(scaled, factor=2),
    "partial": partial(scaled, None, factor=2),
    "static": staticmethod(lambda tensor, load_config: tensor),
}


@pytest.mark.parametrize("style", METHODS)
@pytest.mark.parametrize("stage", ["_split", "_load_raw_tensor", "_merge_lora", "_split_lora"])
def test_a_stage_that_would_be_skipped_is_an_error(stage, style):
    method = {stage: METHODS[style]}
    single = type("Single", (AtomicWeight,), method)("x", [CkptWeightInfo("w")])
    grouped = type("Group", (wl.CompositeWeight,), method)("g", [AtomicWeight("x", [CkptWeightInfo("w")])])
    for weight in (single, grouped, group({"g": [single]})):
        with pytest.raises(wl.DeclarationError, match=rf"{stage}, .* Use "):
            weight.load({"w": W}, 0, "cpu", RANK_1)


def test_hooks_may_be_partial_methods():
    class Doubled(AtomicWeight):
        _postprocess = partialmethod(scaled, factor=2)
        _get_split_func = partialmethod(lambda self, axis: lambda t, tp, tp_rank: t.chunk(tp, axis)[tp_rank], 1)

    tiny.assert_same(Doubled("x", [CkptWeightInfo("w")]).load({"w": W}, 0, "cpu", RANK_1), {"x": 2 * W[:, 3:]})


@pytest.mark.parametrize("name", ["_split", "_postprocess", "_get_split_func"])
def test_a_helper_that_only_shares_a_stages_name_is_left_alone(name):
    weight = type("Own", (AtomicWeight,), {name: lambda self, text: text.split()})("x", [CkptWeightInfo("w")])
    tiny.assert_same(weight.load({"w": W}), {"x": W})


def test_a_class_attribute_is_not_taken_for_a_wrapped_function():
    class Kernel:
        @property
        def func(self):
            raise RuntimeError("not compiled yet")

    circular = SimpleNamespace()
    circular.func = circular
    kind = type("Own", (AtomicWeight,), {"kernel": Kernel(), "circular": circular})
    tiny.assert_same(kind("x", [CkptWeightInfo("w")]).load({"w": W}), {"x": W})


def test_a_method_that_a_declaration_is_given_is_left_to_it():
    class Halves(AtomicWeight):
        _merge_lora = False

        @staticmethod
        def _split(tensor, load_config):
            return tensor.chunk(2)[load_config.tp_rank]

    for function in (Halves._split, lambda tensor, config: Halves._split(tensor, config)):
        weight = Halves("x", [CkptWeightInfo("w")], split_func=function)
        tiny.assert_same(weight.load({"w": W}, 0, "cpu", RANK_1), {"x": W[2:]})


def fail(*_, **__):
    raise ZeroDivisionError("mine")


@pytest.mark.parametrize("function", ["merge_fun", "process_fun", "split_func", "_postprocess", "post_process"])
def test_an_exception_in_a_users_function_names_the_weight(function):
    def own(name):
        return {name: fail} if name == function else {}

    kind = type("Own", (AtomicWeight,), own("_postprocess"))
    weight = kind("x{i}", [CkptWeightInfo("w", **own("merge_fun"))], **own("process_fun"), **own("split_func"))
    with pytest.raises(ZeroDivisionError) as caught:
        weight.load({"w": W}, 3, **own("post_process"))
    assert str(caught.value) == "mine"
    assert caught.value.__notes__ == [f"Raised by the {function} of x3"]


def test_an_exception_in_a_lora_function_names_the_weight(page, model):
    functions = {"lora_a_process_func": page.identity, "lora_b_process_func": fail}
    with pytest.raises(ZeroDivisionError) as caught:
        AtomicWeight("o", page.stored("self_attn.o_proj"), **functions).load_lora(
            model, 0, "cpu", None, adapter("self_attn.o_proj")
        )
    assert caught.value.__notes__ == ["Raised by the lora_b_process_func of o"]


def test_a_method_that_its_class_uses_itself_is_left_to_it():
    class Halves(AtomicWeight):
        def __init__(self):
            super().__init__("x", [CkptWeightInfo("w")], split_func=self._split)

        def _split(self, tensor, load_config):
            return tensor.chunk(2)[load_config.tp_rank]

        def _postprocess(self, unrelated):
            raise AssertionError

    tiny.assert_same(Halves().load({"w": W}, 0, "cpu", RANK_1), {"x": W[2:]})


def test_sub_weights():
    a, b = (AtomicWeight(name, [CkptWeightInfo("w")]) for name in "ab")
    block = wl.CompositeWeight("block", [a, b])
    assert dict(block.sub_weights) == {"a": a, "b": b}
    block.sub_weights = {"first": b}
    assert list(block.load({"w": W})) == ["b"] and block.sub_weights["first"] is b
