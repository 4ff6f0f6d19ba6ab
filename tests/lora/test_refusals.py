"""An adapter is merged in full, or refused with its cause."""

import pytest
import torch

import weightlib as wl
from tests.lora.adapters import Q, in_memory, pair, save
from tests.support.tiny import save_llama

A, B = f"{Q}.lora_A.weight", f"{Q}.lora_B.weight"
GOOD = pair(Q, (32, 32))
MLP = "model.layers.0.mlp.up_proj"
TOKENS = {"model.embed_tokens.token_adapter.trainable_tokens_delta": torch.ones(2, 32)}

FAULTS = {
    "no such module": (GOOD | pair(f"{Q}x", (32, 32)), {}, r"q_projx\.lora_A.* has no target"),
    "no such layer": (pair(Q.replace("0", "2"), (32, 32)), {}, r"layers\.2.* has no target"),
    "another head": (GOOD | {"score.weight": torch.ones(1, 32)}, {}, r"score\.weight.* has no target"),
    "no B": ({A: GOOD[A]}, {}, "has no lora_B"),
    "no A": ({B: GOOD[B]}, {}, "has no lora_A"),
    "a wider base": (pair(Q, (64, 64)), {}, r"shape \[2, 64\].*call for \[2, 32\]"),
    "more rows": (pair(Q, (64, 32)), {}, r"lora_B.*shape \[64, 2\]"),
    "transposed": (pair(MLP, (32, 48)), {"fan_in_fan_out": True}, r"shape \[2, 48\]"),
    "another rank": (GOOD, {"r": 4}, r"call for \[4, 32\]"),
    "emptied by ZeRO": ({A: torch.ones(0), B: torch.ones(0)}, {}, r"shape \[0\]"),
    "integers": (GOOD | {A: GOOD[A].to(torch.int8)}, {}, "int8"),
    "factors for a norm": (pair("model.norm", (32, 32)), {}, "only matrices"),
    "two spellings": (GOOD | {f"base_model.model.{A}": GOOD[A]}, {}, "holds both"),
    "two adapters": ({A.replace("A.", "A.x."): GOOD[A], B.replace("B.", "B.y."): GOOD[B]}, {}, "mixes the adapters"),
    "unannounced DoRA": (GOOD | {f"{Q}.lora_magnitude_vector": torch.ones(32)}, {}, "not called for"),
    "DoRA without lengths": (GOOD, {"use_dora": True}, "no lora_magnitude_vector"),
    "short lengths": (GOOD | {f"{Q}.lora_magnitude_vector": torch.ones(8)}, {"use_dora": True}, r"shape \[8\]"),
    "unannounced bias": (GOOD | {f"{Q}.lora_B.bias": torch.ones(32)}, {}, "not called for"),
    "no bias": (GOOD, {"lora_bias": True}, r"no lora_B\.bias"),
    "a bias with no place": (
        pair(MLP, (48, 32)) | {f"{MLP}.lora_B.bias": torch.ones(48)},
        {"lora_bias": True},
        "module has no bias",
    ),
    "a misshapen replacement": ({"model.norm.weight": torch.ones(16)}, {}, r"shape \[16\]"),
    "a packed replacement": ({f"{Q}.base_layer.weight": torch.ones(512, 1, dtype=torch.uint8)}, {}, "uint8"),
    "half a vocabulary": ({"model.embed_tokens.weight": torch.ones(70, 32)}, {}, r"66 to 70.*lm_head\.weight"),
    "a token outside": (TOKENS, {"trainable_token_indices": [1, 66]}, "token 66"),
    "too few tokens": (TOKENS, {"trainable_token_indices": [1]}, r"call for \[1, 32\]"),
    "lost tokens": (GOOD, {"trainable_token_indices": [1]}, "no trainable_tokens_delta"),
    "a lost head": (GOOD, {"modules_to_save": ["lm_head"]}, "no tensors for lm_head"),
    "lost norms": (GOOD, {"modules_to_save": ["input_layernorm"]}, "no tensors for input_layernorm"),
    "lost factors": ({"lm_head.weight": torch.ones(66, 32)}, {"target_modules": ["q_proj"]}, "no lora_A or lora_B"),
    "no alpha": (GOOD, {"lora_alpha": None}, "no lora_alpha"),
    "rank 0": (GOOD, {"r": 0}, "r=0"),
    "a bad alpha": (GOOD, {"alpha_pattern": {"q_proj": "high"}}, "alpha_pattern"),
    "another method": (GOOD, {"peft_type": "ADALORA"}, "ADALORA"),
}
CHANGED_ARITHMETIC = [
    *(("init_lora_weights", name) for name in ("pissa", "pissa_niter_4", "olora", "corda", "loftq", "lora_ga", "new")),
    ("alora_invocation_tokens", [0]),
    ("layer_replication", [[0, 2], [0, 2]]),
    ("use_qalora", True),
    ("use_bdlora", {"nblocks": 2}),
    ("arrow_config", {"top_k": 2}),
    ("kasa_config", {"beta": 1e-4}),
    ("an_option_of_tomorrow", 3),
]


@pytest.mark.parametrize("fault", FAULTS)
def test_faults_that_headers_show(llama, fault):
    tensors, config, message = FAULTS[fault]
    with pytest.raises(wl.AdapterError, match=message) as raised:
        # The last stage holds none of layer 0, yet must refuse like the first.
        wl.plan(llama.folder, lora=in_memory(tensors, **config), pp_size=2, pp_rank=1)
    assert len(raised.value.problems) <= (2 if "no target" in message else 1)


@pytest.mark.parametrize(("option", "value"), CHANGED_ARITHMETIC, ids=str)
def test_options_that_change_the_arithmetic_are_named(llama, option, value):
    with pytest.raises(wl.AdapterError, match=option):
        wl.plan(llama.folder, lora=in_memory(GOOD, use_dora=True, **{option: value}))


def test_unknown_options_that_are_unset_are_fine(llama):
    assert wl.plan(llama.folder, lora=in_memory(GOOD, one=None, two=False, three={}, four=[])).names


@pytest.mark.parametrize(
    "config",
    [
        {"unsloth_training_method": "qlora", "unsloth_load_in_4bit": True},
        {"model_type": "llama", "transformers_version": "4.51.0"},
        {"modules_to_save": ["classifier", "score"]},
    ],
    ids=str,
)
def test_labels_and_heads_that_the_model_lacks_are_fine(llama, config):
    assert wl.plan(llama.folder, lora=in_memory(GOOD, **config)).names


@pytest.mark.parametrize("value", [float("nan"), -float("inf"), float("inf")])
@pytest.mark.parametrize("factor", [A, B])
def test_a_factor_that_is_not_finite(llama, factor, value):
    tensors = GOOD | {factor: GOOD[factor].clone()}
    tensors[factor][1, 1] = value
    with pytest.raises(wl.AdapterError, match=f"NaN or infinity for {Q}"):
        wl.load(llama.folder, lora=in_memory(tensors))
    with pytest.raises(wl.AdapterError, match=f"NaN or infinity for {Q}"):
        wl.load_lora(llama.folder, {"a": in_memory(tensors)})


def test_a_merge_that_overflows_its_dtype(tmp_path):
    save_llama(tmp_path, torch.float16)
    with pytest.raises(wl.WeightlibError, match=r"q_proj.*overflows"):
        wl.load(tmp_path, lora=in_memory(GOOD, 1e6))


@pytest.mark.parametrize(("size", "weight"), [(1e25, 1), (-1e25, 1), (1, 1e300), (0, 1e300)])
def test_a_merge_that_overflows_its_accumulator(llama, size, weight):
    with pytest.raises(wl.AdapterError, match=f"{Q} that overflow float32"):
        wl.load(llama.folder, lora=in_memory({key: size * t.abs() for key, t in GOOD.items()}, weight))


def test_a_pattern_that_matches_nothing_warns(llama):
    with pytest.warns(UserWarning, match=r"rank_pattern keys \['proj'\]"):
        wl.plan(llama.folder, lora=in_memory(GOOD, rank_pattern={"proj": 7, "q_proj": 2}))


def test_a_broken_pattern(llama):
    with pytest.raises(wl.WeightlibError, match="regular expression"):
        wl.plan(llama.folder, lora=in_memory(GOOD, rank_pattern={"q_[": 2}))


def test_an_empty_adapter(llama, tmp_path):
    for lora in (in_memory({}), save(tmp_path / "adapter", {})):
        with pytest.raises(wl.WeightlibError, match="no tensors"):
            wl.plan(llama.folder, lora=lora)


def test_a_missing_config(llama, tmp_path):
    folder = save(tmp_path / "adapter", GOOD)
    (folder / "adapter_config.json").unlink()
    for lora in (folder, GOOD):
        with pytest.raises(wl.AdapterError, match=r"no adapter_config\.json.*config="):
            wl.plan(llama.folder, lora=lora)


@pytest.mark.parametrize("lora", [3, [None], ("a", float("nan")), ("a", True), [["a", "b"]]], ids=str)
def test_an_option_of_no_known_form(llama, lora):
    with pytest.raises(wl.ConfigError, match="adapter"):
        wl.plan(llama.folder, lora=lora)


def test_a_single_declaration_never_skips_its_adapter(llama):
    plain = wl.AtomicWeight("q", [wl.CkptWeightInfo(f"{Q}.weight")])
    dora = in_memory(GOOD | {f"{Q}.lora_magnitude_vector": torch.ones(32)})
    with pytest.raises(wl.AdapterError, match="not called for"):
        plain.load(llama.folder, load_config=wl.LoadConfig(lora=dora))
    with pytest.raises(wl.ConfigError, match="lora="):
        wl.WeightModule.create(plain, in_memory(GOOD))
    pieces = wl.AtomicWeight("q", [wl.CkptWeightInfo(f"{Q}.weight", torch.cat)])
    merging = wl.LoadConfig(lora=in_memory(GOOD))
    merged = pieces.load(llama.folder, load_config=merging)["q"]
    assert merged.equal(plain.load(llama.folder, load_config=merging)["q"])
    assert not merged.equal(plain.load(llama.folder)["q"])
