import sys
import textwrap
import types

import pytest
import torch

import weightlib as wl
from weightlib.planning.geometry import IN, OUT, Along
from weightlib.plugins import load_plugins
from weightlib.splits import Even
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
