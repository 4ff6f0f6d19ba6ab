import gc
import sys
import textwrap
import types

import pytest
import torch

import weightlib as wl
from tests.support import tiny
from weightlib.lazy.geometry import IN, OUT, Along
from weightlib.models import Decoder
from weightlib.quant.gptq import Gptq
from weightlib.registry import load_plugins
from weightlib.splits import Dim, Even
from weightlib.weights.contents import Component, QuantFormat

TRIPLES = wl.QuantConfig(quant_method="test-triples")


class Triples(wl.QuantWeight):
    """int8 values with one scale for every three columns."""

    methods = ("test-triples",)
    packed_names = ("codes",)

    def format(self, stored):
        components = [
            Component("codes", (Along(OUT), Along(IN)), [torch.int8]),
            Component("steps", (Along(OUT), Along(IN, 3))),
        ]
        return QuantFormat("triples", {}, components, lambda t, _: t["codes"] * t["steps"].repeat_interleave(3, 1))


def linear(name="o_proj"):
    return wl.AtomicWeight(name, [wl.CkptWeightInfo(f"layers.{{i}}.{name}.weight")], split=(None, Even()))


def test_without_quantization_the_declaration_is_returned():
    info = linear()
    assert wl.WeightModule.create(info, None) is info


def test_a_variant_defined_here_is_found_and_split_with_no_code_of_its_own():
    codes, steps = torch.arange(24, dtype=torch.int8).view(2, 12), torch.rand(2, 4)
    checkpoint = {"layers.3.o_proj.codes": codes, "layers.3.o_proj.steps": steps}
    module = wl.WeightModule.create(linear(), TRIPLES)
    assert type(module) is Triples
    packed = module.load(checkpoint, 3, "cpu", wl.LoadConfig(tp_size=2, tp_rank=1))
    assert packed.keys() == {"o_proj.codes", "o_proj.steps"}
    assert torch.equal(packed["o_proj.codes"], codes[:, 6:])
    assert torch.equal(packed["o_proj.steps"], steps[:, 2:])
    with pytest.raises(wl.SplitError, match="groups of 3"):
        module.load(checkpoint, 3, "cpu", wl.LoadConfig(tp_size=3))
    plain = module.load(checkpoint, 3, "cpu", wl.LoadConfig(tp_size=3, tp_rank=1, dequantize=True, dtype="float32"))
    assert torch.equal(plain["o_proj"], (codes * steps.repeat_interleave(3, 1))[:, 4:8])


def test_create_recurses_and_leaves_norms_and_quantized_weights_alone():
    norm = wl.AtomicWeight("norm", [wl.CkptWeightInfo("norm.weight")], split=(8,))
    block = wl.CompositeWeight("block", [norm, wl.CompositeWeight("mlp", [linear("up"), linear("down")])])
    created = wl.WeightModule.create(block, TRIPLES)
    assert [type(weight) for weight in created.get_components()] == [wl.AtomicWeight, Triples, Triples]
    assert [type(weight) for weight in block.get_components()] == [wl.AtomicWeight] * 3
    assert wl.WeightModule.create(created, TRIPLES) is created


def test_a_subclass_beats_its_parent_and_unrelated_matches_are_an_error():
    quant = object()

    class Parent(wl.QuantWeight):
        @classmethod
        def support(cls, given, info):
            return given is quant

    class Child(Parent):
        pass

    assert type(wl.WeightModule.create(linear(), quant)) is Child

    class Sibling(Parent):
        pass

    with pytest.raises(wl.DeclarationError, match=r"Child and .*Sibling both claim o_proj"):
        wl.WeightModule.create(linear(), quant)


def test_quantized_data_that_nothing_claims_is_never_cast():
    checkpoint = {"layers.0.o_proj.weight": torch.ones(2, 4, dtype=torch.int8)}
    with pytest.raises(wl.QuantError, match="bare cast"):
        linear().load(checkpoint, 0, "cpu", wl.LoadConfig(dtype="float16"))
    with pytest.raises(wl.QuantError, match=r"unknown quantization format 'gtpq'.*Known formats: .*gptq"):
        wl.WeightModule.create(linear(), wl.QuantConfig(quant_method="gtpq"))


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    def install(source):
        (tmp_path / "acme_plugin.py").write_text(textwrap.dedent(source))
        (tmp_path / "acme-1.dist-info").mkdir()
        (tmp_path / "acme-1.dist-info/METADATA").write_text("Name: acme\nVersion: 1\n")
        (tmp_path / "acme-1.dist-info/entry_points.txt").write_text("[weightlib.plugins]\nacme = acme_plugin\n")
        monkeypatch.syspath_prepend(tmp_path)
        load_plugins.cache_clear()

    yield install
    sys.modules.pop("acme_plugin", None)


def test_an_entry_point_registers_its_variants(install_plugin):
    install_plugin("""
        import weightlib as wl
        class Acme(wl.QuantWeight):
            methods = ("test-acme",)
    """)
    assert type(wl.WeightModule.create(linear(), wl.QuantConfig(quant_method="test-acme"))).__name__ == "Acme"


def test_a_broken_plugin_is_named(install_plugin):
    install_plugin("raise ImportError('no kernel')")
    with pytest.raises(wl.DeclarationError, match=r"plugin 'acme'.*no kernel"):
        wl.WeightModule.create(linear(), TRIPLES)


def test_a_quant_config_is_made_from_a_mapping_or_an_object_that_gives_one():
    assert wl.QuantConfig(types.SimpleNamespace(to_dict=lambda: dict(TRIPLES))) == TRIPLES
    with pytest.raises(wl.ConfigError, match="from a str"):
        wl.QuantConfig("gptq")


def test_an_adapter_variant_that_a_plugins_own_object_selects_passes_the_weight_through():
    marker, weight = object(), torch.rand(2, 4)

    class Own(wl.LoraWeight):
        support = classmethod(lambda cls, quant, info: quant is marker)

    module = wl.WeightModule.create(linear(), marker)
    assert type(module) is Own
    assert torch.equal(module.load({"layers.0.o_proj.weight": weight}, 0)["o_proj"], weight)


def test_an_overridden_load_runs_alone_and_is_refused_where_it_would_be_skipped():
    checkpoint = {"w": torch.ones(3)}

    class Doubled(wl.AtomicWeight):
        def load(self, *arguments):
            return {name: 2 * tensor for name, tensor in super().load(*arguments).items()}

    doubled = Doubled("w", [wl.CkptWeightInfo("w")])
    assert doubled.load(checkpoint)["w"].tolist() == [2, 2, 2]
    with pytest.raises(wl.DeclarationError, match="Doubled overrides load"):
        wl.CompositeWeight("group", [doubled]).load(checkpoint)


def test_a_format_is_not_asked_about_adapters_or_schemes(tmp_path, monkeypatch):
    tiny.save_llama(tmp_path)
    asked = []
    monkeypatch.setattr(Triples, "support", classmethod(lambda cls, quant, info: asked.append(quant)))
    factors = {"lora_A.weight": torch.ones(1, 32), "lora_B.weight": torch.ones(32, 1)}
    factors = {f"model.layers.0.self_attn.o_proj.{name}": tensor for name, tensor in factors.items()}
    assert wl.plan(tmp_path, lora=wl.Adapter(factors, config={"r": 1, "lora_alpha": 1}), quantize="int8_channel").quant
    assert not asked


def test_a_format_that_needs_settings_says_so():
    marker = object()

    class Unset(Gptq):
        methods = ()
        support = classmethod(lambda cls, quant, info: quant is marker)

    with pytest.raises(wl.DeclarationError, match="Unset reads its settings from a QuantConfig"):
        wl.WeightModule.create(linear(), marker).load({"layers.0.o_proj.qweight": torch.ones(1, 8).int()}, 0)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: wl.WeightModule.create([linear()], TRIPLES),
        lambda: wl.CompositeWeight("group", linear()),
        lambda: wl.CompositeWeight("group", ["o_proj"]),
        lambda: wl.CkptWeightInfo([]),
        lambda: wl.CkptWeightInfo(None),
        lambda: Dim(8, over="tp"),
        lambda: linear().load({"layers.0.o_proj.weight": torch.ones(2, 4)}, "0"),
    ],
)
def test_a_mistaken_declaration_is_a_weightlib_error(mistake):
    with pytest.raises((wl.DeclarationError, wl.ConfigError)):
        mistake()


def define_family(model_type):
    class Mine(Decoder):
        model_types = (model_type,)


def test_a_family_outlives_its_function_and_a_rerun_replaces_it():
    def opened(model_type):
        config = tiny.llama_config(model_type=model_type)
        return wl.open_checkpoint(tiny.llama_tensors(config), config=config)

    for _ in range(2):
        define_family("mine")
        assert wl.plan(opened("mine"), tp_size=2).share.heads == range(2)
    gc.collect()
    assert wl.plan(opened("mine"), tp_size=2).share.heads == range(2)
    define_family("renamed")
    with pytest.raises(wl.DeclarationError, match="no known family"):
        wl.plan(opened("mine"), tp_size=2)


def test_the_loader_wraps_a_familys_groups_through_create(monkeypatch):
    groups, create = [], wl.WeightModule.create
    spy = staticmethod(lambda info, quant=None: groups.append(type(info)) or create(info, quant))
    monkeypatch.setattr(wl.WeightModule, "create", spy)
    config = tiny.llama_config()
    assert wl.plan(wl.open_checkpoint(tiny.llama_tensors(config), config=config), quantize="int8_channel").quant
    assert groups == [wl.CompositeWeight] * (2 + config["num_hidden_layers"])
