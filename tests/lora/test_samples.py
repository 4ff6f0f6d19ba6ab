"""The sample adapters give PEFT's own merge, on every mesh."""

import pytest
import torch
from safetensors.torch import load_file

import weightlib as wl
from tests.lora.adapters import assert_close, assert_factors_add_up
from tests.support.samples import sample
from tests.support.tiny import assert_same

DENSE = ["all-linear", "dora", "embed-head", "modules-to-save", "patterns", "qv"]
SPARSE = ["moe-experts", "moe-per-expert"]
MESHES = [{}, {"tp_size": 2}, {"tp_size": 4}]
CASES = [(name, mesh) for name in DENSE for mesh in (*MESHES, {"pp_size": 2})] + [
    (name, mesh) for name in SPARSE for mesh in (*MESHES, {"ep_size": 2}, {"ep_size": 3})
]

pytestmark = [pytest.mark.full_samples, pytest.mark.filterwarnings("ignore:.*alpha_pattern keys")]


def base_of(name):
    return wl.open_checkpoint(sample("base-qwen3moe" if name in SPARSE else "base-llama"))


def ranks(mesh):
    return [mesh | {key.replace("size", "rank"): n} for key, size in mesh.items() for n in range(size)] or [{}]


def merged_by_peft(name):
    return load_file(sample("_expected") / f"lora-{name}.safetensors")


@pytest.mark.parametrize("layout", ["checkpoint", "fused"])
@pytest.mark.parametrize(("name", "mesh"), CASES, ids=str)
def test_merging_on_a_share_is_cutting_pefts_merge(name, mesh, layout):
    base = base_of(name)
    merged = wl.open_checkpoint(dict(wl.load(base)) | merged_by_peft(name), config=base.config)
    for rank in ranks(mesh):
        options = rank | {"layout": layout, "dtype": "float32"}
        assert_close(wl.load(base, lora=sample(f"lora-{name}"), **options), wl.load(merged, **options), 2e-7)


@pytest.mark.parametrize("name", DENSE + SPARSE)
def test_targets_are_rounded_once_and_the_rest_is_untouched(name):
    base, adapter = base_of(name), sample(f"lora-{name}")
    exact = wl.load(base, lora=adapter, dtype="float32")
    expected = dict(wl.load(base)) | {key: exact[key].bfloat16() for key in merged_by_peft(name)}
    assert_same(wl.load(base, lora=adapter), expected)


@pytest.mark.parametrize("layout", ["checkpoint", "fused"])
@pytest.mark.parametrize(("name", "mesh"), [case for case in CASES if case[0] != "dora"], ids=str)
def test_unmerged_factors_add_up_to_the_merge(name, mesh, layout):
    assert assert_factors_add_up(base_of(name), sample(f"lora-{name}"), layout=layout, **ranks(mesh)[-1])


def test_a_rank_reads_only_its_part_of_the_factors():
    base, options = base_of("qv"), {"tp_size": 2, "tp_rank": 1, "reader": "pread"}
    plain, merged = (wl.load(base, lora=lora, **options).stats.bytes_read for lora in (None, sample("lora-qv")))
    all_of_a, half_of_b = 2 * 256, (256 + 64) // 2
    assert merged - plain == 2 * 8 * torch.float32.itemsize * (all_of_a + half_of_b)
