"""IA3, LoHa and LoKr adapters made by PEFT, merged on each share, equal that share of PEFT's merge."""

import json
import pickle

import pytest
import torch
from peft import IA3Config, LoHaConfig, LoKrConfig
from safetensors.torch import load_file

import weightlib as wl
from tests.lora.adapters import Q, assert_close, train
from weightlib import tools

LINEARS = {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "down_proj"]}
LYCORIS = LINEARS | {"r": 3, "alpha": 5, "module_dropout": 0.1}
KINDS = {
    "ia3": lambda: IA3Config(**LINEARS, feedforward_modules=["down_proj", "o_proj"], modules_to_save=["up_proj"]),
    "loha": lambda: LoHaConfig(**LYCORIS, rank_pattern={"v_proj": 5}, alpha_pattern={"o_proj": 2}),
    "lokr": lambda: LoKrConfig(**LYCORIS, rank_pattern={"v_proj": 9}),
    "lokr of four factors": lambda: LoKrConfig(**LYCORIS | {"r": 1}, decompose_both=True, decompose_factor=4),
}
SHARES = [{}, {"tp_size": 4, "tp_rank": 3, "layout": "fused"}, {"tp_size": 2, "tp_rank": 1}]


def trained(model, folder, config):
    train(model, folder / "adapter", strength=0.3, config=config).merge_and_unload().save_pretrained(folder / "merged")
    return folder / "adapter", folder / "merged"


@pytest.mark.parametrize("kind", KINDS)
def test_each_share_equals_pefts_merge(saved, tmp_path, kind):
    model, folder = saved("llama")
    adapter, merged = trained(model, tmp_path, KINDS[kind]())
    assert not wl.load(merged)[f"{Q}.weight"].allclose(wl.load(folder)[f"{Q}.weight"], atol=1e-3)
    for share in SHARES:
        assert_close(wl.load(folder, lora=adapter, **share), wl.load(merged, **share))
    assert_close(pickle.loads(pickle.dumps(wl.plan(folder, lora=adapter))).run(), wl.load(merged))
    base, whole = wl.load(folder), wl.load(merged)
    halves = {name: (base[name] + whole[name]) / 2 for name in base if "up_proj" not in name}
    assert_close({name: t for name, t in wl.load(folder, lora=(adapter, 0.5)).items() if name in halves}, halves)
    live = wl.load(folder)
    assert_close(live.reload(lora=adapter), whole)
    assert_close(live.reload(lora=None), base, tolerance=0)
    assert tools.verify(adapter).problems == () and tools.inspect(adapter).kind == "adapter"
    with pytest.raises(wl.AdapterError, match=f"peft_type {kind.split()[0].upper()}.*Merge it"):
        wl.load_lora(folder, {"a": adapter})


@pytest.mark.parametrize("family", [None, "none"], ids=["declared", "undeclared"])
def test_ia3_on_weights_that_are_stored_transposed(saved, tmp_path, family):
    model, folder = saved("gpt2")
    config = IA3Config(target_modules=["c_attn", "c_proj"], feedforward_modules=["c_proj"], fan_in_fan_out=True)
    adapter, merged = trained(model, tmp_path, config)
    if family:
        assert_close(wl.load(wl.open_checkpoint(folder, config={}), lora=adapter), wl.load(merged, family=family))
    else:
        assert_close(wl.load(folder, lora=adapter, **SHARES[1]), wl.load(merged, **SHARES[1]))


@pytest.mark.parametrize("kind", ["IA3", "LOKR"])
def test_experts_adapted_one_by_one(saved, kind):
    stored, changes, adapter = dict(wl.load(saved("qwen3_moe")[1], family="none")), {}, {}
    for name in (name for name in stored if ".experts." in name and ".experts.1." not in name):
        module, (rows, columns) = name.removesuffix(".weight"), stored[name].shape
        if kind == "IA3":
            adapter[f"{module}.ia3_l"] = factors = torch.randn(rows, 1)
            changes[name] = stored[name] * factors
        else:
            outer, inner = torch.randn(2, 4), torch.randn(rows // 2, columns // 4)
            adapter |= {f"{module}.lokr_w1": outer, f"{module}.lokr_w2": inner}
            changes[name] = stored[name] + 2 * torch.kron(outer, inner)
    assert changes
    share = {"layout": "fused", "tp_size": 4, "tp_rank": 1, "ep_size": 2, "moe_tp_size": 2}
    source = wl.open_checkpoint(saved("qwen3_moe")[1])
    lora = wl.Adapter(adapter, config={"peft_type": kind} | ({"r": 2, "alpha": 4} if kind == "LOKR" else {}))
    expected = wl.load(wl.open_checkpoint(stored | changes, config=source.config), **share)
    assert_close(wl.load(source, lora=lora, **share), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_faults_are_refused(saved, tmp_path, kind):
    model, folder = saved("llama")
    train(model, tmp_path, config=KINDS[kind]())
    tensors = load_file(tmp_path / "adapter_model.safetensors")
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    name = max(name for name in tensors if Q in name)
    faults = [
        ({name: tensors[name] * torch.nan}, {}, "NaN"),
        ({name: tensors[name].repeat(2, 2)}, {}, "shape"),
        ({name: tensors[name].to(torch.int8)}, {}, "int8"),
        ({name.replace("q_proj", "x_proj"): tensors[name]}, {}, "no target"),
        ({f"{Q}.lora_A.weight": torch.ones(3, 32)}, {}, "not called for"),
        ({}, {"use_magic": True}, "use_magic"),
    ]
    if kind != "ia3":
        faults += [({name: None}, {}, "has no"), ({}, {"alpha": None}, "scale is unknown")]
    for changes, options, message in faults:
        changed = {key: tensor for key, tensor in (tensors | changes).items() if tensor is not None}
        with pytest.raises(wl.AdapterError, match=message):
            wl.load(folder, lora=wl.Adapter(changed, config=config | options))
