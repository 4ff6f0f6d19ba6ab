"""What a plugin's author relies on: the laws, the listing, and errors that name the plugin."""

import json

import pytest
import torch

import weightlib as wl
from tests.lora.adapters import Q, in_memory, pair
from tests.support import tiny
from tests.weights.test_registry import install_plugin  # noqa: F401
from weightlib.checkpoint import Container
from weightlib.cli import main
from weightlib.models import Decoder
from weightlib.quant import IN, OUT, Along, Component, QuantFormat, Quantizer
from weightlib.splits import Dim, Even, Selection
from weightlib.testing import check_laws

CONFIG = tiny.llama_config(num_hidden_layers=1, attention_bias=True)
MODEL = wl.open_checkpoint(tiny.llama_tensors(CONFIG), config=CONFIG)
LORA = in_memory(pair(Q, (32, 32)))


@pytest.mark.parametrize(
    "options",
    [{}, {"lora": LORA, "tp_size": 4}, {"quantize": "int4_group8", "lora": LORA}, {"hidden_tp_size": 2, "tp_size": 2}],
)
def test_the_built_in_classes_keep_the_laws(options):
    assert check_laws(MODEL, **options) >= 2 * len(wl.plan(MODEL, layout="fused").names)


@pytest.mark.parametrize(("start", "stop", "words"), [(1, 16, "no rank holds the elements 0, 16"), (0, 17, "several")])
def test_a_strategy_that_loses_or_repeats_elements_is_caught(start, stop, words):
    class Careless(Dim):
        def select(self, mesh):
            rank = mesh.part(self).rank
            return Selection.span(16 * rank + start, min(16 * rank + stop, 32))

    weight = wl.AtomicWeight("n", [wl.CkptWeightInfo("model.norm.weight")], split=(Careless(32, over="tp"),))
    with pytest.raises(AssertionError, match=words):
        check_laws(MODEL, weight=weight)


def test_a_format_that_depends_on_more_than_its_geometry_says_is_caught():
    class Deltas(wl.QuantWeight):
        methods = ("deltas",)

        def format(self, stored):
            codes = Component("weight", (Along(OUT), Along(IN)), [torch.int8])
            return QuantFormat("deltas", {}, [codes], lambda parts, shape: parts["weight"].float().cumsum(IN))

    def check(*split):
        weight = wl.AtomicWeight("w.weight", [wl.CkptWeightInfo("w.weight")], split=split)
        source = {"w.weight": torch.ones(4, 8, dtype=torch.int8)}
        return check_laws(source, weight=wl.WeightModule.create(weight, wl.QuantConfig(quant_method="deltas")))

    assert check(Even(), None) == 2
    with pytest.raises(AssertionError, match=r"w\.weight \(tp rank 1.* is not that part of the whole"):
        check(None, Even())


def test_a_merge_that_depends_on_its_tile_is_caught():
    class Centred(wl.LoraWeight):
        peft_types = ("CENTRED",)

        def merge(self, update, values, original):
            return update.step("centre", lambda box, tile, b, a: update.added(tile, b, a) - tile.mean(), values)

    with pytest.raises(AssertionError, match=r"qkv_proj\.weight .* is not that part of the whole"):
        check_laws(MODEL, lora=in_memory(pair(Q, (32, 32)), peft_type="CENTRED"))


def test_checking_nothing_is_an_error():
    with pytest.raises(wl.ConfigError, match="nothing to check"):
        check_laws(MODEL, weight=wl.AtomicWeight("n", [wl.CkptWeightInfo("model.norm.weight")], torch.cat))


@pytest.mark.parametrize("fault", [KeyError("oops"), wl.QuantError("oops")], ids=["bare", "ours"])
@pytest.mark.parametrize(
    ("root", "method", "options"),
    [
        (Decoder, "support", {}),
        (wl.LoraWeight, "support", {"lora": LORA}),
        (Quantizer, "support", {"quantize": "int8_channel"}),
        (wl.QuantWeight, "complete_config", {}),
        (Container, "claims", {}),
    ],
)
def test_a_plugin_that_raises_is_named(tmp_path, root, method, options, fault):
    class Faulty(root):
        pass

    def fail(*arguments):
        raise fault

    setattr(Faulty, method, classmethod(fail))
    with pytest.raises(wl.WeightlibError, match=r"Faulty.*oops|oops.*Faulty"):
        wl.plan(tiny.save(tmp_path, tiny.llama_tensors(CONFIG), CONFIG), **options)


def test_the_listing_names_each_class_with_its_package(install_plugin, capsys):  # noqa: F811
    install_plugin("""
        import weightlib as wl
        class Tiled(wl.OutputLayout):
            layouts = ("acme_tiled",)
    """)
    assert main(["plugins", "--json"]) == 0
    listed = {found["definition"]: found for found in json.loads(capsys.readouterr().out)["plugins"]}
    assert list(listed["acme_plugin.Tiled"].values()) == ["layout", ["acme_tiled"], "acme_plugin.Tiled", "acme", "1"]
    own = {(one["kind"], name) for one in listed.values() if one["package"] == "weightlib" for name in one["names"]}
    assert own >= {("family", "llama"), ("format", "gptq"), ("scheme", "fp8_block"), ("container", ".gguf")}
    assert own >= {("adapter", "IA3"), ("adapter", "LORA+use_dora")}
    assert main(["plugins", "--no-built-in"]) == 0
    shown = capsys.readouterr().out
    assert "acme_plugin.Tiled" in shown and "gptq" not in shown
