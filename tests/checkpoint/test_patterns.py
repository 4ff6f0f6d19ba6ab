import re
import warnings

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import weightlib as wl
from weightlib.checkpoint import patterns
from weightlib.checkpoint.patterns import Shortlist
from weightlib.quant.autoround import AutoRoundSettings
from weightlib.quant.compressed_tensors import CompressedSettings
from weightlib.quant.gptq import GptqSettings

PIECES = [*"Aab1.*+?|^$()[]{}\\", r"\.", r"\d", r"\b", r"\x61", "(?i)", "(?:", "(?!a)", "(a|b)", "[^a]", "{0}", "{,2}"]
MODULES = [f"model.layers.{n}.mlp.{name}_proj" for n in range(100) for name in ("up", "down")]


@settings(max_examples=1500)
@given(st.lists(st.sampled_from(PIECES), max_size=6).map("".join), st.lists(st.text("ab1.", max_size=5), min_size=8))
def test_a_shortlist_misses_nothing_that_re_finds(pattern, names):
    try:
        with warnings.catch_warnings(action="ignore"):
            compiled = re.compile(pattern)
    except re.error:
        assume(False)
    shortlist = Shortlist([pattern, *(f"filler{n}" for n in range(20))])
    assert all(0 in shortlist.for_name(name) for name in [pattern, *filter(compiled.search, names)])


@pytest.fixture
def tried(monkeypatch):
    calls, compile_ = [], patterns._compile
    monkeypatch.setattr(patterns, "_compile", lambda pattern: calls.append(pattern) or compile_(pattern))
    return calls


@pytest.mark.parametrize("spell", [str, re.escape, "^{}$".format, lambda name: name.replace("model.layers", ".*\\")])
def test_a_key_for_each_module_costs_a_few_matches_each(tried, spell):
    keys = {spell(name): n % 2 for n, name in enumerate(MODULES)}
    gptq = GptqSettings(bits=4, group_size=32, dynamic={key: {"bits": 4 << odd} for key, odd in keys.items()})
    common = {"packing_format": "auto_round", "bits": 4, "group_size": 32, "sym": True}
    autoround = AutoRoundSettings(**common, extra_config=gptq.dynamic)
    groups = {key: {"targets": [f"re:{key}"], "weights": {"num_bits": 4 << odd}} for key, odd in keys.items()}
    compressed = CompressedSettings(config_groups=groups)
    for n, name in enumerate(MODULES):
        scheme = compressed.group_of(name).schemes.weights
        bits = gptq.for_module(name).bits, autoround.for_module(name).bits, scheme.num_bits
        assert set(bits) == {4 << n % 2}

    factors = {f"{name}.lora_{side}.weight": torch.ones(1, 1) for name in MODULES for side in "AB"}
    config = {"r": 1, "lora_alpha": 9, "alpha_pattern": keys}
    merged = wl.load({f"{name}.weight": torch.zeros(1, 1) for name in MODULES}, lora=wl.Adapter(factors, config=config))
    assert [merged[f"{name}.weight"].item() for name in MODULES] == [n % 2 for n in range(len(MODULES))]
    assert len(tried) <= 10 * len(MODULES)
