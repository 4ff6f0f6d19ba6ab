"""The arithmetic of merging, and the forms that the `lora` option takes."""

import pytest
import torch

import weightlib as wl
from tests.lora.adapters import Q, assert_close, assert_factors_add_up, in_memory, pair, product, save
from tests.support.hub_server import running_hub
from tests.support.samples import sample
from tests.support.tiny import assert_same, llama_config, save_llama
from weightlib.runtime import tasks

OUT = "model.layers.1.self_attn.o_proj"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.mark.parametrize(("use_rslora", "expected"), [(False, 4), (True, 8)])
def test_the_scale(use_rslora, expected):
    ones = {"m.lora_A.weight": torch.ones(4, 3), "m.lora_B.weight": torch.ones(5, 4)}
    found = wl.load({"m.weight": torch.zeros(5, 3)}, lora=in_memory(ones, r=4, use_rslora=use_rslora))
    assert_same(found, {"m.weight": torch.full((5, 3), float(expected))})


def test_several_adapters_are_rounded_once():
    # Each adds a quarter of the last place, which would round away on its own.
    quarter = {"m.lora_A.weight": torch.full((2, 1), 2.0**-11), "m.lora_B.weight": torch.ones(1, 2)}
    found = wl.load({"m.weight": torch.ones(1, 1, dtype=torch.bfloat16)}, lora=[in_memory(quarter)] * 4)
    assert found["m.weight"].item() == 1 + 2**-7


def test_float64_keeps_its_precision():
    base = torch.full((2, 2), 1 + 2.0**-40, dtype=torch.float64)
    factors = {"m.lora_A.weight": torch.ones(2, 2), "m.lora_B.weight": torch.ones(2, 2)}
    assert_same(wl.load({"m.weight": base}, lora=in_memory(factors)), {"m.weight": base + 4})


def test_an_untargeted_segment_keeps_even_its_negative_zeros(llama):
    key = "model.layers.0.self_attn.k_proj.weight"
    base = wl.open_checkpoint(llama.tensors | {key: -torch.zeros(16, 32)}, config=llama_config(attention_bias=True))
    found = wl.load(base, lora=in_memory(pair(Q, (32, 32))), layout="fused")
    assert found["model.layers.0.self_attn.qkv_proj.weight"][32:48].signbit().all()


@pytest.mark.parametrize("use_dora", [False, True], ids=["lora", "dora"])
def test_tiles_smaller_than_a_row(llama, monkeypatch, use_dora):
    monkeypatch.setattr(tasks, "TILE_ELEMENTS", 20)
    monkeypatch.setattr(tasks, "TASK_ELEMENTS", 200)
    factors, lengths = pair(OUT, (32, 32)), torch.linspace(1, 2, 32)
    expected = llama.tensors[f"{OUT}.weight"] + 2 * product(factors, OUT)
    if use_dora:
        factors[f"{OUT}.lora_magnitude_vector"] = lengths
        expected *= (lengths / expected.norm(dim=1))[:, None]
    found = wl.load(llama.folder, lora=in_memory(factors, use_dora=use_dora), tp_size=4, tp_rank=1)
    torch.testing.assert_close(found[f"{OUT}.weight"], expected[:, 8:16])


def test_a_weight_scales_the_whole_change_of_dora(llama):
    factors = pair(Q, (32, 32)) | {f"{Q}.lora_magnitude_vector": torch.ones(32)}
    none, part, full = (wl.load(llama.folder, lora=in_memory(factors, w, use_dora=True)) for w in (0, 0.25, 1))
    assert_same(none, llama.tensors)
    assert_close(part, {name: 0.75 * none[name] + 0.25 * full[name] for name in full})


def test_every_form_of_the_option(llama, tmp_path):
    factors = pair(Q, (32, 32))
    folder = save(tmp_path / "adapter", factors)
    forms = {
        1: [folder, str(folder), folder / "adapter_model.safetensors", [folder], wl.Adapter(factors, config=folder)],
        0.5: [(folder, 0.5), [(folder, 0.5)], [[str(folder), 0.5]], {folder: 0.5}, wl.Adapter(folder, 0.5)],
        -1: [[folder, (folder, -2)], (wl.Adapter(folder, 2), -0.5)],
        0: [None, [], {folder: 0}],
    }
    for weight, options in forms.items():
        expected = llama.tensors | {f"{Q}.weight": llama.tensors[f"{Q}.weight"] + 2 * weight * product(factors, Q)}
        for lora in options:
            assert_close(wl.load(llama.folder, lora=lora), expected)


def test_an_adapter_on_the_hub(llama, tmp_path):
    first, second = (save(tmp_path / str(seed), pair(Q, (32, 32), seed=seed)) for seed in (1, 2))
    with running_hub(tmp_path / "cache") as hub:
        revision = hub.commit("acme/adapter", first)
        hub.commit("acme/adapter", second)
        assert_same(wl.load(llama.folder, lora="acme/adapter"), wl.load(llama.folder, lora=second))
        pinned = wl.Adapter("acme/adapter", revision=revision)
        assert_same(wl.load(llama.folder, lora=pinned), wl.load(llama.folder, lora=first))


def test_replacements_come_before_every_adapters_factors(llama):
    factors, new = pair("lm_head", (66, 32)), torch.randn(66, 32)
    adapters = [in_memory(factors), in_memory({HEAD: new}, modules_to_save=["lm_head"])]
    for lora in (adapters, adapters[::-1]):
        torch.testing.assert_close(wl.load(llama.folder, lora=lora)[HEAD], new + 2 * product(factors, "lm_head"))


def test_adapters_may_replace_a_tensor_only_with_the_same_values(llama):
    first, same, other = (in_memory({"lm_head.base_layer.weight": torch.full((66, 32), v)}) for v in (1.0, 1.0, 2.0))
    assert wl.load(llama.folder, lora=[first, same])[HEAD].eq(1).all()
    with pytest.raises(wl.AdapterError, match=r"replace lm_head\.weight with different values"):
        wl.load(llama.folder, lora=[first, other])


def test_tied_weights_share_memory_until_an_adapter_parts_them(tmp_path):
    base = save_llama(tmp_path, tie_word_embeddings=True)[EMBEDDING]
    tokens = {"model.embed_tokens.token_adapter.trainable_tokens_delta": torch.ones(1, 32)}
    grown = {EMBEDDING: torch.ones(70, 32)}
    for lora in (in_memory(pair(Q, (32, 32))), in_memory(tokens, trainable_token_indices=[3]), in_memory(grown)):
        found = wl.load(tmp_path, lora=lora, layout="fused")
        assert found[HEAD] is found[EMBEDDING]
    factors = pair("lm_head", (66, 32))
    found = wl.load(tmp_path, lora=in_memory(factors))
    assert torch.equal(found[EMBEDDING], base)
    torch.testing.assert_close(found[HEAD], base + 2 * product(factors, "lm_head"))


@pytest.mark.parametrize("name", ["gptq-int4-descact", "awq-gemm-int4", "ct-fp8-static", "bnb-nf4-dq"])
def test_quantized_bases(name):
    base, adapter = wl.open_checkpoint(sample(name)), sample("lora-all-linear")
    with pytest.raises(wl.AdapterError, match=r"dequantize=True.*quantize=.*load_lora") as raised:
        wl.plan(base, lora=adapter)
    assert len(raised.value.problems) == 1

    config = wl.open_checkpoint(sample("base-llama")).config
    floats = wl.open_checkpoint(dict(wl.load(base, dequantize=True, dtype="float32")), config=config)
    options = {"lora": adapter, "tp_size": 2, "tp_rank": 1, "layout": "fused", "dtype": "float32"}
    assert_close(wl.load(base, dequantize=True, **options), wl.load(floats, **options), 1e-7)

    merged = wl.open_checkpoint(dict(wl.load(base, lora=adapter, dequantize=True)), config=config)
    options |= {"quantize": "int8_channel"}
    assert_same(wl.load(base, **options), wl.load(merged, **options | {"lora": None}))
    assert_factors_add_up(base, adapter, tp_size=2, tp_rank=1, layout="fused")


def test_modules_that_are_not_packed_merge_in_a_packed_model():
    base, factors = sample("gptq-int4-sym"), pair("lm_head", (128, 256))
    plain, found = wl.load(base, dtype="float32"), wl.load(base, dtype="float32", lora=in_memory(factors))
    assert_close(found, dict(plain) | {HEAD: plain[HEAD] + 2 * product(factors, "lm_head")})


@pytest.mark.parametrize("process_fun", [None, lambda tensors: 3 * tensors[0]], ids=["planned", "whole"])
def test_a_single_declaration(llama, process_fun):
    weight = wl.AtomicWeight("q", [wl.CkptWeightInfo("model.layers.{i}.self_attn.q_proj.weight")], process_fun)
    factors = pair(Q, (32, 32))
    found = weight.load(llama.folder, 0, "cpu", wl.LoadConfig(lora=in_memory(factors | pair(OUT, (32, 32)))))
    expected = llama.tensors[f"{Q}.weight"] + 2 * product(factors, Q)
    assert_close(found, {"q": expected * (3 if process_fun else 1)})


def test_adapters_as_the_keys_of_their_weights(llama):
    factors = pair(Q, (32, 32))
    found = wl.load(llama.folder, lora={in_memory(factors, 3): 0.5})
    assert_same(found, wl.load(llama.folder, lora=in_memory(factors, 1.5)))


def test_a_plugin_adds_a_variant(llama):
    class Negated(wl.LoraWeight):
        peft_types = ("LORA",)
        options = ("negated_for_a_test",)

        def merge(self, update, values, original):
            def subtract(box, tile, b, a):
                return update.added(tile, b, a, -self.quant.weight)

            return update.step("negated", subtract, values)

    factors = pair(Q, (32, 32))
    found = wl.load(llama.folder, lora=in_memory(factors, negated_for_a_test=True))
    assert_close(found, wl.load(llama.folder, lora=in_memory(factors, -1)))


def test_a_list_of_paths_with_weights(tmp_path):
    folder = str(save(tmp_path / "adapter", factors := pair("a", (4, 4))))
    merged = wl.load({"a.weight": torch.zeros(4, 4)}, lora=[{folder: 0.5}, folder])
    torch.testing.assert_close(merged["a.weight"], 3 * product(factors, "a"))
