"""The documented plugin, found through an entry point, and the documented names."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import weightlib as wl
from tests.support.models import MODELS
from weightlib.models import Decoder, Family
from weightlib.registry import registered

ROOT = Path(__file__).parents[2]
PROGRAM = """
import sys
from tests.support.forward import assert_forward_matches
from tests.support.models import build, tiny_config

model = build(tiny_config("mistral", model_type="starcoder2"))
model.save_pretrained(sys.argv[1])
assert "weightlib_starcoder2" not in sys.modules
assert_forward_matches(model, sys.argv[1], tp_size=4, pp_size=2)
"""


def test_the_worked_example(tmp_path):
    page = (ROOT / "docs/adding-a-family.md").read_text()
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL))
    project = tomllib.loads(blocks["toml"])["project"]
    (tmp_path / "weightlib_starcoder2.py").write_text(blocks["python"])
    # What an installer would write.
    info = tmp_path / "weightlib_starcoder2-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: 1.0\n")
    [(group, entries)] = project["entry-points"].items()
    (info / "entry_points.txt").write_text(f"[{group}]\n" + "".join(f"{k} = {v}\n" for k, v in entries.items()))

    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (tmp_path, ROOT)))}
    command = [sys.executable, "-c", PROGRAM, str(tmp_path / "model")]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_a_family_for_a_wrapper_beats_that_of_its_language_model(saved):
    class Wrapper(Decoder):
        model_types = ("wrapper_in_a_test",)
        towers = ("eyes.",)

    model = saved("mistral")[0]
    tensors = model.state_dict() | {"eyes.weight": model.lm_head.weight.data}
    config = {"model_type": "wrapper_in_a_test", "text_config": model.config.to_dict()}
    assert wl.load(wl.open_checkpoint(tensors, config=config), tp_size=2)["eyes.weight"].shape == (66, 32)


@pytest.mark.parametrize("name", MODELS)
def test_the_manual_lists_every_fused_name_and_model_type(saved, name):
    documented = set(re.findall(r"`([^`\n]+)`", (ROOT / "docs/families.md").read_text()))
    names = wl.plan(saved(name)[1], layout="fused").names
    assert {re.sub(r"^model\.layers\.\d+\.|\.(weight|bias)$", "", name) for name in names} <= documented
    built_in = (family for family in registered(Family) if family.__module__.startswith("weightlib.models."))
    assert {kind for family in built_in for kind in family.model_types} <= documented
