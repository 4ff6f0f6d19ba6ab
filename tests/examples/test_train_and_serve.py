import csv
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers

import weightlib as wl
from tests.support import tiny
from tests.support.hub_server import running_hub
from tests.sync.ranks import free_address
from tests.tools.upload_server import UploadServer

EXAMPLE = Path(__file__).parents[2] / "docs/examples/train_and_serve.py"
WORDS = ["one", "two", "three", "four", "five", "six", "seven", "eight"]


def save_tokenizer(folder):
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(["?", *WORDS])}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def test_the_server_learns_to_count_and_the_run_is_published(tmp_path):
    config = tiny.llama_config()
    # Norms near zero would take many more steps to let any signal through.
    initial = {name: tensor + ("norm" in name) for name, tensor in tiny.llama_tensors(config).items()}
    tiny.save(tmp_path / "model", initial, config)
    save_tokenizer(tmp_path / "model")
    (tmp_path / "text").write_text(" ".join(WORDS * 20))
    settings = yaml.safe_load(EXAMPLE.with_suffix(".yaml").read_text())
    settings |= {"run": "counting", "model": "model", "text": "text", "publish": "acme/tuned", "servers": 2}
    settings |= {"address": free_address()}
    settings |= {"steps": 20, "learning_rate": 0.02, "sequence_length": 16, "prompt": "one two three"}
    (tmp_path / "settings.yaml").write_text(yaml.safe_dump(settings))

    with running_hub(tmp_path / "cache", UploadServer()):
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "HF_TOKEN": "dummy"}
        command = [sys.executable, EXAMPLE, "settings.yaml"]
        run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
        assert run.returncode == 0, run.stderr
        published = wl.load("acme/tuned", revision="counting")

    saved = load_file(tmp_path / "runs/counting/checkpoint/model.safetensors")
    tiny.assert_same(published, saved)
    assert not any(torch.equal(saved[name], initial[name]) for name in initial)

    with open(tmp_path / "runs/counting/version_0/metrics.csv") as file:
        log = list(csv.DictReader(file))
    cosine = [0.01 * (1 + math.cos(math.pi * step / 18)) for step in range(18)]
    assert [float(row["learning_rate"]) for row in log] == pytest.approx([0, 0.01, *cosine])
    assert float(log[-1]["loss"]) < float(log[0]["loss"]) / 2

    with open(tmp_path / "runs/counting/server/version_0/metrics.csv") as file:
        log = list(csv.DictReader(file))
    assert log[0]["served_token"] != log[-1]["served_token"] == "4"
    assert log[0]["bytes_received"] == "0" != log[1]["bytes_received"]  # The first step's learning rate is zero.
