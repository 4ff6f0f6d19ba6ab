"""A class's hook, callables and a plugin's layout, on every entry point of a whole model."""

import pickle

import pytest
import torch
import transformers

import weightlib as wl
from tests.lora.adapters import train
from tests.support import tiny
from weightlib.integrations import iter_weights, load_traced
from weightlib.models import ATTENTION, LAYER, MLP, Decoder
from weightlib.splits import Heads
from weightlib.tools import shard

SHARE = {"tp_size": 2, "tp_rank": 1}
SIZES = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "num_attention_heads": 4}


class Doubled(wl.AtomicWeight):
    def _postprocess(self, tensor, device, load_config):
        return {self.name: tensor[self.name] * 2}


class Summed(wl.CompositeWeight):
    """Adds an output that is made from two modules."""

    def _postprocess(self, tensor, device, load_config):
        norms = [tensor[f"{LAYER}.{name}.weight"] for name in Decoder.layer_norms]
        return super()._postprocess(tensor | {f"{LAYER}.sum": norms[0] + norms[1]}, device, load_config)


def first(tensors):
    return tensors[0]


def slopes(_):
    return torch.arange(4.0)


def columns(t, tp, tp_rank):
    return t.chunk(tp, -1)[tp_rank]


class Hooked(Decoder):
    def layer(self, index):
        name = f"{LAYER}.input_layernorm.weight"
        doubled, other = Doubled(name, [wl.CkptWeightInfo(name)]), list(self.norms(index))[1]
        yield Summed("block", [doubled, other, *self.attention(index)])
        yield wl.AtomicWeight(f"{ATTENTION}.slopes", [], slopes, torch.float32, split=(Heads(4),))
        yield next(iter(self.feed_forward(index)))
        name = f"{MLP}.down_proj.weight"
        yield wl.MMAtomicWeight(name, [wl.CkptWeightInfo(name, first)], first, split_func=columns)


class Unfused(wl.OutputLayout):
    layouts = ("test_unfused",)

    def arrange(self, name, segments):
        name = name.removeprefix("model.")
        if "qkv" in name:
            return {name.replace("qkv", "q"): ["q"], name.replace("qkv", "vk"): ["v", "k"]}
        return {name: segments[::-1]}

    def is_transposed(self, name):
        return "o_proj" in name


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = [tmp_path_factory.mktemp("model") for _ in range(2)]
    tiny.save_llama(folders[0], **SIZES)
    other = transformers.AutoModelForCausalLM.from_pretrained(folders[0])
    for parameter in other.parameters():
        parameter.data += torch.rand_like(parameter)
    other.save_pretrained(folders[1])
    return folders


def as_hooked(folder, **options):
    expected = dict(wl.load(folder, layout="fused", **options))
    for layer in {name.partition(".input_layernorm")[0] for name in expected if "input_layernorm" in name}:
        doubled = expected[f"{layer}.input_layernorm.weight"] = expected[f"{layer}.input_layernorm.weight"] * 2
        expected[f"{layer}.sum"] = doubled + expected[f"{layer}.post_attention_layernorm.weight"]
        expected[f"{layer}.self_attn.slopes"] = torch.tensor([2.0, 3.0])
    return expected


def as_unfused(folder, **options):
    expected = {}
    for name, tensor in wl.load(folder, layout="fused", **options).items():
        name = name.removeprefix("model.")
        if name.endswith("weight_shape"):
            continue
        if "qkv" in name:
            q, k, v = tensor.split([32, 16, 16])
            expected |= {name.replace("qkv", "q"): q, name.replace("qkv", "vk"): torch.cat([v, k])}
        else:
            tensor = torch.cat(tensor.chunk(2)[::-1]) if "gate_up" in name else tensor
            expected[name] = tensor.T.contiguous() if "o_proj" in name else tensor
    return expected


WAYS = {"hooks": ({"family": Hooked, "layout": "fused"}, as_hooked), "layout": ({"layout": "test_unfused"}, as_unfused)}


def module_for(tensors):
    root = torch.nn.Module()
    for name, tensor in tensors.items():
        *path, last = name.split(".")
        owner = root
        for part in path:
            if not hasattr(owner, part):
                owner.add_module(part, torch.nn.Module())
            owner = getattr(owner, part)
        owner.register_buffer(last, torch.zeros_like(tensor))
    return root


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("quantize", [None, "int4_group16"])
def test_every_entry_point(models, tmp_path, way, quantize):
    (own, reference), more = WAYS[way], {**SHARE, "quantize": quantize}
    options = own | more

    def check(found, folder=models[0]):
        ignored = "weight_shape" if way == "layout" else "none"
        tiny.assert_same({n: t for n, t in dict(found).items() if not n.endswith(ignored)}, reference(folder, **more))

    weights = pickle.loads(pickle.dumps(wl.plan(models[0], **options))).run()
    check(weights)
    check(iter_weights(models[0], **options))
    module = module_for(weights)
    wl.load_into(module, models[0], **options)
    check(module.state_dict())
    traced = module_for(weights)

    def load_weights(pairs):
        for name, tensor in pairs:
            traced.get_buffer(name).copy_(tensor)

    load_traced(traced, models[0], load_weights=load_weights, **options)
    check(traced.state_dict())
    shard(models[0], tmp_path / "shards", **{k: v for k, v in options.items() if k != "tp_rank"})
    sharded = wl.load(tmp_path / "shards", **SHARE)
    check(sharded)
    addresses = [tensor.data_ptr() for tensor in weights.values()]
    check(weights.reload(models[1]), models[1])
    check(weights.reload(wl.load(models[0]).items()))
    check(weights.reload(models[1]).reload(tmp_path / "shards"))
    assert addresses == [tensor.data_ptr() for tensor in weights.values()]


def test_post_process_comes_after_hooks_and_again_on_reload(models):
    def negated(module, tensors):
        return {name: -tensor for name, tensor in tensors.items()}

    weights = wl.load(models[0], family=Hooked, layout="fused", post_process=negated, **SHARE).reload(models[1])
    tiny.assert_same(dict(weights), negated("", as_hooked(models[1], **SHARE)))


def test_what_a_hook_repacks_cannot_be_dequantized(models):
    class Shuffled(wl.CompositeWeight):
        def _postprocess(self, tensor, device, load_config):
            tensor[f"{ATTENTION}.o_proj.weight"].neg_()
            return tensor

    class Family(Decoder):
        def attention(self, index):
            return [Shuffled("attention", super().attention(index))]

    options = {"layout": "fused", "quantize": "int8_channel"}
    weights, module = wl.load(models[0], family=Family, **options), "model.layers.0.self_attn.qkv_proj"
    assert weights.dequantize(module).equal(wl.load(models[0], **options).dequantize(module))
    with pytest.raises(wl.QuantError, match="layout is unknown"):
        weights.dequantize("model.layers.0.self_attn.o_proj")


def test_a_layout_holds_for_adapters_and_dequantizing(models, tmp_path):
    train(transformers.AutoModelForCausalLM.from_pretrained(models[0]), tmp_path, target_modules="all-linear")
    options = {"layout": "test_unfused", **SHARE}
    base, merged = wl.load(models[0], **options), wl.load(models[0], lora=tmp_path, **options)
    share = wl.load_lora(models[0], {"a": tmp_path}, **options)["a"]
    assert list(share["layers.0.self_attn.vk_proj"]) == ["v", "k"]
    for module, segments in share.items():
        total = base.dequantize(module)
        for factors in segments.values():
            total[factors.rows] += factors.scale * factors.b @ factors.a
        torch.testing.assert_close(total, merged.dequantize(module))
    packed, fused = (wl.load(models[0], **SHARE, layout=n, quantize="int4_group16") for n in ("test_unfused", "fused"))
    assert packed.dequantize("layers.0.self_attn.o_proj").equal(fused.dequantize("model.layers.0.self_attn.o_proj"))


def test_mistakes_in_a_layout(models):
    class Lossy(wl.OutputLayout):
        layouts = ("test_lossy",)

        def arrange(self, name, segments):
            return {name: segments[:1]}

    with pytest.raises(wl.DeclarationError, match=r"each of \['q', 'k', 'v'\] once"):
        wl.plan(models[0], layout="test_lossy")
    with pytest.raises(wl.ConfigError, match="did you mean 'fused'"):
        wl.LoadConfig(layout="fusd")


@pytest.mark.parametrize("method", [classmethod(lambda cls, tensor, load_config: 0), lambda *args, **kwargs: 0])
def test_a_stage_in_another_spelling_is_not_skipped(method):
    weight = type("Spelt", (wl.AtomicWeight,), {"_split": method})("w", [wl.CkptWeightInfo("w")])
    with pytest.raises(wl.DeclarationError, match="defines _split"):
        weight.load({"w": torch.ones(2, 2)}, None, "cpu", wl.LoadConfig(tp_size=2))


def test_a_layout_cannot_take_a_built_in_name():
    with pytest.raises(wl.DeclarationError, match="built-in layout 'fused'"):
        type("Shadow", (wl.OutputLayout,), {"layouts": ("fused",)})


def test_an_unfinished_scheme_is_named(tmp_path):
    type("Unfinished", (wl.quant.Quantizer,), {"schemes": ("unfinished",)})
    tiny.save_llama(tmp_path)
    with pytest.raises(wl.DeclarationError, match=r"Unfinished.*must define format"):
        wl.load(tmp_path, quantize="unfinished")
