import json

import pytest
import torch
from safetensors.torch import save_file

import weightlib as wl


def test_a_warning_is_escaped_and_points_at_the_caller(tmp_path):
    folder = tmp_path / "a\x1b[31m\nb"
    folder.mkdir()
    factors = {"a.lora_A.weight": torch.ones(2, 4), "a.lora_B.weight": torch.ones(4, 2)}
    save_file(factors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": 2, "lora_alpha": 2, "rank_pattern": {"idle": 4}}))
    with pytest.warns(UserWarning, match=r"a\\x1b\[31m\\nb") as seen:
        wl.load({"a.weight": torch.ones(4, 4)}, lora=folder)
    assert [warning.filename for warning in seen] == [__file__]
