"""`family=` and `ignore=`, for checkpoints that a family would refuse."""

import json

import pytest
import torch

import weightlib as wl
from tests.lora.adapters import in_memory, pair
from tests.support import tiny
from tests.support.samples import sample
from weightlib.cli import main
from weightlib.keywords import LoadOptions
from weightlib.models.llama import Llama
from weightlib.tools import shard

CONFIG = tiny.llama_config()
TENSORS = tiny.llama_tensors(CONFIG)
FUSED = {"layout": "fused", "tp_size": 2, "tp_rank": 1}
HEAD = "lm_head.weight"


def opened(tensors=TENSORS, **changes):
    return wl.open_checkpoint(tensors, config=CONFIG | changes)


def test_the_typed_keywords_are_the_options():
    assert LoadOptions.__optional_keys__ == wl.LoadConfig.model_fields.keys()


@pytest.mark.parametrize("family", ["llama", "Llama", Llama])
def test_a_family_shards_a_model_of_an_unknown_type(family):
    with pytest.raises(wl.DeclarationError, match="family="):
        wl.plan(opened(model_type="acme"), **FUSED)
    tiny.assert_same(wl.load(opened(model_type="acme"), family=family, **FUSED), wl.load(opened(), **FUSED))


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (opened(), {"family": "lama"}, "did you mean 'llama'"),
        (opened(), {"family": int}, "not a declared family"),
        (opened(), {"family": 3}, "expected a model type"),
        (TENSORS, {"family": "llama"}, "needs the model's sizes"),
        (opened(), {"ignore": "("}, "regular expressions"),
        (opened(), {"ignore": [3]}, "regular expressions"),
        (opened(), {"ignore": "0.self_attn.k_proj", **FUSED}, "only a part of .*qkv_proj"),
    ],
)
def test_mistaken_options(source, options, message):
    with pytest.raises(wl.ConfigError, match=message):
        wl.plan(source, **options)


def test_no_family_returns_an_unknown_format_as_stored():
    tensors = TENSORS | {HEAD: torch.ones(66, 4, dtype=torch.int32), "lm_head.codebook": torch.ones(8, 2)}
    source = opened(tensors, quantization_config={"quant_method": "acme"})
    with pytest.raises(wl.QuantError, match="family='none'"):
        wl.plan(source)
    weights = wl.load(source, family="none")
    tiny.assert_same(weights, tensors)
    assert not weights.quant


@pytest.mark.parametrize(
    "option",
    [
        {"dtype": "float16"},
        {"tp_size": 2},
        {"layout": "fused"},
        {"dequantize": True},
        {"quantize": "fp8_channel"},
        {"vision": False},
        {"lora": in_memory(pair("lm_head", (66, 32)))},
    ],
)
def test_no_family_refuses_what_would_change_values(option):
    with pytest.raises(wl.ConfigError, match=f"family='none' .* cannot honour .*{next(iter(option))}"):
        wl.plan(opened(), family="none", **option)


def test_no_family_allows_a_cast_that_changes_nothing():
    tiny.assert_same(wl.load(opened(), family="none", dtype="float32"), TENSORS)


def test_an_ignored_weight_need_not_be_stored_or_sound_or_divisible():
    expected = {name: t for name, t in wl.load(opened(), **FUSED).items() if name != HEAD}
    headless = {name: t for name, t in TENSORS.items() if name != HEAD}
    with pytest.raises(wl.CheckpointError, match="ignore="):
        wl.plan(opened(headless))
    for tensors in (headless, headless | {HEAD: torch.ones(3)}):
        tiny.assert_same(wl.load(opened(tensors), ignore="lm_head", **FUSED), expected)
    odd = tiny.llama_config(intermediate_size=47)
    assert wl.plan(opened(tiny.llama_tensors(odd), **odd), ignore=r"\.mlp\.", **FUSED).nbytes


def test_ignoring_a_packed_weight_leaves_out_all_of_its_components():
    source = sample("quant/awq-gemm-int4-small")
    kept = wl.load(source, ignore=r"down_proj\.weight$")
    assert set(kept) == {name for name in wl.load(source) if "down_proj" not in name}


def test_an_adapters_tensors_for_an_ignored_weight_are_passed_over():
    q = "model.layers.0.self_attn.q_proj"
    both, one = in_memory(pair(q, (32, 32)) | pair("lm_head", (66, 32))), in_memory(pair(q, (32, 32)))
    tiny.assert_same(wl.load(opened(), lora=both, ignore="lm_head"), wl.load(opened(), lora=one, ignore="lm_head"))


def test_one_of_two_models_in_a_file_can_be_picked():
    other = tiny.llama_tensors(CONFIG, seed=5)
    both = opened(
        {f"{owner}.{name}": t for owner, ts in (("ref", other), ("policy", TENSORS)) for name, t in ts.items()}
    )
    with pytest.raises(wl.CheckpointError, match=r"prefix 'ref\.model\.'.*ignore="):
        wl.plan(both)
    tiny.assert_same(wl.load(both, ignore=r"^ref\."), TENSORS)


def test_reload_can_be_told_to_ignore_a_trainers_own_head():
    weights, new = wl.load(opened()), tiny.llama_tensors(CONFIG, seed=1)
    given = new | {"v_head.weight": torch.ones(1, 32)}
    for source in (given, given.items()):
        with pytest.raises(wl.CheckpointError, match="ignore="):
            wl.load(opened()).reload(source)
        tiny.assert_same(weights.reload(source, ignore="v_head"), new)


def test_a_presharded_folder_remembers_both_and_can_leave_out_more(tmp_path):
    source = tiny.save(tmp_path / "in", TENSORS | {"extra": torch.ones(1)}, CONFIG | {"model_type": "acme"})
    shard(source, out := tmp_path / "out", tp_size=2, layout="fused", family="llama", ignore="extra")
    expected = wl.load(opened(), **FUSED)
    tiny.assert_same(wl.load(out, **FUSED).reload(source), expected)
    assert set(expected) - set(wl.load(out, ignore="lm_head", **FUSED)) == {HEAD}


def test_a_folder_without_them_has_the_first_releases_options(tmp_path):
    shard(opened(), tmp_path, tp_size=2)
    written, first = (
        json.loads((f / "weightlib-shards.json").read_text()) for f in (tmp_path, sample("presharded-v1"))
    )
    assert written["job"]["options"].keys() == first["job"]["options"].keys()


def test_the_command_takes_both(tmp_path, capsys):
    tiny.save(tmp_path, TENSORS | {"a": torch.ones(1), "b": torch.ones(1)}, CONFIG | {"model_type": "acme"})
    flags = ["--tp-size", "2", "--family", "llama", "--ignore", "^a$", "--ignore", "^b$", "--json"]
    assert main(["load", str(tmp_path), *flags]) == 0
    assert json.loads(capsys.readouterr().out)["tensors"] == len(TENSORS)
